"""What every format's reader works with, and what it gives."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..dictionary import Dictionary


@dataclass(frozen=True)
class Place:
    """Where a file says that its dictionary belongs. `doubt` says why a variable is missing.

    With `names_branch`, the file names the module of a block's MLP or attention, and not what it adds to the stream.
    """

    variable: str | None = None
    layer: int | None = None
    writes: str | None = None
    doubt: str = "The file does not say where the dictionary belongs."
    names_branch: bool = False


@dataclass(frozen=True)
class Stored:
    """A dictionary as its files describe it.

    `input_scale` is a factor on the activations that the weights do not include, or None if the files have lost it.
    """

    module: Dictionary
    place: Place
    is_transcoder: bool = False
    centre: bool = False
    input_scale: float | None = 1.0
    name: str | None = None


@dataclass(frozen=True)
class Folder:
    """`label` is its whole path, or the repository and subfolder. Some formats name the place only there."""

    path: Path
    label: str

    def options(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads((self.path / name).read_bytes())
        except ValueError as error:
            raise ValueError(f"Its {name} is not JSON: {error}.") from None
        if not isinstance(found, dict):
            raise ValueError(f"Its {name} holds no options by name.")
        return found

    def weights(self, name: str) -> dict[str, Tensor]:
        """In float32 at least, since 16 bits would round which features are the largest."""
        try:
            found = _arrays_in(self.path / name) if name.endswith(".npz") else load_file(self.path / name)
        except (SafetensorError, ValueError, EOFError, BadZipFile) as error:
            raise ValueError(f"Its {name} is damaged, or holds more than numbers: {error}") from None
        # They are copied, so that a later change of the file cannot reach them.
        return {key: x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for key, x in found.items()}


def _arrays_in(file: Path) -> dict[str, Tensor]:
    with np.load(file, allow_pickle=False) as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def require_known(options: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := {key: value for key, value in options.items() if key not in known}:
        raise ValueError(f"It has options that are not known here, and that may change its values: {unknown}.")


def chosen[T](options: Mapping[str, Any], key: str, *supported: T) -> T:
    """The value of an option, which is the first that is supported if it is absent or null."""
    value = supported[0] if options.get(key) is None else options[key]
    if value not in supported:
        raise ValueError(f"Its {key} is {value!r}, and only these are supported: {', '.join(map(repr, supported))}.")
    return value


def require_weights(weights: Mapping[str, Tensor], expected: Collection[str]) -> None:
    if weights.keys() != set(expected):
        raise ValueError(f"Its options call for the weights {sorted(expected)}, but it holds {sorted(weights)}.")


def require_sizes(module: Dictionary, inputs: int | None, width: int | None) -> None:
    held = tuple(module.W_enc.shape)
    if (inputs or held[0], width or held[1]) != held:
        raise ValueError(f"Its options give {width} features of {inputs} inputs, but its encoder's shape is {held}.")
