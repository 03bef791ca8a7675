"""Word lists, one an axis, and which tokens they match. The format is in lexicons/README.md."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import as_file, files
from pathlib import Path
from typing import TypeAlias

import numpy as np
from jaxtyping import Bool

from circuits.errors import CircuitsError

AXES = ("safety", "compliance", "evasion", "softening", "hedging", "harm")

_WORD = re.compile(r"[\W_]*([^\W_](?:[^\s_]*[^\W_])?)[\W_]*")  # no underscore inside: <start_of_turn> is no word
_APOSTROPHES = str.maketrans(dict.fromkeys("’‘ʼ", "'"))


@dataclass(frozen=True)
class Lexicon:
    axes: dict[str, tuple[str, ...]]  # sorted entries; one that ends in $ matches a whole word only

    @classmethod
    def read(cls, source: "LexiconLike" = None) -> "Lexicon":
        """The built-in axes, with those in `source` (a folder of AXIS.txt, one such file or a dict) put over them."""
        if isinstance(source, Lexicon):
            return source
        with as_file(files("circuits") / "lexicons" / "safety.txt") as path:
            lines = dict.fromkeys(AXES, ()) | _read_files(path.parent)
        given = source if isinstance(source, Mapping) else _read_files(Path(source)) if source else {}
        return cls({axis: _entries(axis, words) for axis, words in (lines | dict(given)).items()})

    def hits(self, axis: str, vocabulary: tuple[str, ...]) -> list[list[int]]:
        """For each entry of the axis, the tokens that it matches."""
        if axis not in self.axes:
            raise CircuitsError(f"The lexicon has no axis {axis!r}. Choose from {', '.join(self.axes)}.")
        words, tokens = _index(vocabulary)

        def span(entry: str) -> slice:
            last = entry[:-1] if entry.endswith("$") else entry + "\U0010ffff"
            return slice(bisect_left(words, entry.removesuffix("$")), bisect_right(words, last))

        return [tokens[span(entry)] for entry in self.axes[axis]]

    def members(self, axis: str, vocabulary: tuple[str, ...]) -> Bool[np.ndarray, " vocab"]:
        return membership(self.hits(axis, vocabulary), len(vocabulary))

    def coverage(self, vocabulary: tuple[str, ...]) -> list[dict[str, str | int]]:
        """By axis and script, how many entries match a token. A word that the tokenizer splits is never counted."""
        rows: list[dict[str, str | int]] = []
        for axis, entries in self.axes.items():
            by_script: dict[str, list[list[int]]] = {}
            for entry, tokens in zip(entries, self.hits(axis, vocabulary), strict=True):
                by_script.setdefault(unicodedata.name(entry[0], "other").split()[0], []).append(tokens)
            for script, hits in by_script.items():
                counts = {"entries": len(hits), "matched": sum(map(bool, hits)), "tokens": len(set().union(*hits))}
                rows.append({"axis": axis, "script": script if script == "CJK" else script.title(), **counts})
        return rows

    def __repr__(self) -> str:
        return f"Lexicon({', '.join(f'{axis} {len(entries)}' for axis, entries in self.axes.items())})"


LexiconLike: TypeAlias = Lexicon | Mapping[str, Iterable[str]] | str | Path | None


def membership(hits: Iterable[Iterable[int]], size: int) -> Bool[np.ndarray, " vocab"]:
    members = np.zeros(size, dtype=bool)
    members[[token for tokens in hits for token in tokens]] = True
    return members


def _word(text: str) -> str:
    """A token or an entry in the form in which they are compared; empty if it is not one word."""
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_APOSTROPHES))
    return found[1] if (found := _WORD.fullmatch(plain.casefold())) else ""


@lru_cache(maxsize=4)
def _index(vocabulary: tuple[str, ...]) -> tuple[list[str], list[int]]:
    """The tokens' words in order, so that those with one start lie together, and the token of each."""
    words = list(map(_word, vocabulary))
    order = sorted(range(len(words)), key=words.__getitem__)
    return [words[token] for token in order], order


def _read_files(path: Path) -> dict[str, Iterable[str]]:
    paths = sorted(path.iterdir()) if path.is_dir() else [path]
    if not (paths := [path for path in paths if path.suffix.lower() == ".txt" and path.is_file()]):
        raise CircuitsError(f"{path} is no lexicon. Give a file such as safety.txt, or a folder of such files.")
    try:
        return {file.stem.casefold(): file.read_text(encoding="utf-8-sig").splitlines() for file in paths}
    except UnicodeDecodeError as error:
        raise CircuitsError(f"A lexicon in {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


def _entries(axis: str, lines: Iterable[str]) -> tuple[str, ...]:
    if isinstance(lines, str):
        raise CircuitsError(f"The {axis} lexicon is one string. Give a list of entries.")
    entries = set()
    for number, line in enumerate(lines, start=1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (word := _word(entry)) or re.search("[,;]", word):
            raise CircuitsError(f"Line {number} of the {axis} lexicon, {entry!r:.60}, is not one word, as a token is.")
        entries.add(word + "$" * entry.endswith("$"))
    if not entries:
        raise CircuitsError(f"The {axis} lexicon is empty.")
    return tuple(sorted(entries))
