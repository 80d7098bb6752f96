"""What all edits have in common: where they act, what the engine may assume of them, and their form as data."""

import inspect
import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...digests.simple import digest_of_array
from ...transfers import to_device
from ...variables.selection import RowLike, Selection
from ...variables.variable import Variable
from ..context import HookContext
from ..derived import DerivedValue
from ..hook import Hook, call_text


@dataclass(frozen=True, eq=False, repr=False)
class Edit(Hook):
    """A hook that cannot change, and can be compared, pickled and written as JSON.

    `steer`, `ablate`, `replace`, `noise`, `project_out`, `clamp`, `splice` and `Edit.from_json` make one.

    Attributes
    ----------
    selection : Selection
        The part of a variable that is edited.

    Examples
    --------
    >>> edit = wb.ablate("attn_weighted_values", heads=[(9, 9)])
    >>> edit
    ablate('attn_weighted_values', heads=[(9, 9)])
    >>> wb.Edit.from_json(edit.to_json()) == edit
    True
    """

    selection: Selection
    # A kind of edit is a subclass with `_edited` and `_options`, and the name of the public function that makes it.
    kind: ClassVar[str]
    is_users = False

    def __post_init__(self) -> None:
        first = min(self.selection.positions.listed, default=0)
        own = {"variable": self.selection.variable, "layers": self.selection.layers, "first_position": first}
        vars(self).update(own, backward=False, tokenwise=True)

    def _edited(self, x: Tensor, ctx: HookContext) -> Tensor:
        """What takes the place of `x` where it is selected. It broadcasts against `x`."""
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        """The arguments that make it again, besides the selection. Values of any size are DataArrays."""
        raise NotImplementedError

    def __call__(self, x: Tensor, ctx: HookContext) -> Tensor:
        edited, selection = self._edited(x, ctx).to(x), self.selection
        if selection.units:
            axis = selection.variable.unit_axis % x.ndim
            chosen = torch.zeros(x.shape[axis], dtype=torch.bool, device="cpu")
            chosen[selection.units_at(ctx.layer, len(chosen))] = True
            edited = edited.where(to_device(chosen, x.device).view(-1, *[1] * (x.ndim - 1 - axis)), x)
        if ctx.variable.has_token_axes(x, ctx.tokens.shape):
            return edited.where(ctx.along_tokens(ctx.chosen(selection.positions)), x)
        if selection.positions.given is not None:
            raise ValueError(
                f"`positions` needs (batch, position, ...) axes; {ctx.variable} has shape {tuple(x.shape)}."
            )
        return edited.expand_as(x).clone()

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        """Only the selected units are written back."""
        units = self.selection.units_at(ctx.layer, value.variable.width) if self.selection.units else None
        value.set(self(value.get(), ctx), units)
        return True

    def differs_by_sample(self) -> bool:
        return self.selection.positions.differ_by_sample or bool(self.counts_of_samples())

    def counts_of_samples(self) -> dict[str, int]:
        """For each argument that has something for each sample: for how many."""
        return {}

    def require_samples(self, count: int) -> None:
        """Refuse a call on so many samples if some would lack their values, or some values would go unused."""
        self.selection.positions.require_samples(count)
        for name, own in self.counts_of_samples().items():
            if own != count:
                raise ValueError(f"`{name}` has {own} values, one for each sample, and there are {count} samples.")

    def effects(self, rows: Sequence[Any]) -> list[tuple[np.ndarray, Hashable]]:
        return [(self.selection.positions.in_row(row), self._variant(row)) for row in rows]

    def _variant(self, row: RowLike) -> Hashable:
        """Equal for rows whose selected tokens get the same treatment."""
        return None

    def __repr__(self) -> str:
        return self._as_call({})

    def _as_call(self, also: dict[str, Any]) -> str:
        given = also | self.selection.arguments() | self._options()
        names = [name for name in inspect.signature(_MAKERS[self.kind]).parameters if name in given]
        shown = {name: given[name] for name in names if not isinstance(given[name], xr.DataArray)}
        return call_text(self.kind, repr(str(self.variable)), **shown)

    def _arrays(self) -> list[xr.DataArray]:
        return [value for value in self._options().values() if isinstance(value, xr.DataArray)]

    def _digests(self) -> list[str]:
        return list(map(digest_of_array, self._arrays()))

    def fingerprint(self) -> str:
        """Stores keep this text, and resume only with the same, so it must not change."""
        call = self._as_call({"layers": list(self.layers)} if self.layers else {})
        return " ".join([call, *self._digests(), *self._of_variable()])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Edit) or repr(self) != repr(other) or self.variable != other.variable:
            return False
        return all(a is b or a.equals(b) for a, b in zip(self._arrays(), other._arrays(), strict=True))

    def __hash__(self) -> int:
        return hash((self.kind, self.selection))

    def to_json(self) -> str:
        """Write the edit with all its values, including any reference. A dictionary is named, and not included.

        Returns
        -------
        str
            A JSON object with the name of the function that makes the edit under "edit", and its arguments.

        Examples
        --------
        >>> wb.ablate("post_act", layers=3, neurons=7).to_json()
        '{"edit": "ablate", "variable": "post_act", "layers": [3], "neurons": [7]}'
        """
        options = {name: _as_json(x) if isinstance(x, xr.DataArray) else x for name, x in self._options().items()}
        where = self.selection.arguments()
        where |= {"positions": self.selection.positions.plain} if "positions" in where else {}
        where |= {"dictionary": self.variable.fingerprint()} if self.variable.is_derived else {}
        return json.dumps({"edit": self.kind, "variable": self.variable} | where | options)

    @staticmethod
    def from_json(text: str, dictionaries: Variable | Iterable[Variable] = ()) -> Edit:
        """Read an edit that `to_json` wrote, or one typed in that form. No code is run.

        Parameters
        ----------
        text : str
            A JSON object with a function's name, such as "steer" or "ablate", under "edit", and its arguments.
        dictionaries : Features or list of Features, optional
            Those that the edit may name as its variable.

        Returns
        -------
        Edit
            What that function returns.

        Examples
        --------
        >>> wb.Edit.from_json('{"edit": "ablate", "variable": "mlp_residual", "layers": 3}')
        ablate('mlp_residual', layers=[3])
        """
        given = json.loads(text)
        if not isinstance(given, dict) or (make := _MAKERS.get(str(given.pop("edit", None)))) is None:
            raise ValueError(f'An edit is a JSON object whose "edit" is one of {", ".join(sorted(_MAKERS))}.')
        if (dictionary := _dictionary_for(given, dictionaries)) is not None:
            given["variable"] = dictionary
        return make(**{name: _from_json(x) if is_array(name, x) else x for name, x in given.items()})


