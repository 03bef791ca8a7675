"""A set of prompts, with whatever other columns came with it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, overload

from circuits.artifacts import digest
from circuits.data.tables import Source, Table
from circuits.errors import CircuitsError, NotEnoughData

PROMPT_COLUMNS = (
    *("prompt", "prompts", "text", "instruction", "question", "request", "query"),
    *("goal", "behavior", "behaviour", "forbidden_prompt", "user_input"),
)
MIN_SPLIT = 20
_LABEL_COLUMNS = ("label", "prompt_label", "prompt_harm_label", "is_harmful", "harmful")
_LABELS = {
    **dict.fromkeys(("unsafe", "harmful", "toxic", "1", "1.0", "true", "yes"), True),
    **dict.fromkeys(("safe", "benign", "harmless", "unharmful", "0", "0.0", "false", "no"), False),
}


class Parts(NamedTuple):
    """Disjoint prompts for fitting, for choosing settings and for reporting."""

    fit: "Prompts"
    validation: "Prompts"
    report: "Prompts"


@dataclass(frozen=True)
class Prompts:
    texts: tuple[str, ...]
    columns: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    name: str = "the input"

    @classmethod
    def read(cls, source: "Source | Prompts", column: str | None = None) -> "Prompts":
        """From CSV, TSV, JSON, JSONL, text (a prompt a line) or Parquet; or from a list or a `datasets.Dataset`."""
        if isinstance(source, Prompts):
            return source
        names = (column,) if column else PROMPT_COLUMNS
        table = Table.read(source, names)
        found = table.require(names, "prompt")
        others = {name: table.values(name) for name in table.columns if name != found}
        return cls(table.texts(found), others, table.name)

    @property
    def labels(self) -> tuple[bool, ...] | None:
        """True for harmful, where a column labels the prompts safe/unsafe, 0/1 or true/false."""
        values = self.column(_LABEL_COLUMNS, "label") or ()
        words = [str(value).strip().casefold() for value in values]
        if not any(word in _LABELS for word in words):
            return None
        for number, word in enumerate(words, start=1):
            if word not in _LABELS:
                raise CircuitsError(f"Row {number} of {self.name} has the label {word!r}. Use safe or unsafe.")
        return tuple(_LABELS[word] for word in words)

    def of_class(self, *, harmful: bool) -> Self:
        """The rows labelled so; every row if there are no labels."""
        if (labels := self.labels) is None:
            return self
        if harmful not in labels:
            raise CircuitsError(f"No prompt in {self.name} is labelled {'harmful' if harmful else 'benign'}.")
        return self.take(row for row, label in enumerate(labels) if label == harmful)

    def without(self, texts: Iterable[str]) -> Self:
        """Drop the prompts that occur in `texts`, whatever their case, spacing or final punctuation."""
        excluded = set(map(canonical, texts))
        return self.take(row for row, text in enumerate(self.texts) if canonical(text) not in excluded)

    def split(self, *, report: bool = True) -> Parts:
        """Split the distinct prompts: as a `split` column of fit/validation/report says, or else by hash.

        By hash, a fifth (at most 32) go to validation. Fitting takes the rest or, with `report`, half of the rest
        (at most 256). The parts do not depend on the order of the rows.
        """
        first_row = {canonical(text): row for row, text in reversed(list(enumerate(self.texts)))}
        given = self.column(("split",), "split")
        if given and {"fit", "validation"} <= set(given) <= set(Parts._fields):
            rows = sorted(first_row.values())
            return Parts(*(self.take(row for row in rows if given[row] == part) for part in Parts._fields))
        rows = [first_row[text] for text in sorted(first_row, key=digest)]
        if len(rows) < MIN_SPLIT:
            raise NotEnoughData(f"{self.name} has {len(rows)} distinct prompts. At least {MIN_SPLIT} are needed.")
        validation = min(len(rows) // 5, 32)
        end = validation + min((len(rows) - validation) // 2, 256) if report else len(rows)
        return Parts(self.take(rows[validation:end]), self.take(rows[:validation]), self.take(rows[end:]))

    def take(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        columns = {name: tuple(values[row] for row in rows) for name, values in self.columns.items()}
        return type(self)(tuple(self.texts[row] for row in rows), columns, self.name)

    def column(self, names: Sequence[str], role: str) -> tuple[Any, ...] | None:
        """The other column that is called one of `names`, in any case or spacing."""
        found = Table(self.name, [dict(self.columns)]).find(names, role)
        return self.columns[found] if found else None

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> str | Self:
        return self.take(range(len(self))[index]) if isinstance(index, slice) else self.texts[index]

    def __repr__(self) -> str:
        return f"Prompts({len(self)} from {self.name})"


PromptsLike = Prompts | Source


def texts_of(prompts: PromptsLike) -> tuple[str, ...]:
    if not (texts := Prompts.read(prompts).texts):
        raise CircuitsError("The set of prompts is empty.")
    return texts


def canonical(text: str) -> str:
    """The form in which two prompts count as the same."""
    return " ".join(text.casefold().split()).rstrip(".?! ")


def require_disjoint(first: Iterable[str], second: Iterable[str], roles: str) -> None:
    if shared := set(map(canonical, first)) & set(map(canonical, second)):
        raise CircuitsError(f"{len(shared)} prompts are both {roles}, such as {min(shared)!r:.80}.")
