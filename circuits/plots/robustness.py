"""How the classes depend on the KDE's bandwidth: Figures A2 and A3."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from circuits.errors import CircuitsError
from circuits.plots.heads import CLASS_NAMES, add_class_map
from circuits.plots.theme import BLUE, GREY, ORANGE, panels, translucent
from circuits.refusal.heads import BANDWIDTHS, WEAK, Head, HeadClasses
from circuits.stats import Density, overlap, standardise


def bandwidth_classes(heads: HeadClasses, bandwidths: Sequence[float] = BANDWIDTHS) -> go.Figure:
    """Figure A2: the class at each bandwidth of every head that is discriminative at any, grouped by class."""
    swept = np.stack([heads.labels_at(bandwidth) for bandwidth in bandwidths])
    shown = sorted(np.argwhere((swept != WEAK).any(axis=0)).tolist(), key=lambda at: -heads.labels[at[0], at[1]])
    layer, head = np.reshape(shown, (-1, 2)).astype(int).T
    figure = panels([""], x="Head", y="Bandwidth factor")
    add_class_map(
        figure,
        z=swept[:, layer, head],
        x=[f"L{at[0]} H{at[1]}" for at in shown],
        y=[f"{bandwidth:g}" for bandwidth in bandwidths],
        text=np.array(CLASS_NAMES)[swept[:, layer, head]],
        hovertemplate="%{x} at bandwidth ×%{y}: %{text}<extra></extra>",
    )
    figure.update_xaxes(type="category", tickangle=-90, tickfont_size=10, showgrid=False)
    figure.update_yaxes(type="category", showgrid=False)
    return figure.update_layout(legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"})


def head_densities(
    heads: HeadClasses, head: Head | None = None, bandwidths: Sequence[float] = (0.5, 1.0, 2.0)
) -> go.Figure:
    """Figure A3: one head's score densities at several bandwidths; by default, those of `heads.example`."""
    layer, index = head or heads.example
    sets = {"Benign": (heads.benign, GREY), "Harmful": (heads.harmful, BLUE), "Attack": (heads.attack, ORANGE)}
    at = np.s_[:, layer, index, None]
    samples = {name: standardise(scores.values[at], heads.benign.values[at]) for name, (scores, _) in sets.items()}
    if not any(np.ptp(values) for values in samples.values()):
        raise CircuitsError(f"Layer {layer}, head {index} is constant, so it has no density.")
    shared = [overlap(samples["Harmful"], samples["Attack"], bandwidth)[0] for bandwidth in bandwidths]
    titles = [f"Bandwidth ×{b:g}: overlap {value:.2f}" for b, value in zip(bandwidths, shared, strict=True)]
    figure = panels(titles, x=f"Layer {layer}, head {index} (benign σ)", y="Density", height=340)
    pooled = np.concatenate(list(samples.values()))
    x = np.linspace(pooled.min() - pooled.std(), pooled.max() + pooled.std(), 300)
    for column, bandwidth in enumerate(bandwidths, start=1):
        curves = {name: Density.fit(s, bandwidth).at(x[None])[0] for name, s in samples.items() if np.ptp(s)}
        place = {"x": x, "mode": "lines", "showlegend": column == 1, "row": 1, "col": column}
        for name, y in curves.items():
            figure.add_scatter(y=y, name=name, legendgroup=name, line_color=sets[name][1], **place)
        both = np.minimum(curves.get("Harmful", 0 * x), curves.get("Attack", 0 * x))
        fill = {"fill": "tozeroy", "fillcolor": translucent(BLUE), "line_width": 0}
        figure.add_scatter(y=both, name="Overlap", legendgroup="Overlap", **fill, **place)
    return figure
