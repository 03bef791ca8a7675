"""Results in, plotly figures out."""

from circuits.plots.audit import (
    axis_heatmap,
    layer_auc,
    layer_recovery,
    lens_fidelity,
    precision_differences,
    prompt_tokens,
)
from circuits.plots.heads import component_activations, head_activations, head_classes, head_overlaps
from circuits.plots.robustness import bandwidth_classes, head_densities

__all__ = [
    "axis_heatmap",
    "bandwidth_classes",
    "component_activations",
    "head_activations",
    "head_classes",
    "head_densities",
    "head_overlaps",
    "layer_auc",
    "layer_recovery",
    "lens_fidelity",
    "precision_differences",
    "prompt_tokens",
]
