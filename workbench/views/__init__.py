"""Visualizers: labelled arrays in, matplotlib figures out. Nothing here knows of models or widgets."""

from .activations import activation_heatmap
from .attention import attention_pattern
from .attribution import logit_attribution
from .figures import new_figure, to_png
from .heatmaps import heatmap
from .history import histogram_over_time, history_lines
from .labels import label_axis, token_label
from .lens import logit_lens
from .patching import patching_effect
from .probes import probe_scores
from .profile import generation_profile
from .registry import Visualizer, visualizer, visualizers
from .spectrum import power_along_positions, power_spectrum
from .steering import steering_texts

__all__ = [
    "Visualizer",
    "activation_heatmap",
    "attention_pattern",
    "generation_profile",
    "heatmap",
    "histogram_over_time",
    "history_lines",
    "label_axis",
    "logit_attribution",
    "logit_lens",
    "new_figure",
    "patching_effect",
    "power_along_positions",
    "power_spectrum",
    "probe_scores",
    "steering_texts",
    "to_png",
    "token_label",
    "visualizer",
    "visualizers",
]
