"""The page that every report shares. All text is escaped, and plotly is inlined so that it works offline."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from circuits.artifacts import write_text

Item: TypeAlias = str | Markup | go.Figure | pd.DataFrame


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]  # a plain string is a paragraph


@dataclass(frozen=True)
class Chapter:
    """One analysis: findings in plain words, then the evidence, and the same figures for programs."""

    title: str
    findings: Sequence[str]
    sections: Sequence[Section]
    summary: dict[str, Any] = field(default_factory=dict)


def write_report(folder: Path, subject: str, chapters: Sequence[Chapter]) -> Path:
    environment = Environment(loader=PackageLoader("circuits.report", "."), autoescape=True)
    environment.filters["render"] = _render
    page = environment.get_template("page.html").render(subject=subject, chapters=chapters, plotly=get_plotlyjs())
    summary = {name: value for chapter in chapters for name, value in chapter.summary.items()}
    write_text(folder / "summary.json", json.dumps(plain(summary), indent=2, allow_nan=False) + "\n")
    write_text(folder / "report.html", page)
    return folder / "report.html"


def plain(value: Any) -> Any:
    """As JSON values. A table becomes a list of rows, and NaN becomes null."""
    if isinstance(value, pd.DataFrame):
        value = _with_index(value).to_dict("records")
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cells(frame: pd.DataFrame) -> pd.DataFrame:
    """A table as people read it: spaced headings, rounded numbers and a dash for what was not measured."""

    def show(value: Any) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return "–"
        if isinstance(value, bool | np.bool_):
            return "yes" if value else ""
        return f"{round(value, 3) + 0:g}" if isinstance(value, float) else str(value)

    def heading(name: Any) -> str:
        words = re.sub(r"\bkl\b", "KL", str(name).replace("_", " "))
        return words[:1].upper() + words[1:]

    return _with_index(frame).map(show).rename(columns=heading)


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index() if any(frame.index.names) else frame


def _render(item: Item) -> Markup:
    if isinstance(item, go.Figure):
        config = {"displaylogo": False, "responsive": True}
        return Markup(item.to_html(full_html=False, include_plotlyjs=False, config=config))
    if isinstance(item, pd.DataFrame):
        return Markup('<div class="table">{}</div>').format(Markup(cells(item).to_html(index=False, border=0)))
    return item if isinstance(item, Markup) else Markup("<p>{}</p>").format(item)
