"""Pickle objects for a worker, so that it runs the user's code as that stands now, and the libraries' own.

cloudpickle names whatever can be imported. A worker would then read a user's module afresh, without the globals that
were set since, or not find it. So it is told to take the code from outside the installed packages by value.
"""

import functools
import io
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..digests.users_code import is_users

_CACHED_FUNCTION = type(functools.cache(len))
_CODE = FunctionType | type | _CACHED_FUNCTION
_OF_THE_IMPORT = {"__builtins__", "__loader__", "__spec__"}
_TORCH_HOOKS = "torch.utils.hooks"

_lock = threading.RLock()  # cloudpickle has one list of modules for the process


@dataclass(frozen=True)
class Pickled:
    what: str  # how an error names it
    data: bytes = field(repr=False)
    hooks_made: int

    @classmethod
    def of(cls, value: Any, what: str, name_of: Callable[[Any], Any] = lambda _: None) -> Pickled:
        """An object for which `name_of` gives a name is left out. `load` must be told how to find it."""
        try:
            with _lock, ExitStack() as registered:
                _Pickler(stream := io.BytesIO(), registered, name_of).dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"Cannot send {what} to workers: {error}. A function takes along all that it refers to. Make or "
                "import that object inside the function, or leave out client=."
            ) from error
        hooks_made = sys.modules[_TORCH_HOOKS].RemovableHandle.next_id if _TORCH_HOOKS in sys.modules else 0
        return cls(what, stream.getvalue(), hooks_made)

    def load(self, find: Callable[[Any], Any] = lambda _: None) -> Any:
        """`find` gives the object for each name."""
        try:
            value = _Unpickler(self.data, find).load()
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"A worker cannot unpack {self.what}: {error}. Workers need the same packages as the client."
            ) from error
        if _TORCH_HOOKS in sys.modules:
            # torch numbers a process's hooks from 0, so a new one here could replace one that came with a module.
            handle = sys.modules[_TORCH_HOOKS].RemovableHandle
            handle.next_id = max(handle.next_id, self.hooks_made)
        return value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, registered: ExitStack, name_of: Callable[[Any], Any]) -> None:
        super().__init__(stream)
        self._registered, self._name_of = registered, name_of
        self._library_globals: dict[int, tuple[ModuleType, str]] = {}

    def persistent_id(self, value: Any) -> Any:
        return self._name_of(value)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and is_users(value):  # cloudpickle cannot take modules that import each other
            return ModuleType, (value.__name__,), {k: x for k, x in vars(value).items() if k not in _OF_THE_IMPORT}
        if id(value) in self._library_globals:
            return getattr, self._library_globals[id(value)]
        if isinstance(value, _CODE):
            module = sys.modules.get(getattr(value, "__module__", None) or "")
            is_own, is_local = is_users(value), "<locals>" in getattr(value, "__qualname__", "")
            if isinstance(value, _CACHED_FUNCTION) and (is_own or is_local):  # its name would lead nowhere
                return _cached, (value.__wrapped__, value.cache_parameters())
            if module and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                self._registered.callback(cloudpickle.unregister_pickle_by_value, module)
            elif module and not is_own and is_local:  # a library's closure must meet the worker's copy of its state
                state = {name: x for name, x in vars(module).items() if not isinstance(x, _CODE | ModuleType)}
                self._library_globals |= {id(x): (module, name) for name, x in state.items()}
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, find: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._find = find

    def persistent_load(self, name: Any) -> Any:
        return self._find(name)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
