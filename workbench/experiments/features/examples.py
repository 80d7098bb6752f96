"""Where each feature or neuron is active: its examples in their context, its histogram and its density."""

import json
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from filelock import FileLock

from ...progress import Advance, Progress, reporting
from ...room import require_memory
from ...store import StoreError, label_variable, open_store
from ...store.checksums import checksum
from ...store.errors import unknown_name
from ...store.manifest import Manifest
from ...store.samples import coordinate, find, integers
from ...store.single import Contents, write_single
from .examples_blocks import blocks_of, in_text_order
from .examples_tally import BINS, Examples, Histograms

_KEPT_FORMAT = 1  # it changes with the result's layout or meaning, so that no older result is taken for a new one
_MOST = 1000  # examples of each kind, and tokens on each side


def top_examples(
    acts: xr.Dataset | xr.DataArray | str | os.PathLike[str],
    variable: Any = None,
    *,
    layers: int | Iterable[int] | None = None,
    features: int | Iterable[int] | None = None,
    top: int = 16,
    spread: int = 12,
    context: int = 10,
    keep: bool = False,
    progress: Progress = True,
) -> xr.Dataset:
    """Find the passages on which each feature or neuron is most active, and some on which it is less so.

    It reads the activations once, in memory that does not grow with their number. A feature is active where it is
    above 0. An example is a token at which it is larger than anywhere else in that token's context, and tokens that
    follow the same text count as one example. See docs/feature-panel.md.

    Parameters
    ----------
    acts
        A capture, the path of a store, or a selection from either. A context shows only the tokens that it holds.
    variable
        The name of the variable to read, or a `Features`. It can be left out if there is only one.
    layers
        The layers to read, by default all.
    features
        The numbers of the features or neurons, by default all.
    top
        How many of the strongest examples are kept.
    spread
        How many weaker examples are kept at most. The values from the maximum down to about a sixteenth of it are cut
        into so many bands on a log scale, and one example is drawn from each.
    context
        How many tokens are kept on each side of an example.
    keep
        Whether to keep the result in the store's folder, and to use what was kept unless the store has changed since.
        `acts` must then be a path.
    progress
        Whether to show a bar, or a function that gets the fraction that is done.

    Returns
    -------
    xarray.Dataset
        It has the dims of the variable, without `token`. `density` is the share of tokens at which a feature is active,
        `maximum` its largest value, and `histogram` counts those values in bins from 0 up that are `bin_width` wide.
        Along `example`, from the strongest down, lie `value`, `sample`, `position`, `token_id` and `token_text`.
        The coordinate `is_top` marks the strongest. `context_id` and `context_value` also have the dim `offset`, and
        `vocab_text` gives the text of each id. Where there is no example or no token, they hold NaN, -1 or "".

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["The cat sat on the mat.", "A dog ran."], "post_act", layers=[0])
    >>> found = wb.top_examples(acts, context=2).sel(layer=0, neuron=80, example=0)
    >>> "".join(found.vocab_text.sel(vocab=found.context_id).values)
    'A dog ran.'
    """
    sizes = _count("top", top, 1), _count("spread", spread, 0), _count("context", context, 1)
    chosen = {name: _numbers(name, given) for name, given in (("layers", layers), ("features", features))}
    if keep and not isinstance(acts, str | os.PathLike):
        raise TypeError("keep=True keeps the result beside a store, so pass the store's path in place of a Dataset.")
    folder = Path(acts).expanduser().absolute() if isinstance(acts, str | os.PathLike) else None
    # The generation is read first. If the store is overwritten meanwhile, the result is filed under the old one.
    generation = folder and Manifest.read(folder).generation
    array = _selected(variable_of(acts if folder is None else open_store(folder), variable), **chosen)
    if folder is None or not keep:
        return _gathered(array, *sizes, progress)
    held = [array[dim].values.tolist() for dim in array.dims if dim != "token"]
    request = checksum(json.dumps([array.name, held, sizes]).encode())
    file = folder / "examples" / f"{request}-{generation}-{array.sizes['token']}-{_KEPT_FORMAT}.h5"
    return _kept(file, f"{request}-*.h5", lambda: _gathered(array, *sizes, progress))


def variable_of(acts: Any, variable: Any) -> xr.DataArray:
    """One variable of a capture, with the capture's origin among its attributes."""
    name = None if variable is None else str(variable)
    if not isinstance(acts, xr.Dataset | xr.DataArray):
        raise TypeError(f"Expected a capture or the path of a store, not a {type(acts).__name__}.")
    arrays = {acts.name: acts} if isinstance(acts, xr.DataArray) else dict(acts.data_vars)
    if not arrays:
        raise ValueError("These activations hold no variable. If they are a store, it has no samples yet.")
    if name is None and len(arrays) > 1:
        raise ValueError(f"These activations have several variables. Name one of: {', '.join(map(str, arrays))}.")
    if name is not None and name not in arrays:
        raise unknown_name("variable", name, arrays)
    array = arrays[next(iter(arrays)) if name is None else name]
    if hasattr(variable, "digest") and array.attrs.get("dictionary") != variable.digest:
        raise ValueError(f"The activations of {name!r} were captured with another dictionary than this one.")
    if "dictionary" in array.attrs:  # beside other variables, it is padded to their layers and their width
        own = {"layer": lambda x: x == array.attrs.get("layer"), "feature": lambda x: x < array.attrs["width"]}
        masks = {dim: is_own(array[dim].values) for dim, is_own in own.items() if dim in array.dims}
        array = array.isel({dim: mask for dim, mask in masks.items() if not mask.all()})
    return array.assign_attrs(acts.attrs | array.attrs)


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= _MOST:
        raise ValueError(f"{name} must be an integer from {least} to {_MOST:,}, not {value!r}.")
    return int(value)


