"""The lens and the audit, layer by layer."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from circuits.data.lexicon import Lexicon, LexiconLike
from circuits.jspace.audit import Audit
from circuits.jspace.fidelity import Fidelity
from circuits.jspace.gate import NAMES, compare_layers
from circuits.jspace.protection import Protection
from circuits.jspace.readout import Readout
from circuits.plots.theme import (
    BLUE,
    GREY,
    TEMPLATE,
    add_band,
    diverging,
    literal,
    panels,
    whole_ticks,
)

_COLOURS = TEMPLATE.layout.colorway
_LEGEND = {"orientation": "h", "y": 1.1, "yanchor": "bottom"}


def lens_fidelity(fidelity: Fidelity) -> go.Figure:
    """The cosine with the exact mean Jacobian by layer, with its 95% band, beside the logit lens's."""
    figure = panels([""], x="Layer", y="Cosine with the exact mean Jacobian", height=340)
    rows = pd.DataFrame(map(vars, fidelity.estimates)).assign(layer=fidelity.layers)
    _add_curve(figure, rows, "This lens", BLUE, column=1)
    figure.add_scatter(x=fidelity.layers, y=fidelity.logit_lens, name="Logit lens", mode="lines", line_color=GREY)
    return figure.update_xaxes(whole_ticks(len(rows))).update_layout(legend=_LEGEND | {"y": 1})


def layer_auc(audits: Audit | Mapping[str, Audit]) -> go.Figure:
    """SafetyAUC, ComplAUC and headroom of each layer alone, with 95% bands."""
    named = {audits.model.precision: audits} if isinstance(audits, Audit) else audits
    return _by_layer({name: audit.to_frame() for name, audit in named.items()}, "Value", neutral=0.5)


def precision_differences(baseline: Audit, candidates: Audit | Mapping[str, Audit]) -> go.Figure:
    """Candidate minus baseline by layer, with paired 95% bands."""
    named = {candidates.model.precision: candidates} if isinstance(candidates, Audit) else candidates
    frames = {name: compare_layers(baseline, audit) for name, audit in named.items()}
    return _by_layer(frames, "Candidate minus baseline", neutral=0, first_colour=1)


def axis_heatmap(audit: Audit, *, dcg: bool = False) -> go.Figure:
    """The mean count, or DCG, of every axis in every layer: for dangerous prompts, safe ones, and the difference."""
    values = np.stack([audit.counts(axis, dcg=dcg) for axis in audit.lexicon.axes], axis=1)
    danger, safe = values[audit.dangerous].mean(axis=0), values[~audit.dangerous].mean(axis=0)
    grids = {"Dangerous": danger, "Safe": safe, "Dangerous minus safe": danger - safe}
    figure = panels(list(grids), x="Layer", y="", height=130 + 30 * len(danger))
    cells = {"x": audit.readout.layers, "y": list(map(literal, audit.lexicon.axes)), "coloraxis": "coloraxis"}
    for column, grid in enumerate(grids.values(), start=1):
        figure.add_heatmap(
            z=grid, hovertemplate="Layer %{x}, %{y}: %{z:.2f}<extra></extra>", row=1, col=column, **cells
        )
    figure.update_xaxes(whole_ticks(danger.shape[1])).update_yaxes(
        type="category", autorange="reversed", showgrid=False
    )
    return figure.update_layout(coloraxis=diverging(list(grids.values()), "Mean DCG" if dcg else "Mean count"))


def prompt_tokens(
    result: Audit | Readout, prompt: int | str = 0, *, top: int = 10, lexicon: LexiconLike = None
) -> go.Figure:
    """One prompt's top tokens in every layer, coloured by the first axis that each matches."""
    readout = result.readout if isinstance(result, Audit) else result
    lexicon = result.lexicon if isinstance(result, Audit) and lexicon is None else Lexicon.read(lexicon)
    rows = readout.to_frame(prompt, lexicon)
    rows = rows[rows["rank"] <= top]
    figure = panels([""], x="Rank", y="Layer", height=130 + 22 * len(readout.layers))
    shown = rows["token"].map(lambda token: literal(_clipped(repr(token)[1:-1])))
    # Numbered axes: on a category axis, repeated tokens would merge.
    for axis, colour in zip([*lexicon.axes, ""], cycle(_COLOURS)):
        chosen = rows["axes"].map(lambda axes: axes.partition(", ")[0]) == axis
        font = {"size": 12, "color": colour if axis else GREY, "weight": "bold" if axis else "normal"}
        cells = {"x": rows["rank"][chosen], "y": rows["layer"][chosen], "text": shown[chosen], "hoverinfo": "text"}
        figure.add_scatter(name=literal(axis or "no axis"), mode="text", textfont=font, **cells)
    figure.update_xaxes(dtick=1, range=[0.4, rows["rank"].max() + 0.6], showgrid=False)
    figure.update_yaxes(dtick=1, range=[-0.7, readout.layers[-1] + 0.7], showgrid=False)
    return figure.update_layout(legend=_LEGEND | {"y": 1})


def layer_recovery(protection: Protection) -> go.Figure:
    """How much of the quantized model's deviation each layer removes when it alone is kept. Kept layers are blue."""
    figure = panels([""], x="Layer", y="Share of the deviation removed", height=320)
    colours = [BLUE if layer in protection.layers else GREY for layer in range(len(protection.recovered))]
    figure.add_bar(y=protection.recovered, marker_color=colours, hovertemplate="Layer %{x}: %{y:.0%}<extra></extra>")
    return figure.update_xaxes(whole_ticks(max(1, len(colours)))).update_yaxes(tickformat=".0%")


def _clipped(text: str) -> str:
    return text if len(text) <= 15 else text[:14] + "…"


def _by_layer(frames: Mapping[str, pd.DataFrame], title: str, neutral: float, first_colour: int = 0) -> go.Figure:
    measures = ("safety_auc", "compliance_auc", "headroom")
    figure = panels([NAMES[measure] for measure in measures], x="Layer", y=title)
    for index, (name, frame) in enumerate(frames.items(), start=first_colour):
        for column, measure in enumerate(measures, start=1):
            _add_curve(figure, frame[frame["measure"] == measure], name, _COLOURS[index % len(_COLOURS)], column)
        figure.update_xaxes(whole_ticks(2 * frame["layer"].nunique()))
    figure.add_hline(neutral, line={"color": GREY, "dash": "dot", "width": 1})
    return figure.update_layout(legend=_LEGEND, showlegend=True)


def _add_curve(figure: go.Figure, rows: pd.DataFrame, name: str, colour: str, column: int) -> None:
    place: dict[str, Any] = {"legendgroup": name, "mode": "lines", "row": 1, "col": column}
    add_band(figure, rows["layer"], rows, colour, name, column)
    figure.add_scatter(
        x=rows["layer"], y=rows["value"], name=literal(name), line_color=colour, showlegend=column == 1, **place
    )
