"""The names that a user gives to features, kept in a journal for each dictionary."""

import json
import operator
import os
from collections.abc import ItemsView, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import xarray as xr
from filelock import FileLock

from ...store.checksums import checksum, encode_line
from ...store.journal import Bookmark, commit_line, read_lines
from .examples import variable_of


def feature_labels(features: Any, folder: str | os.PathLike[str] = "feature_labels") -> MutableMapping[int, str]:
    """Open the labels of a dictionary's features, or of one layer's neurons, as the feature panel saves them.

    They are filed under a digest of the dictionary's weights, or of the model's. So they follow a dictionary to every
    store and under every name, and never show on another.

    Parameters
    ----------
    features
        A `Features`, a capture of one, or its `top_examples`. For neurons, one layer of a store or of its examples.
    folder
        Where the labels are kept. It is made with the first label.

    Returns
    -------
    mapping
        From a feature's number to its label. A change is on disk when it returns, and other kernels then see it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat", "post_act", layers=[0], to="acts")
    >>> wb.feature_labels(acts)[7] = "pets"
    >>> dict(wb.feature_labels(wb.open_store("acts")))
    {7: 'pets'}
    """
    owner, width = _owner(features)
    return Labels(Path(folder).expanduser().absolute() / f"{owner}.jsonl", width)


def _owner(features: Any) -> tuple[str, int | None]:
    """The name that the labels are filed under, and the number of features if it is known."""
    if not isinstance(features, xr.Dataset | xr.DataArray):
        if not hasattr(features, "digest"):
            raise TypeError(f"Expected a wb.Features, a capture or its examples, not a {type(features).__name__}.")
        return f"dictionary-{features.digest}", features.width
    if "examples_of" in features.attrs and "density" in features:
        array = features["density"].assign_attrs(features.attrs).rename(features.attrs["examples_of"])
    elif isinstance(features, xr.Dataset) and len(features) > 1:
        names = list(map(str, features))
        raise ValueError(f"Each of the variables {names} has labels of its own. Select one, as with acts[{names[:1]}].")
    else:
        array = variable_of(features, None)
    if "dictionary" in array.attrs:
        return f"dictionary-{_checked(array.attrs['dictionary'])}", array.attrs.get("width")
    if "weights" not in array.attrs:
        raise ValueError(
            "Labels of neurons are filed under the model's weights, which only a store records. "
            f"Capture with to=, and pass that Dataset or acts[[{array.name!r}]], which keeps its attributes."
        )
    unit = [dim for dim in array.dims if dim != "token"][-1:]
    places = {dim: array[dim].values for dim in ("layer", "head", "kv_head") if dim in array.coords and [dim] != unit}
    if several := [dim for dim, labels in places.items() if labels.size > 1]:
        raise ValueError(f"Each {several[0]} has labels of its own. Select one, with .sel({several[0]}=...).")
    place = {dim: labels.item() for dim, labels in places.items()}
    return f"model-{checksum(json.dumps([array.attrs['weights'], array.name, place]).encode())}", None


def _checked(digest: str) -> str:
    """A digest from a file becomes part of a path."""
    if not digest.isalnum():
        raise ValueError(f"These activations name the dictionary {digest!r}, which is no digest.")
    return digest


def _plain(feature: Any) -> Any:
    """A number may come as an array of one element, as from `idxmax`."""
    return feature.item() if hasattr(feature, "item") else feature


class Labels(MutableMapping[int, str]):
    """Each change adds a line to `file`, so that no writer undoes another's, and an earlier label can be looked up."""

    def __init__(self, file: Path, width: int | None) -> None:
        self.file, self._width = file, width
        self._read: tuple[dict[int, str], Bookmark] = {}, Bookmark()

    def _current(self) -> dict[int, str]:
        if not self.file.exists():
            return {}
        labels, before = self._read
        lines, mark = read_lines(self.file, before)
        if mark != before:
            labels = (labels if mark.lines > len(lines) else {}) | {line["feature"]: line["label"] for line in lines}
            self._read = {number: label for number, label in labels.items() if label}, mark
        return self._read[0]

    def __getitem__(self, feature: int) -> str:
        return self._current()[_plain(feature)]

    def __setitem__(self, feature: int, label: str) -> None:
        if not isinstance(label, str):
            raise TypeError(f"A label is text, not {label!r}.")
        if (number := operator.index(_plain(feature))) < 0:
            raise ValueError(f"Features are numbered from 0, so there is no feature {number}.")
        if self._width is not None and number >= self._width:
            raise ValueError(f"There is no feature {number}: there are {self._width}, numbered from 0.")
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.file.with_suffix(".lock")):
            commit_line(self.file, encode_line({"feature": number, "label": label}))

    def __delitem__(self, feature: int) -> None:
        if feature not in self:
            raise KeyError(feature)
        self[feature] = ""

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._current()))

    def items(self) -> ItemsView[int, str]:
        """The file is looked at once, and not for each label."""
        return dict(sorted(self._current().items())).items()

    def __len__(self) -> int:
        return len(self._current())

    def __repr__(self) -> str:
        return f"<{len(self):,} labels in {self.file}>"
