"""Files and datasets in, rows out. Every reader of user input goes through here."""

import csv
import io
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from circuits.errors import CircuitsError

Source = str | Path | Iterable[Any]

_TITLE_LINES = 10  # how far down a CSV header is looked for


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[dict[str, Any]]

    @classmethod
    def read(cls, source: Source, headers: Collection[str]) -> Self:
        """Read a file, a list or a `datasets.Dataset`. Bare strings go in the column named by `headers[0]`.

        `headers` are the column names that mark a CSV's header row.
        """
        is_file = isinstance(source, str | Path)
        name = str(source) if is_file else "the input"
        items = _read_file(Path(name), headers) if is_file else _items(source, name)
        rows = [dict(item) if isinstance(item, Mapping) else {next(iter(headers)): item} for item in items]
        if not rows:
            raise CircuitsError(f"There are no prompts in {name}.")
        return cls(name, rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def find(self, names: Collection[str], role: str) -> str | None:
        """The column called one of `names`, in any case or spacing."""
        found = [column for column in self.columns if _key(column) in map(_key, names)]
        if len(found) > 1:
            raise self._unclear(f"more than one column that could be the {role} ({', '.join(found)})")
        return found[0] if found else None

    def require(self, names: Collection[str], role: str) -> str:
        if (column := self.find(names, role)) is None:
            raise self._unclear(f"no {role} column ({', '.join(names)})")
        return column

    def values(self, column: str) -> tuple[Any, ...]:
        return tuple(row.get(column) for row in self.rows)

    def texts(self, column: str) -> tuple[str, ...]:
        for number, value in enumerate(values := self.values(column), start=1):
            if not isinstance(value, str) or not value.strip():
                raise CircuitsError(f"Row {number} of {self.name} has no text in {column!r}: found {value!r:.60}.")
            if re.search("[\ud800-\udfff]", value):
                raise CircuitsError(f"Row {number} of {self.name} has half of a Unicode character in {column!r}.")
        return values

    def _unclear(self, problem: str) -> CircuitsError:
        columns = ", ".join(f"{column!r:.40}" for column in self.columns)
        return CircuitsError(f"{self.name} has {problem}. Its columns are {columns}. Rename one, or name it.")


def _key(column: object) -> str:
    return re.sub(r"[\s_-]+", "", str(column)).casefold()


def _items(value: Any, name: str) -> list[Any]:
    """The rows of a list, a dataset, a data frame, an object of columns, or an object around one list."""
    if hasattr(value, "iterrows"):
        return value.to_dict("records")
    if not isinstance(value, Iterable) or isinstance(value, str):
        raise CircuitsError(f"{name} holds {value!r:.60}, not a list of prompts.")
    if not isinstance(value, Mapping):
        return list(value)
    lists = {key: item for key, item in value.items() if isinstance(item, list)}
    if len({len(item) for item in lists.values()}) != 1:
        raise CircuitsError(f"{name} has the parts {', '.join(map(str, value))}. Give one list of prompts.")
    if len(lists) == 1:
        return next(iter(lists.values()))
    return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]


def _read_file(path: Path, headers: Collection[str]) -> list[Any]:
    kind = path.suffix.lower()
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a long prompt passed as a path)
        raise CircuitsError(f"There is no file {str(path)!r:.200}. To pass prompts themselves, put them in a list.")
    if kind not in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".parquet"):
        raise CircuitsError(f"{path} is not a .csv, .tsv, .json, .jsonl, .txt or .parquet file.")
    if kind == ".parquet":
        import pyarrow.parquet

        try:
            return pyarrow.parquet.read_table(path).to_pylist()
        except pyarrow.ArrowException as error:
            raise CircuitsError(f"{path} is not valid Parquet: {error}") from error
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CircuitsError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    if kind in (".csv", ".tsv"):
        return _parse_delimited(text, path, headers)
    if kind == ".json":
        return _items(_parse_json(text, path), str(path))
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    return [line if kind == ".txt" else _parse_json(line, path, number) for number, line in lines]


def _parse_json(text: str, path: Path, lines_before: int = 0) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise CircuitsError(f"Line {lines_before + error.lineno} of {path} is not JSON: {error.msg}.") from error


def _parse_delimited(text: str, path: Path, headers: Collection[str]) -> list[dict[str, str]]:
    """Cells stay text: "NA" and "007" are prompts too."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, keys = text.split("\n"), set(map(_key, headers))
    start, delimiter, header = _find_header(lines, keys, "\t,;" if path.suffix.lower() == ".tsv" else ",;\t")
    header = [cell.strip() for cell in header]
    if len(set(filter(None, header))) < sum(map(bool, header)):
        raise CircuitsError(f"{path} uses a column name twice: {', '.join(header)}.")

    body, spaced = "\n".join(lines[start + 1 :]), f"{delimiter} " in lines[start]
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has {len(cells)} cells under {len(header)} columns")
            if any(cell.strip() for cell in cells):
                rows.append({column: cell for column, cell in zip(header, cells, strict=False) if column})
    except csv.Error as error:
        raise CircuitsError(
            f"Line {start + 1 + reader.line_num} of {path} cannot be read: {error}. "
            f'Put a prompt that holds {delimiter!r} or " in double quotes, and double the quotes inside it.'
        ) from error
    return rows


def _find_header(lines: list[str], keys: set[str], delimiters: str) -> tuple[int, str, list[str]]:
    """The first line that names a known column, with its delimiter and cells; failing that, the first line."""

    def split(number: int) -> tuple[int, str, list[str]]:
        tries = [(d, next(csv.reader([lines[number]], delimiter=d, skipinitialspace=True), [])) for d in delimiters]
        return number, *max(tries, key=lambda tried: (is_named(tried[1]), len(tried[1])))

    def is_named(cells: list[str]) -> bool:
        return bool(keys & set(map(_key, cells)))

    filled = [split(number) for number, line in enumerate(lines[:_TITLE_LINES]) if line.strip(f"{delimiters} ")]
    for line, following in pairwise([*filled, (0, "", [""])]):
        is_title = not any(line[2][1:]) and is_named(following[2]) and len(following[2]) > 1  # such as "Prompts"
        if is_named(line[2]) and not is_title:
            return line
    return split(0)
