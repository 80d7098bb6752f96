"""Shuffled batches of rows as torch tensors, for training probes and sparse autoencoders.

An epoch is one permutation of all rows, not a shuffle inside a buffer. Many batches are fetched in one read, so that
the cost of visiting a shard is shared among them.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from .errors import unknown_name
from .reader import open_store
from .schema import row_dim

_FETCH_BYTES = 30 << 20


def shuffled_batches(
    acts: xr.Dataset | xr.DataArray | str | os.PathLike[str],
    variable: str | Sequence[str],
    *,
    batch_size: int,
    layer: int | Sequence[int] | None = None,
    labels: str | Sequence[str] = (),
    seed: int = 0,
    epochs: int = 1,
    drop_last: bool = False,
    device: Any = None,
) -> Iterator[Any]:
    """Iterate over every row of some variables once an epoch, in random order, as torch tensors.

    Parameters
    ----------
    acts
        A store's path, an opened store, a capture in memory, or a selection from one.
    variable
        The name of the variable to read, or a list of names. Their batches hold the same rows in the same order.
    batch_size
        The number of rows in a batch.
    layer
        One layer gives (batch, ...), and a list gives (batch, layer, ...). By default all layers are taken, and the
        axis is dropped if there is only one. Among several variables, it applies to those that have layers.
    labels
        The names of labels or other coordinates to yield beside the values.
    seed
        The order depends on this and the number of rows alone.
    epochs
        The number of passes over the rows, each in a new order.
    drop_last
        Whether to leave out an epoch's last batch if it is smaller.
    device
        Where the tensors go, by default the CPU.

    Returns
    -------
    iterator
        Of tensors. With a list of variables or with `labels`, of tuples: a tensor for each variable, and then each
        label, as a tensor or a list of texts.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["Thank you", "Get lost"], "post_mlp", layers=[0], labels={"rude": [False, True]})
    >>> for x, y in wb.shuffled_batches(acts, "post_mlp", labels="rude", batch_size=3):
    ...     print(tuple(x.shape), tuple(y.shape))
    (3, 768) (3,)
    (1, 768) (1,)
    """
    if batch_size < 1 or epochs < 0:
        raise ValueError(f"batch_size must be at least 1 and epochs at least 0, not {batch_size} and {epochs}.")
    if not isinstance(acts, xr.Dataset):
        acts = acts.to_dataset() if isinstance(acts, xr.DataArray) else open_store(acts)
    arrays = _chosen_arrays(acts, [variable] if isinstance(variable, str) else list(variable), layer)
    dim = row_dim(arrays[0])
    known = {name: coord for name, coord in arrays[0].coords.variables.items() if coord.dims == (dim,)}
    columns = [array.variable for array in arrays]
    for name in [labels] if isinstance(labels, str) else labels:
        if name not in known:
            raise unknown_name("label", name, known)
        columns.append(known[name])
    # The batches come from a generator of their own, so that a wrong argument fails here and not at the first batch.
    batches = _batches(columns, dim, batch_size, seed, epochs, drop_last, device)
    return (batch[0] for batch in batches) if isinstance(variable, str) and len(columns) == 1 else batches


def _chosen_arrays(acts: xr.Dataset, names: Sequence[str], layer: int | Sequence[int] | None) -> list[xr.DataArray]:
    if not names:
        raise ValueError("No variable is named. Ask for one, such as 'post_mlp'.")
    for name in names:
        if name not in acts.data_vars:
            raise unknown_name("variable", name, acts.data_vars)
        if row_dim(acts) not in acts[name].dims:
            raise ValueError(f"{name!r} has no rows to shuffle: its dims are {acts[name].dims}.")
    arrays = [acts[name] for name in names]
    any_in_layers = any("layer" in array.coords for array in arrays)
    return [x if any_in_layers and "layer" not in x.coords else _choose_layers(x, layer) for x in arrays]


def _choose_layers(array: xr.DataArray, layer: int | Sequence[int] | None) -> xr.DataArray:
    if layer is None:
        return array.isel(layer=0) if array.sizes.get("layer") == 1 else array
    held = np.atleast_1d(array["layer"].values).tolist() if "layer" in array.coords else []
    for wanted in np.atleast_1d(layer).tolist():
        if wanted not in held:
            raise KeyError(f"{array.name!r} has no layer {wanted!r}. Its layers are {held}.")
    return array.sel(layer=np.asarray(layer)) if "layer" in array.dims else array


def _batches(
    columns: list[xr.Variable], dim: str, batch_size: int, seed: int, epochs: int, drop_last: bool, device: Any
) -> Iterator[tuple[Any, ...]]:
    import torch  # here, so that browsing a store does not load it

    def convert(batch: np.ndarray) -> Any:
        is_text = batch.dtype.kind in "OUT"
        return batch.tolist() if is_text else torch.as_tensor(np.ascontiguousarray(batch), device=device)

    size = columns[0].sizes[dim]
    used = size - size % batch_size if drop_last else size
    row_bytes = sum(column.size * column.dtype.itemsize for column in columns) // max(1, size)
    fetch = batch_size * max(1, _FETCH_BYTES // max(1, batch_size * row_bytes))
    generator = np.random.default_rng(seed)
    for _ in range(epochs):
        permutation = np.arange(size, dtype=np.min_scalar_type(size))
        generator.shuffle(permutation)
        for start in range(0, used, fetch):
            # Rows are read in ascending order, and shuffled by the one copy that gives each batch its own memory.
            rows, places = np.unique(permutation[start : min(start + fetch, used)], return_inverse=True)
            rows = rows.astype(np.int64)
            fetched = [np.moveaxis(each.isel({dim: rows}).values, each.get_axis_num(dim), 0) for each in columns]
            for first in range(0, len(rows), batch_size):
                yield tuple(convert(values[places[first : first + batch_size]]) for values in fetched)
