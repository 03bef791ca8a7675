"""Results in, plotly figures out."""

from circuits.plots.audit import (
    axis_heatmap,
    layer_auc,
    layer_recovery,
    lens_fidelity,
    precision_differences,
    prompt_tokens,
)
from circuits.plots.causal import ablation, downstream, faithfulness, patching
from circuits.plots.heads import component_activations, head_activations, head_classes, head_overlaps
from circuits.plots.robustness import bandwidth_classes, head_densities
from circuits.plots.tokens import attribution_parts, coloured_tokens

__all__ = [
    "ablation",
    "attribution_parts",
    "axis_heatmap",
    "bandwidth_classes",
    "coloured_tokens",
    "component_activations",
    "downstream",
    "faithfulness",
    "head_activations",
    "head_classes",
    "head_densities",
    "head_overlaps",
    "layer_auc",
    "layer_recovery",
    "lens_fidelity",
    "patching",
    "precision_differences",
    "prompt_tokens",
]
