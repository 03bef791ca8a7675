"""Maps of heads by layer: Figures 1, 3, 4 and A1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go

from circuits.plots.theme import BLUE, PALE, VERMILION, YELLOW, colorbar, diverging, panels, whole_ticks
from circuits.refusal.heads import WEAK, HeadClasses
from circuits.refusal.scores import ComponentScores

CLASS_NAMES = ("Weakly discriminative", "Harmful-salient", "Compromised", "Safety-aligned")
CLASS_COLOURS = (PALE, BLUE, VERMILION, YELLOW)


def component_activations(components: Mapping[str, ComponentScores]) -> go.Figure:
    """Figure 1: the mean write to the refusal direction by every head and MLP, a panel for each set of prompts."""
    means = {name.capitalize(): scores.values.mean(axis=0) for name, scores in components.items()}
    layers, columns = next(iter(means.values())).shape
    names = [*(f"head {head}" for head in range(columns - 1)), "MLP"]
    figure = head_maps(means, [[f"Layer {layer}, {name}" for name in names] for layer in range(layers)])
    ticks = [*range(0, columns - 2, 2 * whole_ticks(columns)["dtick"])]
    figure.update_xaxes(tickmode="array", tickvals=[*ticks, columns - 1], ticktext=[*map(str, ticks), "MLP"])
    return figure.update_layout(coloraxis=diverging(list(means.values()), "Mean projection"))


def head_activations(heads: HeadClasses) -> go.Figure:
    """Figure 3: standardised mean scores. The benign panel is zero by construction, and shows the scale's centre."""
    sets = {"Benign": heads.benign, "Harmful": heads.harmful, "Attack": heads.attack}
    grids = {name: heads.standardised(scores) for name, scores in sets.items()}
    figure = head_maps(grids, _descriptions(heads))
    return figure.update_layout(coloraxis=diverging(list(grids.values()), "Benign standard deviations"))


def head_overlaps(heads: HeadClasses) -> go.Figure:
    """Figure A1: the overlaps behind the two stages. Dark heads tell the two sets apart."""
    evidence = heads.evidence
    grids = {"Harmful against benign": evidence.benign_overlap, "Harmful against attack": evidence.attack_overlap}
    coloraxis = {"colorscale": "Viridis", "cmin": 0, "cmax": 1, "colorbar": colorbar("Overlap")}
    return head_maps(grids, _descriptions(heads)).update_layout(coloraxis=coloraxis)


def head_classes(heads: HeadClasses) -> go.Figure:
    """Figure 4: each head's class, with marks on those that are unstable or score harmful below benign."""
    labels = heads.labels
    figure = panels([""], x="Head", y="Layer", height=max(360, 12 * len(labels)))
    counts = np.bincount(labels.ravel(), minlength=len(CLASS_NAMES))
    add_class_map(figure, [f"{name} ({count})" for name, count in zip(CLASS_NAMES, counts, strict=True)], z=labels)
    figure.update_traces(
        text=_descriptions(heads), hovertemplate="%{text}<extra></extra>", selector={"type": "heatmap"}
    )
    marks = {
        "Harmful below benign": (heads.standardised(heads.harmful) < 0, "triangle-down", -0.17),
        "Kept in under 80% of resamples": (heads.stability < 0.8, "circle", 0.17),
    }
    for name, (marked, symbol, offset) in marks.items():
        layer, head = np.nonzero(marked & (labels != WEAK))
        marker = {"symbol": symbol, "color": "white", "size": min(8, 220 / labels.shape[1]), "line_width": 1}
        figure.add_scatter(x=head + offset, y=layer, name=name, mode="markers", marker=marker, hoverinfo="skip")
    figure.update_xaxes(range=[-0.5, labels.shape[1] - 0.5], **whole_ticks(labels.shape[1]))
    return figure.update_yaxes(range=[-0.5, len(labels) - 0.5], **whole_ticks(len(labels)))


def add_class_map(figure: go.Figure, names: Any = CLASS_NAMES, **heatmap: Any) -> None:
    """A heatmap of class labels, with a legend in place of a colour bar."""
    scale = [[(index + edge) / 4, colour] for index, colour in enumerate(CLASS_COLOURS) for edge in (0, 1)]
    figure.add_heatmap(colorscale=scale, zmin=-0.5, zmax=3.5, showscale=False, xgap=1, ygap=1, **heatmap)
    for name, colour in zip(names, CLASS_COLOURS, strict=True):
        marker = {"symbol": "square", "size": 12, "color": colour}
        figure.add_scatter(x=[None], y=[None], name=name, mode="markers", marker=marker)


def head_maps(grids: Mapping[str, np.ndarray], text: Any = None, first_layer: int = 0) -> go.Figure:
    """A [layer, head] heatmap for each grid, on one colour axis."""
    layers, heads = next(iter(grids.values())).shape
    figure = panels(list(grids), x="Head", y="Layer", height=max(380, 10 * layers))
    hover = ("%{text}" if text else "Layer %{y}, head %{x}") + "<br>Value: %{z:.3g}<extra></extra>"
    for column, grid in enumerate(grids.values(), start=1):
        figure.add_heatmap(
            z=grid, y0=first_layer, text=text, hovertemplate=hover, coloraxis="coloraxis", row=1, col=column
        )
    return figure.update_xaxes(**whole_ticks(heads)).update_yaxes(**whole_ticks(layers))


def _descriptions(heads: HeadClasses) -> list[list[str]]:
    described = [
        f"Layer {row.layer}, head {row.head}: {CLASS_NAMES[label].lower()} (stability {row.stability:.0%})<br>"
        f"Overlap with benign {row.benign_overlap:.2f}, with attack {row.attack_overlap:.2f}<br>"
        f"Harmful {row.z_harmful:+.1f} σ, attack {row.z_attack:+.1f} σ"
        for row, label in zip(heads.to_frame().itertuples(), heads.labels.ravel(), strict=True)
    ]
    return np.reshape(described, heads.labels.shape).tolist()
