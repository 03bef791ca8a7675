"""Token attribution: Figure 7, and a prompt as coloured tokens."""

from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from markupsafe import Markup

from circuits.errors import CircuitsError
from circuits.model.edits import Head
from circuits.plots.heads import CLASS_COLOURS, CLASS_NAMES
from circuits.plots.theme import BLUE, GREY, VERMILION, panels, translucent
from circuits.refusal.attribution import PARTS, REQUEST, Attribution
from circuits.refusal.heads import CLASSES, COMPROMISED, SAFETY_ALIGNED, SALIENT, HeadClasses

_TOKEN = Markup('<span title="{}" style="background:{};border-bottom:2px solid {}">{}</span>')
_VIEW = Markup('<div style="white-space:pre-wrap;overflow-wrap:anywhere;font:14px/1.9 monospace">{}</div>')


def attribution_parts(attribution: Attribution, heads: HeadClasses) -> go.Figure:
    """Figure 7: what each part of the attacks gives each class, a point a head. Unsplit prompts are left out."""
    frame = attribution.by_head(heads)
    parts = {
        "request": "Request",
        "attack_template": "Attack template",
        "chat_template": "Chat template",
        "total": "Total",
    }
    figure = panels(list(parts.values()), x="", y="Benign standard deviations")
    for column, part in enumerate(parts, start=1):
        for label in (COMPROMISED, SAFETY_ALIGNED, SALIENT):
            rows = frame[frame["label"] == CLASSES[label]]
            text = [f"Layer {row.layer}, head {row.head}" for row in rows.itertuples()]
            style = {"fillcolor": CLASS_COLOURS[label], "line": {"color": "#222222", "width": 1}, "marker_size": 4}
            place = {"showlegend": column == 1, "legendgroup": CLASSES[label], "row": 1, "col": column}
            figure.add_box(
                y=rows[part], text=text, name=CLASS_NAMES[label], boxpoints="all", pointpos=0, **style, **place
            )
    return figure.update_xaxes(showticklabels=False, ticks="").update_yaxes(zeroline=True, zerolinecolor=GREY)


def coloured_tokens(attribution: Attribution, prompt: int = 0, heads: Sequence[Head] | None = None) -> Markup:
    """HTML that shows itself in a notebook. Red tokens raise the mean score of `heads`, and blue ones lower it.

    The request is underlined, and hovering gives each token's value.
    """
    if heads is not None and not len(heads):
        raise CircuitsError("There are no heads to show.")
    by_head = attribution.values[prompt]
    values = by_head.mean(axis=(0, 1)) if heads is None else by_head[*np.transpose(heads)].mean(axis=0)
    largest = np.abs(values).max() or 1.0
    spans = [
        _TOKEN.format(
            f"{value:+.3f} σ, {PARTS[part].replace('_', ' ')}",
            translucent(VERMILION if value > 0 else BLUE, round(0.75 * float(abs(value) / largest) ** 0.5, 2)),
            "#222222" if part == REQUEST else "transparent",
            token.replace("\n", "↵\n"),
        )
        for token, value, part in zip(attribution.tokens[prompt], values, attribution.parts[prompt], strict=True)
    ]
    return _Html(_VIEW.format(Markup().join(spans)))


class _Html(Markup):
    def _repr_html_(self) -> str:
        return str(self)
