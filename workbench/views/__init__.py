"""Visualizers: labelled arrays in, matplotlib figures out. Nothing here knows of models or widgets."""

from .activations import activation_heatmap
from .attention import attention_pattern
from .figures import new_figure, to_png
from .heatmaps import heatmap
from .labels import label_axis, token_label
from .registry import Visualizer, visualizer, visualizers
from .spectrum import power_along_positions, power_spectrum

__all__ = [
    "Visualizer",
    "activation_heatmap",
    "attention_pattern",
    "heatmap",
    "label_axis",
    "new_figure",
    "power_along_positions",
    "power_spectrum",
    "to_png",
    "token_label",
    "visualizer",
    "visualizers",
]