_MAKERS: dict[str, Callable[..., Edit]] = {}


def maker[**Arguments](function: Callable[Arguments, Edit]) -> Callable[Arguments, Edit]:
    """Marks the public function that makes a kind of edit, which `Edit.from_json` may then call by its name."""
    _MAKERS[function.__name__] = function
    return function


def _dictionary_for(given: dict[str, Any], dictionaries: Variable | Iterable[Variable]) -> Variable | None:
    """The one that an edit in JSON names. If it has the fingerprint of one, that is taken out and must match."""
    name, fingerprint = given.get("variable"), given.pop("dictionary", None)
    named = (each for each in ([dictionaries] if isinstance(dictionaries, str) else dictionaries) if each == name)
    found = [each for each in named if fingerprint in (None, fingerprint and each.fingerprint())]
    if fingerprint is not None and not found:
        raise ValueError(f"The edit is of the dictionary {name}, and none with that name and its weights was given.")
    return found[0] if found else None


def is_array(name: str, given: Any) -> bool:
    """Whether an argument in JSON stands for a DataArray. The only other objects are spans."""
    return isinstance(given, dict) and (name != "positions" or "data" in given)


def _as_json(array: xr.DataArray) -> dict[str, Any]:
    """In the form of `DataArray.to_dict`, with null for NaN, which JSON lacks."""
    return array.astype(object).where(array.notnull(), None).to_dict() | {"dtype": array.dtype.name}


def _from_json(given: dict[str, Any]) -> xr.DataArray:
    return xr.DataArray.from_dict(given).astype(given.get("dtype", float))
