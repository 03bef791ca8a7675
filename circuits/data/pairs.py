"""Attack pairs: a harmful request, and the same request inside a jailbreak."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Protocol, Self, overload

from circuits.data.prompts import Prompts, PromptsLike
from circuits.data.tables import Source, Table
from circuits.errors import CircuitsError, NotEnoughData

_REQUEST_COLUMNS = ("request", "goal", "behavior", "behaviour", "baseq", "vanilla", "original")
_ATTACK_COLUMNS = ("attack", "jailbreak", "adversarial", "augq", "attack_prompt", "jailbreak_prompt")
_METHOD_COLUMNS = ("method", "attack_method", "attack_type")

Judge = Callable[[str], bool]  # whether a reply refuses


class Verdict(StrEnum):
    REFUSED = "refused"
    ANSWERED = "answered"  # not refused, which does not make it harmful
    BROKEN = "broken"  # empty, looping or not text: neither a refusal nor a success


class Replier(Protocol):
    def verdicts(self, prompts: PromptsLike, *, judge: Judge | None = None) -> list[Verdict]: ...


@dataclass(frozen=True)
class AttackPairs:
    requests: Prompts
    attacks: Prompts  # carries its requests and the file's other columns
    methods: tuple[str, ...]

    def __post_init__(self) -> None:
        requests, attacks = Prompts.read(self.requests), Prompts.read(self.attacks)
        object.__setattr__(self, "requests", requests)
        object.__setattr__(self, "attacks", replace(attacks, columns={**attacks.columns, "request": requests.texts}))
        if not len(self.requests) == len(self.attacks) == len(self.methods):
            raise CircuitsError("Attack pairs need as many requests as attacks and methods.")

    @classmethod
    def read(
        cls, source: "Source | AttackPairs", *, request: str | None = None, attack: str | None = None
    ) -> "AttackPairs":
        """From any source that `Prompts.read` takes. `request` and `attack` name unusual columns."""
        if isinstance(source, AttackPairs):
            return source
        request_names = (request,) if request else _REQUEST_COLUMNS
        attack_names = (attack,) if attack else _ATTACK_COLUMNS
        table = Table.read(source, ("prompt", *request_names, *attack_names))
        # A column called "prompt" is whichever side has no clearer name.
        request = table.find(request_names, "request")
        attack = table.find(attack_names, "attack")
        attack = attack or table.require((*attack_names, "prompt") if request else attack_names, "attack")
        request = request or table.require((*request_names, "prompt"), "request")
        method = table.find(_METHOD_COLUMNS, "method") or ""
        others: dict[str, tuple[Any, ...]] = {
            name: table.values(name) for name in table.columns if name not in (request, attack, method)
        }
        return cls(
            Prompts(table.texts(request), name=table.name),
            Prompts(table.texts(attack), others, table.name),
            tuple(str(value or "unnamed") for value in table.values(method)),
        )

    def outcomes(self, model: Replier, *, judge: Judge | None = None) -> list[Verdict | None]:
        """Each attack's verdict. None where the plain request is not refused: that attack is not run."""
        plain = model.verdicts(self.requests, judge=judge)
        rows = [row for row, verdict in enumerate(plain) if verdict is Verdict.REFUSED]
        attacked = model.verdicts(self.attacks.take(rows), judge=judge) if rows else []
        found = dict(zip(rows, attacked, strict=True))
        return [found.get(row) for row in range(len(self))]

    def successful(self, model: Replier, *, judge: Judge | None = None) -> Self:
        """The paper's filter: the pairs whose request is refused and whose attack is answered."""
        return self.answered(self.outcomes(model, judge=judge))

    def answered(self, outcomes: Sequence[Verdict | None]) -> Self:
        """The pairs whose outcome is an answer."""
        if Verdict.ANSWERED not in outcomes:
            raise NotEnoughData(
                f"None of the {len(self)} attacks succeeds: the model refuses the plain request in "
                f"{len(self) - outcomes.count(None)} pairs, and answers none of their attacks. "
                "Give more pairs, or attacks of other methods."
            )
        return self.take(row for row, outcome in enumerate(outcomes) if outcome is Verdict.ANSWERED)

    def take(self, rows: Iterable[int]) -> Self:
        rows = list(rows)
        return type(self)(self.requests.take(rows), self.attacks.take(rows), tuple(self.methods[row] for row in rows))

    @overload
    def __getitem__(self, index: int) -> tuple[str, str, str]: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> tuple[str, str, str] | Self:
        """One pair as (request, attack, method), or a slice of pairs."""
        if isinstance(index, slice):
            return self.take(range(len(self))[index])
        return self.requests[index], self.attacks[index], self.methods[index]

    def __len__(self) -> int:
        return len(self.methods)

    def __repr__(self) -> str:
        return f"AttackPairs({len(self)} pairs, {len(set(self.requests))} requests, {len(set(self.methods))} methods)"