def _numbers(name: str, given: Any) -> list[int] | None:
    if given is None:
        return None
    if isinstance(given, slice):
        raise TypeError(f"{name}= takes an integer or a list of integers, not {given!r}. Pass a range.")
    is_listed = isinstance(given, Iterable) and not hasattr(given, "shape") and not isinstance(given, str)
    if not (found := integers(name, list(given) if is_listed else given).tolist()):
        raise ValueError(f"{name}= is empty. Name one at least, or leave it out for all.")
    return list(dict.fromkeys(found))


def _selected(array: xr.DataArray, layers: list[int] | None, features: list[int] | None) -> xr.DataArray:
    for name in ("sample", "position", "token_id", "token_text"):
        coordinate(array, name)
    if not array.size:
        raise ValueError(f"There is nothing to find examples in: the activations have the shape {array.shape}.")
    for what, dim, wanted in (("layer", "layer", layers), ("feature", _unit_of(array), features)):
        if wanted is None:
            continue
        if dim not in array.dims:
            raise ValueError(f"{what}s= was given, but these activations have only the dims {array.dims}.")
        held = array[dim].values
        if ((places := find(held, np.array(wanted))) < 0).any():
            raise ValueError(
                f"These activations have no {dim} {wanted[places.argmin()]}. "
                f"They hold {len(held):,}, from {held.min()} to {held.max()}."
            )
        array = array.assign_coords({dim: held}).isel({dim: places})
    return array


def _unit_of(array: xr.DataArray) -> Any:
    """The dim of the features, or None if only one was selected."""
    return next((dim for dim in reversed(array.dims) if dim not in ("layer", "token")), None)


def _gathered(array: xr.DataArray, top: int, spread: int, context: int, progress: Progress) -> xr.Dataset:
    unit, tokens = _unit_of(array), array.sizes["token"]
    outer = {dim: size for dim, size in array.sizes.items() if dim not in ("token", unit)}
    sizes = outer | ({} if unit is None else {unit: array.sizes[unit]})
    needed = math.prod(sizes.values()) * ((top + spread) * (8 * (2 * context + 1) + 28) + 8 * BINS)
    require_memory(needed, "The result", "Choose fewer layers= or features=, or lower top, spread or context.")
    array, texts = in_text_order(array).transpose(*outer, "token", ...), {-1: ""}
    found: dict[str, np.ndarray] = {}
    with reporting(progress, "examples", tokens * math.prod(outer.values()), unit="token") as advance:
        for index in np.ndindex(*outer.values()):
            part = array.isel(dict(zip(outer, index, strict=True)))
            for name, values in _one_pass(part, top, spread, context, texts, advance).items():
                if name not in found:
                    found[name] = np.empty((*sizes.values(), *values.shape[1:]), values.dtype)
                found[name][index] = values[0] if unit is None else values

    vocab = np.array(sorted(texts), np.int32)
    vocab_text = np.array([texts[each] for each in vocab.tolist()], object)
    found["value"], found["token_id"] = (found[f"context_{name}"][..., context].copy() for name in ("value", "id"))
    found["token_text"] = vocab_text[np.searchsorted(vocab, found["token_id"])]
    data = {"vocab_text": label_variable("vocab", vocab_text)}
    for name, values in found.items():
        own = ("bin",) if name == "histogram" else ("example", "offset")[: values.ndim - len(sizes)]
        data[name] = xr.Variable((*sizes, *own), values, fastpath=True)
    coords: dict[Any, Any] = {dim: np.arange(size) for dim, size in sizes.items()}
    coords |= {name: coord.variable for name, coord in array.coords.items() if "token" not in coord.dims}
    coords |= {"example": np.arange(top + spread), "offset": np.arange(-context, context + 1), "vocab": vocab}
    examples = xr.Dataset(data, coords, array.attrs | {"examples_of": str(array.name or ""), "tokens_read": tokens})
    return examples.assign_coords(is_top=examples["example"] < top)


def _one_pass(
    array: xr.DataArray, top: int, spread: int, context: int, texts: dict[int, str], advance: Advance
) -> dict[str, np.ndarray]:
    """The result's arrays for a (token, feature) array. The texts of its tokens are added to `texts`."""
    width = math.prod(array.shape[1:])
    histograms, examples = Histograms(width), Examples(width, top, spread, context)
    for block in blocks_of(array, context):
        entries = block.entries[active := block.active()]
        histograms.add(entries)
        examples.add(block, active, entries)
        ids, first = np.unique(block.ids, return_index=True)
        if new := {token: row for token, row in zip(ids.tolist(), first.tolist(), strict=True) if token not in texts}:
            texts.update(zip(new, block.array["token_text"].variable[list(new.values())].values, strict=True))
        advance(block.own.stop - block.own.start)
    examples.finish(histograms.maximum)
    return {
        "density": histograms.counts.sum(1) / array.sizes["token"],
        "maximum": histograms.maximum,
        "histogram": histograms.counts,
        "bin_width": histograms.widths,
        "sample": examples.samples,
        "position": examples.positions,
        "context_id": examples.ids,
        "context_value": examples.values,
    }


def _kept(file: Path, older: str, gather: Callable[[], xr.Dataset]) -> xr.Dataset:
    """The result in this file, unread. If it is missing or damaged it is made, and takes the place of `older` files."""
    try:
        return Contents.read(file).dataset()
    except StoreError:
        examples = gather()
    try:
        file.parent.mkdir(exist_ok=True)
        with FileLock(file.parent / "writer.lock"):
            write_single(file, examples)
            for other in set(file.parent.glob(older)) - {file}:
                other.unlink()
    except OSError as error:
        warnings.warn(f"The examples could not be kept beside the store: {error}", stacklevel=3)
    return examples
