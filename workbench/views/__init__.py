"""Visualizers: labelled arrays in, matplotlib figures out. Nothing here knows of models or widgets."""

from .activations import activation_heatmap
from .attention import attention_pattern
from .attribution import logit_attribution
from .breaks import line_points, mark_present, thinned, unpadded
from .characters import readable_tokens
from .circuits import circuit_graph, faithfulness_curve
from .features import example_tokens, feature_examples
from .figures import LINE_COLOURS, new_figure, to_png
from .geometry import layer_similarity, pca_scatter
from .grids import array_heatmap, histogram_over_time
from .heads import head_overview, head_scores
from .heatmaps import heatmap, keep_peaks, peak_places, scale_limit
from .labels import label_axis, token_label
from .lens import logit_lens
from .lines import history_lines, line_plot
from .patching import patching_effect
from .probes import probe_scores
from .profile import generation_profile
from .registry import Visualizer, named, visualizer, visualizers
from .rows import jumps, samples_of
from .sketches import Sketch
from .spectrum import power_along_positions, power_spectrum
from .steering import steering_texts
from .tokens import token_norms, token_values, top_tokens

__all__ = [
    "LINE_COLOURS",
    "Sketch",
    "Visualizer",
    "activation_heatmap",
    "array_heatmap",
    "attention_pattern",
    "circuit_graph",
    "example_tokens",
    "faithfulness_curve",
    "feature_examples",
    "generation_profile",
    "head_overview",
    "head_scores",
    "heatmap",
    "histogram_over_time",
    "history_lines",
    "jumps",
    "keep_peaks",
    "label_axis",
    "layer_similarity",
    "line_plot",
    "line_points",
    "logit_attribution",
    "logit_lens",
    "mark_present",
    "named",
    "new_figure",
    "patching_effect",
    "pca_scatter",
    "peak_places",
    "power_along_positions",
    "power_spectrum",
    "probe_scores",
    "readable_tokens",
    "samples_of",
    "scale_limit",
    "steering_texts",
    "thinned",
    "to_png",
    "token_label",
    "token_norms",
    "token_values",
    "top_tokens",
    "unpadded",
    "visualizer",
    "visualizers",
]
