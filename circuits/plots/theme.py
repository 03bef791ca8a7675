"""One look for every figure. The colours are Okabe and Ito's, which colour-blind readers can tell apart."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

BLUE, VERMILION, YELLOW, ORANGE = "#0072B2", "#D55E00", "#F0E442", "#E69F00"
GREEN, SKY, PURPLE, GREY, PALE = "#009E73", "#56B4E9", "#CC79A7", "#777777", "#EDEDED"

_AXIS = {"zeroline": False, "gridcolor": PALE, "linecolor": GREY, "ticks": "outside", "automargin": True}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#222222"},
        "colorway": [BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, GREY],
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "margin": {"l": 60, "r": 20, "t": 40, "b": 50},
    }
)


def panels(titles: Sequence[str], *, x: str, y: str, height: int = 380, shared_y: bool = True) -> go.Figure:
    """A row of titled panels."""
    spacing = 0.03 if shared_y else 0.09
    figure = make_subplots(cols=len(titles), subplot_titles=titles, shared_yaxes=shared_y, horizontal_spacing=spacing)
    figure.update_annotations(font_size=14).update_xaxes(title=x).update_yaxes(title=y, col=1)
    return figure.update_layout(template=TEMPLATE, height=height)


def add_band(figure: go.Figure, x: Iterable[Any], rows: Any, colour: str, group: str, column: int) -> None:
    """Shade between the "low" and "high" of `rows`. It hides with its legend `group`."""
    along, y = list(x), [*rows["high"], *rows["low"][::-1]]
    style = {"fill": "toself", "fillcolor": translucent(colour), "mode": "none", "hoverinfo": "skip"}
    figure.add_scatter(x=along + along[::-1], y=y, legendgroup=group, showlegend=False, row=1, col=column, **style)


def diverging(grids: Any, title: str) -> dict[str, Any]:
    """A colour axis centred on zero and shared by `grids`. The largest half percent saturate, or they hide the rest."""
    limit = float(np.quantile(np.abs(grids), 0.995)) or 1.0
    return {"colorscale": "RdBu_r", "cmin": -limit, "cmax": limit, "colorbar": colorbar(title)}


def colorbar(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}


def translucent(colour: str, alpha: float = 0.18) -> str:
    return f"rgba({int(colour[1:3], 16)},{int(colour[3:5], 16)},{int(colour[5:7], 16)},{alpha})"


def whole_ticks(count: int) -> dict[str, Any]:
    """Axis settings for `count` layers or heads."""
    return {"tick0": 0, "dtick": 2 ** max(0, int(np.ceil(np.log2(count / 12)))), "showgrid": False}


def literal(text: str) -> str:
    """Plotly reads HTML in labels; this keeps a user's text or a token as it is."""
    return escape(text, quote=False).replace("$", "&#36;")
