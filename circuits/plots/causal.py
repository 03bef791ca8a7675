"""The causal tests: Figures 5 and 6, dose sweeps and patching maps."""

import numpy as np
import plotly.graph_objects as go

from circuits.errors import CircuitsError
from circuits.plots.heads import head_maps
from circuits.plots.theme import BLUE, GREY, VERMILION, add_band, diverging, panels
from circuits.refusal.ablation import AblationCurve
from circuits.refusal.direction import MAX_KL
from circuits.refusal.downstream import Downstream
from circuits.refusal.patch_maps import PatchMap
from circuits.stats import pearson

_ARMS = {
    "target": ("Target heads", VERMILION, "solid"),
    "random": ("Random heads", GREY, "dot"),
    "matched": ("Matched by layer and norm", BLUE, "dash"),
}


def ablation(curve: AblationCurve) -> go.Figure:
    """Figure 5, or a dose sweep: non-refusal with 95% bands, and beside it what else the edits do."""
    measures = {
        "non_refusal": "Non-refusal, first token" if curve.first_token else "Non-refusal",
        **({} if curve.first_token else {"broken": "Broken replies"}),
        "benign_kl": "Benign KL (nats)",
        "benign_loss": "Benign loss (nats)",
    }
    title = f"Dose, {curve.rule} rule" if curve.varies_dose else "Heads suppressed"
    figure = panels(list(measures.values()), x=title, y="", height=340, shared_y=False)
    for arm, rows in curve.to_frame().groupby("arm", sort=False):
        name, colour, dash = _ARMS[arm]
        x = [f"{dose:g}" for dose in rows["dose"]] if curve.varies_dose else list(rows["heads"])
        add_band(figure, x, rows, colour, arm, column=1)
        for column, measure in enumerate(measures, start=1):
            style = {"name": name, "legendgroup": arm, "mode": "lines+markers", "line": {"color": colour, "dash": dash}}
            figure.add_scatter(x=x, y=rows[measure], showlegend=column == 1, row=1, col=column, **style)
    figure.update_yaxes(rangemode="tozero", exponentformat="power")
    figure.update_xaxes(**{"type": "category"} if curve.varies_dose else {"tickvals": curve.counts})
    for column in (1,) if curve.first_token else (1, 2):
        figure.update_yaxes(range=[-0.03, 1.03], tickformat=".0%", col=column)
    # On its own scale, rounding noise would look like an effect.
    figure.update_yaxes(autorangeoptions_include=MAX_KL, col=list(measures).index("benign_kl") + 1)
    return figure.update_layout(legend={"orientation": "h", "y": 1.14, "yanchor": "bottom"})


def downstream(result: Downstream) -> go.Figure:
    """Figure 6: mean activation of later heads; each title has the mean absolute activation."""
    names = {"harmful": "Harmful", "attack": "Attack", "target": "Aligned suppressed", "matched": "Matched control"}
    grids = {f"{name}: {result.strength[key].mean():.3g}": result.maps[key] for key, name in names.items()}
    figure = head_maps(grids, first_layer=result.first_layer)
    return figure.update_layout(coloraxis=diverging(list(grids.values()), "Mean projection"), height=300)


def patching(result: PatchMap) -> go.Figure:
    """Each head's effect on refusal when patched alone, beside the one-pass estimate."""
    real = {} if result.refusal is None else {f"Patched into the {result.into}": result.refusal}
    grids = real | {"Gradient estimate": result.estimate}
    return head_maps(grids).update_layout(coloraxis=diverging(list(grids.values()), "Change in refusal log-odds"))


def faithfulness(result: PatchMap) -> go.Figure:
    """Each trace's predicted change along the direction against the patched one, a point a head."""
    if result.projection is None or not result.predicted:
        raise CircuitsError("This map has no predictions to compare. Compute it with traces= and exact=True.")
    titles = [f"{name}: r = {pearson(guess, result.projection):.2f}" for name, guess in result.predicted.items()]
    figure = panels(titles, x="Predicted change", y="Patched change", height=340)
    text = [f"Layer {layer}, head {head}" for layer, head in np.ndindex(result.projection.shape)]
    for column, guess in enumerate(result.predicted.values(), start=1):
        style = {"mode": "markers", "marker": {"color": BLUE, "size": 5, "opacity": 0.7}, "showlegend": False}
        figure.add_scatter(x=guess.ravel(), y=result.projection.ravel(), text=text, name="", row=1, col=column, **style)
    return figure
