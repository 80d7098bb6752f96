"""Edits: hooks that are plain data. Each treats every token alone, so the engine keeps all its shortcuts."""

from .ablation import Ablation, ablate
from .edit import Edit, is_array
from .noising import Noise, noise
from .projection import Clamp, Projection, clamp, project_out
from .replacement import Replacement, replace
from .splicing import Splice, splice
from .steering import Steering, steer

__all__ = [
    "Ablation",
    "Clamp",
    "Edit",
    "Noise",
    "Projection",
    "Replacement",
    "Splice",
    "Steering",
    "ablate",
    "clamp",
    "is_array",
    "noise",
    "project_out",
    "replace",
    "splice",
    "steer",
]
