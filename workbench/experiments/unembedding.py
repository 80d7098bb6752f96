"""The tokens that a direction in the stream promotes and suppresses."""

import operator
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy.matrices import Matrices, Unembedding
from ..anatomy.places import sites_of
from ..anatomy.sites import NotFoundError
from ..engine.kernels import linear
from ..features.variable import Features
from ..inputs.token_text import TokenTexts
from ..room import require_memory
from ..transfers import to_device
from ..variables.selection import Indices, Selection
from .matrices import weights_origin

_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 1024, 8192
_BYTES_A_RANK = 2 * (8 + 4 + 8)  # an id, a logit and a text, at either end


def unembed(
    model: nn.Module, directions: Any, top_k: int = 10, *, fold_norm: bool = False, features: Indices = None
) -> xr.Dataset:
    """Find the tokens whose logits a direction raises most, and those that it lowers most.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    directions : DataArray, tensor, array, list or Features
        One vector or many, with the stream's width along the dim `hidden`, or else along the last axis. They may be
        rows of `matrices`, steering vectors or rows of a capture. A dictionary gives its features' directions.
    top_k : int
        How many tokens are kept at each end.
    fold_norm : bool
        Whether the directions first get the final norm's gain and any centring, as they would on their way from the
        stream to the logits. Otherwise the logits are `directions @ unembed`.
    features : int or list of int, optional
        Those of a dictionary. By default, all.

    Returns
    -------
    Dataset
        `top_id`, `top_text` and `top_logit` for the promoted tokens, and `bottom_id`, `bottom_text` and `bottom_logit`
        for the suppressed ones. They have the other dims of `directions`, and then `rank`, where 0 is the strongest.
        No bias is added. A direction with a NaN gives the id -1.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> paris = wb.matrices(model).embed.sel(vocab=model.tokenizer.encode(" Paris")[0])
    >>> wb.unembed(model, paris, top_k=2).top_text.values.tolist()
    [' Paris', 'Paris']
    """
    if isinstance(directions, Features):
        directions = _of_features(model, directions, features)
    elif features is not None:
        raise ValueError("`features` picks from a dictionary, and `directions` is not one.")
    source, directions = Matrices(model, fold_norm), _labelled(directions)
    try:
        head = source.unembedding()
    except NotFoundError as reason:
        raise ValueError(f"This model has no unembed matrix: {reason}.") from None
    hidden, vocabulary = head.matrix.shape
    if directions.sizes["hidden"] != hidden:
        raise ValueError(f"A direction has the stream's {hidden} entries, and these have {directions.sizes['hidden']}.")
    if isinstance(top_k, bool) or not hasattr(top_k, "__index__") or not 1 <= operator.index(top_k) <= vocabulary:
        raise ValueError(f"top_k must be an integer from 1 to the vocabulary's {vocabulary}, not {top_k!r}.")
    count = directions.size // hidden
    require_memory(count * top_k * _BYTES_A_RANK, f"The result, at top_k={top_k},", "Lower top_k, or pass fewer.")

    rows = torch.tensor(np.ascontiguousarray(directions.values).reshape(count, hidden), device="cpu")
    with torch.no_grad(), torch.autocast(head.matrix.device.type, enabled=False):
        parts = [_extremes(head, part, top_k) for part in rows.split(_ROWS_AT_ONCE)]
    shape, texts = (2, *directions.shape[:-1], top_k), TokenTexts(getattr(model, "tokenizer", None))
    ids, logits = (torch.cat(each, 1).view(shape).numpy() for each in zip(*parts, strict=True))
    data = {
        f"{end}_{name}": ((*directions.dims[:-1], "rank"), values[index])
        for index, end in enumerate(("top", "bottom"))
        for name, values in (("id", ids), ("text", texts.padded(ids)), ("logit", logits))
    }
    coords = {name: coord.variable for name, coord in directions.coords.items() if "hidden" not in coord.dims}
    return xr.Dataset(data, coords | {"rank": np.arange(top_k)}, weights_origin(source))


def _of_features(model: nn.Module, dictionary: Features, features: Indices) -> xr.DataArray:
    sites_of(model, dictionary)  # it refuses one for another model
    if dictionary.written.dims not in (None, ("hidden",)):
        raise ValueError(f"The directions of {dictionary} lie in {dictionary.written}, and not in the stream.")
    numbers = Selection.of(dictionary, features=features).units_at(None, dictionary.width)
    rows = dictionary.directions if features is None else dictionary.directions_of(numbers)
    return xr.DataArray(_as_array(rows), {"feature": numbers}, ("feature", "hidden"))


def _labelled(directions: Any) -> xr.DataArray:
    """With `hidden` last."""
    if isinstance(directions, xr.Dataset):
        raise TypeError(f"`directions` is a Dataset. Pass one of its arrays: {', '.join(map(str, directions))}.")
    if not isinstance(directions, xr.DataArray):
        values = _as_array(directions)
        leading = ["direction"] if values.ndim == 2 else [f"direction_{axis}" for axis in range(values.ndim - 1)]
        directions = xr.DataArray(values, dims=[*leading, "hidden"][: values.ndim])
    if directions.dtype.kind not in "iuf" or not directions.ndim:
        raise TypeError("`directions` takes vectors of numbers. For a token's direction, use wb.matrices(model).embed.")
    if "hidden" not in directions.dims:
        directions = directions.rename({directions.dims[-1]: "hidden"})
    if "rank" in (*directions.dims, *directions.coords):
        raise ValueError("The result has a dim `rank`, so the directions cannot have one. Rename theirs.")
    return directions.transpose(..., "hidden")


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return values.to(torch.promote_types(values.dtype, torch.float32)).numpy()
    is_nested = isinstance(values, list | tuple) and any(isinstance(item, Tensor) for item in values)
    return np.stack(list(map(_as_array, values))) if is_nested else np.asarray(values)


def _extremes(head: Unembedding, rows: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Ids and logits, as (top and bottom, row, rank). A 16-bit matrix is widened a few tokens at a time."""
    is_missing = ~rows.isfinite().all(1, keepdim=True)
    rows = to_device(rows, head.matrix.device, torch.promote_types(head.matrix.dtype, torch.float32))
    rows = rows if head.norm is None else head.norm(rows)
    ids, sizes = [], []
    for start in range(0, head.matrix.shape[1], _TOKENS_AT_ONCE):
        logits = linear(rows, head.matrix.T[start : start + _TOKENS_AT_ONCE].to(rows.dtype))
        top, bottom = (logits.topk(min(top_k, logits.shape[1]), largest=largest) for largest in (True, False))
        ids.append(torch.stack([top.indices, bottom.indices]) + start)
        sizes.append(torch.stack([top.values, -bottom.values]))
    best = torch.cat(sizes, -1).topk(top_k)
    logits = torch.stack([best.values[0], -best.values[1]]).cpu()
    chosen = torch.cat(ids, -1).gather(-1, best.indices).cpu()
    return chosen.masked_fill(is_missing, -1), logits.masked_fill(is_missing, torch.nan)
