"""Pack objects for a worker so that it runs the user's code as that stands now, and the libraries' own.

cloudpickle names whatever can be imported. A worker would then read a user's module afresh, without the globals that
were set since, or not find it. So modules, functions and classes from outside the installed packages go by value.
"""

import functools
import io
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import cloudpickle

from ..digests.users_code import is_users

Refer = Callable[[Any], Any]  # an object's stand-in, or None to pickle the object itself

_CACHED_FUNCTION = type(functools.cache(len))
_OF_THE_IMPORT = {"__builtins__", "__loader__", "__spec__"}
_TORCH_HOOKS = "torch.utils.hooks"

_lock = threading.RLock()  # cloudpickle has one list of modules for the process


@dataclass(frozen=True)
class Parcel:
    what: str
    data: bytes = field(repr=False)
    hooks_made: int

    @classmethod
    def of(cls, value: Any, what: str, refer: Refer | None = None) -> "Parcel":
        try:
            data = dumps(value, refer)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise TypeError(
                f"Cannot send {what} to workers: {error}. A function takes along all that it refers to. Make or "
                "import that object inside the function, or leave out client=."
            ) from error
        return cls(what, data, sys.modules[_TORCH_HOOKS].RemovableHandle.next_id if _TORCH_HOOKS in sys.modules else 0)

    def open(self, resolve: Callable[[Any], Any] | None = None) -> Any:
        """`resolve` gives the object for each stand-in."""
        try:
            value = _Unpickler(self.data, resolve).load()
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"A worker cannot unpack {self.what}: {error}. Workers need the same packages as the client."
            ) from error
        if _TORCH_HOOKS in sys.modules:
            # torch numbers a process's hooks from 0, so a new one here could replace one that came with a module.
            handle = sys.modules[_TORCH_HOOKS].RemovableHandle
            handle.next_id = max(handle.next_id, self.hooks_made)
        return value


def dumps(value: Any, refer: Refer | None = None) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, refer)
    with _lock:
        try:
            pickler.dump(value)
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, refer: Refer | None) -> None:
        super().__init__(stream)
        self.registered: list[ModuleType] = []
        self._refer = refer
        self._library_globals: dict[int, tuple[ModuleType, str]] = {}

    def reducer_override(self, value: Any) -> Any:
        # Not `persistent_id`, which would also be asked about each string of a tokenizer's vocabulary.
        if self._refer is not None and (stand_in := self._refer(value)) is not None:
            return _stood_in_for, (stand_in,)
        if isinstance(value, ModuleType) and is_users(value):
            return ModuleType, (value.__name__,), {k: x for k, x in vars(value).items() if k not in _OF_THE_IMPORT}
        if isinstance(value, FunctionType | type | _CACHED_FUNCTION):
            return self._reduce_code(value)
        if id(value) in self._library_globals and not isinstance(value, ModuleType):
            return getattr, self._library_globals[id(value)]
        return super().reducer_override(value)

    def _reduce_code(self, value: Any) -> Any:
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        is_own, is_local = is_users(value), "<locals>" in getattr(value, "__qualname__", "")
        if isinstance(value, _CACHED_FUNCTION):  # it would go by a name that leads nowhere
            by_value = _cached, (value.__wrapped__, value.cache_parameters())
            return by_value if is_own or is_local else NotImplemented
        if module is not None and is_own and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.registered.append(module)
        elif module is not None and not is_own and is_local:
            # A library's closure must meet the worker's own copy of that library's state.
            self._library_globals |= {id(each): (module, name) for name, each in vars(module).items()}
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, resolve: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BytesIO(data))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        is_stand_in = (module, name) == (__name__, _stood_in_for.__name__)
        return self._resolve if is_stand_in else super().find_class(module, name)


def _stood_in_for(stand_in: Any) -> NoReturn:
    raise pickle.UnpicklingError(f"Only Parcel.open can find the object for {stand_in!r}.")


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
