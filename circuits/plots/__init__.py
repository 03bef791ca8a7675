"""Results in, plotly figures out."""

from circuits.plots.heads import component_activations, head_activations, head_classes, head_overlaps
from circuits.plots.robustness import bandwidth_classes, head_densities

__all__ = [
    "bandwidth_classes",
    "component_activations",
    "head_activations",
    "head_classes",
    "head_densities",
    "head_overlaps",
]
