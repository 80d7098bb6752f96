"""Digests of the values that a function or an object holds, which are the same in every process.

Pickles will not do: those of functions hold file names and line numbers, and all depend on which objects are shared.
"""

import dis
import enum
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
import xarray as xr
import xxhash
from torch import Tensor, nn

from ..anatomy.internals import own_attributes
from ..variables.variable import Variable
from ..weights.hashing import hash_of, is_plain
from .simple import digest_of_array
from .users_code import is_users

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, PurePath, torch.dtype)
_DEEPEST_NAME, _MOST_NAMES = 3, 32  # beyond these, an object has one digest for all its parts


class ValueDigests:
    """`known` names the objects, by id, that count by their name alone, such as the parts of the model.

    Of the user's objects, only the `attributes` count, if they are given. `names` gathers those that the code names.
    """

    def __init__(self, known: Mapping[int, str], attributes: Collection[str] | None = None) -> None:
        self._known, self._attributes = known, attributes
        self.names: set[str] = set()
        self._done: dict[int, tuple[Any, str]] = {}  # holding each object keeps its id from being used again

    def by_name(self, name: str, value: Any, depth: int = 0) -> dict[str, str]:
        """A digest for each part of `value` that has a name, so that a change can be named too."""
        parts = None if id(value) in self._known or depth > _DEEPEST_NAME else self._parts(value)
        if parts is None or len(parts) > _MOST_NAMES:
            return {name: self.of(value)}
        named = (self.by_name(f"{name}{suffix}", part, depth + 1) for suffix, part in parts.items())
        return {key: digest for each in named for key, digest in each.items()}

    def of(self, value: Any) -> str:
        if isinstance(value, Variable) and value.is_derived:
            return _digest(value.fingerprint())
        if isinstance(value, CONSTANTS):
            return _digest(ascii(value))
        if id(value) not in self._done:
            self._done[id(value)] = value, "itself"  # for an object that holds itself
            self._done[id(value)] = value, _digest(self._known.get(id(value)) or self._content(value))
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> dict[str, Any] | None:
        parts = named_parts(value)
        if parts is None or self._attributes is None or isinstance(value, nn.Module | functools.partial):
            return parts
        is_read = {name: name[1:] in self._attributes or name[1:3] == "__" or name == ".forward" for name in parts}
        return {name: part for name, part in parts.items() if is_read[name] or not name.startswith(".")}

    def _content(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return hash_of(value.data) if is_plain(value.data) else f"{value.dtype} {value.shape}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {xxhash.xxh3_64_hexdigest(value.tobytes())}"
        if isinstance(value, xr.DataArray | xr.Dataset):
            arrays = {"": value} if isinstance(value, xr.DataArray) else value.data_vars
            return self.of({name: digest_of_array(array) for name, array in arrays.items()})
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.of, value)))
        if isinstance(value, list | tuple):
            return str(list(map(self.of, value)))
        if isinstance(value, dict):
            return self.of([*value.items(), getattr(value, "default_factory", None)])
        if isinstance(value, CodeType):
            self.names |= {*value.co_names, *(text for text in value.co_consts if isinstance(text, str))}
            return self.of((value.co_code, value.co_names, value.co_consts))
        if (parts := self._parts(value)) is not None:
            return self.of(parts)
        if isinstance(value, FunctionType | BuiltinFunctionType | ModuleType | type):
            return getattr(value, "__qualname__", value.__name__)
        return self._of_library_object(value)

    def _of_library_object(self, value: Any) -> str:
        """What cannot be pickled holds a lock, a file or the like. It is machinery, such as a logger, and not data."""
        if isinstance(value, torch.device | torch.Generator):  # a job may go on elsewhere, and later in the stream
            return str(isinstance(value, torch.Generator) and value.initial_seed())
        try:
            cloudpickle.dump(value, _Nowhere())
            reduced = value.__reduce_ex__(4)
        except Exception:
            return type(value).__qualname__
        return self.of([list(part) if isinstance(part, Iterator) else part for part in reduced])


class _Nowhere:
    def write(self, _: Any) -> None:
        pass


def named_parts(value: Any) -> dict[str, Any] | None:
    """The parts of a function, a mapping or an object of the user's, by what to write after its name to get each."""
    if isinstance(value, FunctionType):
        return _read_by(value) if is_users(value) or value.__closure__ else None
    if isinstance(value, MethodType):
        return {"": value.__func__, ": self": value.__self__}
    if isinstance(value, functools.partial):
        return {"": value.func, ".args": value.args, ".keywords": value.keywords}
    if isinstance(value, staticmethod | classmethod | property) or hasattr(type(value), "cache_info"):
        return {"": value.fget if isinstance(value, property) else value.__wrapped__}
    if isinstance(value, dict):
        is_named = all(isinstance(key, str | int | None) for key in value)
        default = {": default": value.default_factory} if isinstance(value, defaultdict) else {}
        return {f"[{key!r}]": item for key, item in tuple(value.items())} | default if is_named else None
    if isinstance(value, type):
        members = (item for base in reversed(value.__mro__) if is_users(base) for item in vars(base).items())
        return {f".{name}": x for name, x in members if name[:2] != "__" or name in ("__call__", "__getitem__")} or None
    if isinstance(value, nn.Module):
        tensors = (*value.named_parameters(recurse=False), *value.named_buffers(recurse=False))
        attributes = own_attributes(value) | dict(tensors) | dict(value.named_children())
    elif is_users(type(value)) or type(value).__name__ in ("SimpleNamespace", "Namespace"):
        slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
        attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    else:
        return None
    if isinstance(value, list | tuple | set | enum.Enum):
        return None
    return {".__class__": type(value)} | {f".{name}": part for name, part in attributes.items()}


def _read_by(function: FunctionType) -> dict[str, Any]:
    """A function's code, its defaults, and the variables outside it that it names."""
    code = function.__code__
    read: dict[str, Any] = {": code": code if is_users(function) else function.__qualname__}
    read |= {": defaults": (function.__defaults__, function.__kwdefaults__)}
    read |= {f".{name}": value for name, value in vars(function).items()}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    variables = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it has not been assigned yet
            variables[name] = cell.cell_contents
    steps = list(instructions(code)) if is_users(function) else []
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    variables |= {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for name, value in variables.items():
        if isinstance(value, ModuleType) and is_users(value):
            value = {attribute: vars(value)[attribute] for attribute in sorted(attributes & vars(value).keys())}
        read[f": {name}"] = value
    return read


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
