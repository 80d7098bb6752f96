"""What a feature panel browses: the features of one variable in one layer, and the public calls that tell of them."""

from __future__ import annotations  # evaluating those of a class would import torch

import os
from collections.abc import Callable, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import workbench as wb

from .calls import Call, Given, program
from .feature_index import FeatureIndex
from .inputs import as_numpy, name_in_notebook
from .slicing import own_part

_PREVIEW_TOKENS, _PREVIEW_VALUES = 8_192, 1 << 23  # the second bounds a dense variable
_MANIFEST = "manifest.json"
_SHOWN = 8  # tokens at each end, and neighbours


class FeatureSource:
    """The panel's arguments, checked. `store` is the path that `acts` was opened from, if it is a whole store."""

    def __init__(self, acts: Any, dictionary: Any, model: Any, labels: str | os.PathLike[str]) -> None:
        if acts is None and dictionary is None:
            raise ValueError("There is nothing to browse. Pass a store or a capture, a dictionary, or both.")
        if dictionary is not None and not isinstance(dictionary, wb.Features):
            raise TypeError(f"dictionary= takes a wb.Features, not a {type(dictionary).__name__}.")
        if not isinstance(acts, xr.Dataset | xr.DataArray | str | os.PathLike | None):
            raise TypeError(f"Expected a store's path, a capture or its top_examples, not a {type(acts).__name__}.")
        self.dictionary, self.model = _given(dictionary, "sae"), _given(model, "model")
        self.labels_folder = Path(labels).expanduser().absolute()
        self.store = _store_of(acts)
        self.acts = _given(acts, "acts")
        self.open()

    def open(self) -> None:
        """List the variables, as the store has them now."""
        self._version = self._version_now()
        acts = self.acts.value if self.store is None else wb.open_store(self.store)
        dictionary, model = self.dictionary.value, self.model.value
        self.is_examples = acts is not None and "examples_of" in acts.attrs
        arrays = {} if acts is None else _arrays_of(acts, self.is_examples)
        if dictionary is not None and acts is not None:
            arrays = {name: x for name, x in arrays.items() if x.attrs.get("dictionary") == dictionary.digest}
            if not arrays:
                raise ValueError(f"These activations were not captured with the dictionary {dictionary.name!r}.")
        if acts is not None and not arrays:
            raise ValueError("These activations have no variable with one value for each token and feature or neuron.")
        own = model and (getattr(model, "name_or_path", "") or type(model).__name__)
        if acts is not None and model is not None and acts.attrs.get("model", own) != own:
            raise ValueError(f"These activations come from {acts.attrs['model']}, and the model is {own}.")
        self.arrays, self.is_unfinished = arrays, acts is not None and acts.attrs.get("complete") == 0
        self._whole = acts

    @property
    def has_changed(self) -> bool:
        """Whether the store was overwritten, resumed or finished since it was opened."""
        return self._version != self._version_now()

    def _version_now(self) -> bytes:
        manifest = None if self.store is None else self.store / _MANIFEST
        return manifest.read_bytes() if manifest is not None and manifest.is_file() else b""

    @property
    def layers(self) -> dict[str, Any]:
        """Those of each variable. A variable that has no dim `layer` has the one layer None."""
        found = {name: x["layer"].values.tolist() if "layer" in x.dims else [None] for name, x in self.arrays.items()}
        return found or {self.dictionary.value.name: [self.dictionary.value.layer]}

    def features(self, variable: str, layer: int | None) -> FeatureSet:
        return FeatureSet(self, variable, layer, self._whole)


class FeatureSet:
    """`examples` and `index` are None until `read` has given them."""

    def __init__(self, source: FeatureSource, variable: str, layer: int | None, acts: Any) -> None:
        self._source, self.variable, self.layer, self._acts = source, variable, layer, acts
        self._array = array = source.arrays.get(variable)
        self._in_layer = {} if array is None or layer is None else {"layer": layer}
        if array is None:
            self.unit, self.numbers = "feature", np.arange(source.dictionary.value.width)
        else:
            self._array = array = array.sel(self._in_layer)
            self.unit = next(str(dim) for dim in array.dims if dim != "token")
            self.numbers = array[self.unit].values
        self.tokens = 0 if array is None else array.sizes.get("token") or acts.attrs["tokens_read"]
        self.index: FeatureIndex | None = None
        self.labels: MutableMapping[int, str] | None = None
        self.labels_fault = ""
        self._effects: tuple[int | None, Any] = None, None  # of the last feature
        try:
            self.labels = wb.feature_labels(source.dictionary.value or array, source.labels_folder)
        except ValueError as error:
            self.labels_fault = str(error)

    def labels_now(self) -> dict[int, str]:
        return {} if self.labels is None else dict(self.labels.items())

    @property
    def is_read(self) -> bool:
        return self.tokens == (0 if self.index is None else self.index.examples.attrs["tokens_read"])

    @property
    def _call(self) -> Call | Given:
        source = self._source
        if source.is_examples:
            return source.acts
        acts, keep = (source.acts, None) if source.store is None else (str(source.store), True)
        variable = None if isinstance(source.acts.value, xr.DataArray) else self.variable
        return Call("top_examples", acts, variable, layers=self.layer, keep=keep)

    def read(self, progress: Callable[[float], None], on_preview: Callable[[], None]) -> None:
        """Get the examples. If that takes a pass over many tokens, those of the first tokens stand in meanwhile."""
        array, call = self._array, self._call
        assert array is not None

        def report(done: float) -> None:  # a result that was kept reports nothing
            progress(done)
            first = _PREVIEW_TOKENS if array.wb.is_sparse else _PREVIEW_VALUES // len(self.numbers) + 1
            if self.index is None and self.tokens > 4 * first:
                preview = wb.top_examples(array.isel(token=slice(first)), progress=False)
                self.index = FeatureIndex(preview, self.unit)
                on_preview()

        examples = call.value if isinstance(call, Given) else call.run(progress=report)
        if any(examples.attrs.get(name) != array.attrs.get(name) for name in ("dictionary", "weights")):
            raise ValueError("The store holds another dictionary or model by now. Press Read the store again.")
        self.index = FeatureIndex(examples.sel(self._in_layer), self.unit)
        self.tokens = examples.attrs["tokens_read"]  # the store may have grown

    @property
    def has_directions(self) -> bool:
        is_neurons = self.variable == "post_act" and self._source.model.value is not None
        return self._source.dictionary.value is not None or (is_neurons and self._neurons_layer is not None)

    @property
    def _neurons_layer(self) -> int | None:
        return None if self._array is None or "layer" not in self._array.coords else int(self._array["layer"])

    @cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray]:
        """What one unit of each feature adds, and its length."""
        if (dictionary := self._source.dictionary.value) is not None:
            found = as_numpy(dictionary.directions)
        else:
            found = wb.matrices(self._source.model.value)["mlp_out"].sel(layer=self._neurons_layer).values
        return found, np.sqrt(np.einsum("ij,ij->i", found, found))

    def effects(self, number: int) -> tuple[xr.Dataset | None, list[tuple[int, float]]]:
        """What `wb.unembed` gives for a feature, if anything, and its neighbours, each with its cosine."""
        if not self.has_directions:
            return None, [] if (index := self.index) is None else index.alike(number, _SHOWN)
        if self._effects[0] != number:
            with wb.isolated():
                directions, lengths = self._directions
                tokens = self._unembedding(number, directions[number]).run() if self._writes_to_stream else None
            cosines = (directions @ directions[number] / (lengths * lengths[number]).clip(min=1e-30))[self.numbers]
            closest = [at for at in np.argsort(-cosines)[: _SHOWN + 1] if self.numbers[at] != number][:_SHOWN]
            self._effects = number, (tokens, [(int(self.numbers[at]), float(cosines[at])) for at in closest])
        return self._effects[1]

    @property
    def _writes_to_stream(self) -> bool:
        """Whether its directions can be unembedded, as far as its variable tells."""
        if self._source.model.value is None or not self.has_directions:
            return False
        if (dictionary := self._source.dictionary.value) is None:
            return True
        if (dims := (dictionary.writes or dictionary.source).dims) is None:  # a module's path
            return dictionary.output_width == getattr(getattr(self._source.model.value, "config", 0), "hidden_size", 0)
        return dims == ("hidden",)

    def _unembedding(self, number: int, direction: np.ndarray | None = None) -> Call:
        model, dictionary = self._source.model, self._source.dictionary
        neuron = f"wb.matrices({model}).mlp_out.sel(layer={self._neurons_layer}, neuron={number})"
        code = neuron if dictionary.value is None else f"{dictionary}.directions[{number}]"
        return Call("unembed", model, Given(direction, code), top_k=_SHOWN, fold_norm=True)

    def code(self, number: int) -> str:
        """It uses the notebook's names for the model, the dictionary and a capture in memory."""
        source, picks = self._source, self._in_layer | {self.unit: number}
        is_plain = all(dim.isidentifier() for dim in picks)
        selection = ", ".join(f"{dim}={label}" for dim, label in picks.items()) if is_plain else repr(picks)
        lines = [] if self._array is None else [f"feature = {self._call}.sel({selection})"]
        if self.labels is not None:
            owner = Given(None, "feature") if source.dictionary.value is None else source.dictionary
            lines.append(f"label = {Call('feature_labels', owner, str(source.labels_folder))}.get({number})")
        lines += [f"tokens = {self._unembedding(number)}"] if self._writes_to_stream else []
        return program(*lines, "" if self._array is None else "wb.views.feature_examples(feature)")


def _given(value: Any, otherwise: str) -> Given:
    return Given(value, (value is not None and name_in_notebook(value)) or otherwise)


def _store_of(acts: Any) -> Path | None:
    """A Dataset remembers its store even after a selection or a sum, so it counts only while it is just as opened."""
    if isinstance(acts, str | os.PathLike):
        return Path(acts).expanduser().absolute()
    if not isinstance(acts, xr.Dataset) or not Path(source := acts.encoding.get("source", ""), _MANIFEST).is_file():
        return None
    is_unchanged = all("preferred_chunks" in array.encoding for array in acts.data_vars.values())
    opened = wb.open_store(source)
    return Path(source) if is_unchanged and (acts.sizes, [*acts]) == (opened.sizes, [*opened]) else None


def _arrays_of(acts: Any, is_examples: bool) -> dict[str, xr.DataArray]:
    """The variables that have features, with the origin of `acts`. Examples are stood for by their density."""
    if is_examples:
        arrays = {acts.attrs["examples_of"]: acts["density"].rename(acts.attrs["examples_of"])}
    else:
        named = {acts.name or "values": acts} if isinstance(acts, xr.DataArray) else acts.data_vars
        arrays = {str(name): x.isel(own_part(x)) for name, x in named.items() if "token" in x.dims}
    return {
        name: x.assign_attrs(acts.attrs | x.attrs)
        for name, x in arrays.items()
        if len({*x.dims} - {"layer", "token"}) == 1
    }
