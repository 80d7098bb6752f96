"""Notice when the user's code changes an object on a worker, where the change would never reach the client."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
import xarray as xr

from ..digests.users_code import is_users
from ..digests.values import ValueDigests
from ..store.lazy import is_in_memory


class WorkerDigests(ValueDigests):
    """Digests that are compared within one process only, and so may cover what differs between processes.

    `on_disk` gathers the arrays that were found unread, by id. Pass the same each time, since reading is no change.
    """

    def __init__(self, known: Mapping[int, str], on_disk: dict[int, xr.Variable]) -> None:
        super().__init__(known)
        self._on_disk = on_disk

    def _content(self, value: Any) -> str:
        if isinstance(value, FunctionType | ModuleType) and is_users(value):
            # It came by value, with globals of its own. They count also if they are only assigned.
            names = vars(value) | getattr(value, "__globals__", {})
            return super()._content(value) + self.of({name: x for name, x in names.items() if name[:2] != "__"})
        if isinstance(value, xr.DataArray | xr.Dataset):
            variables = value.variables if isinstance(value, xr.Dataset) else {(): value.variable}
            return self.of([value.attrs, {**value.coords.variables, **variables}])
        if isinstance(value, xr.Variable):
            if not is_in_memory(value):
                self._on_disk[id(value)] = value
            return "" if id(value) in self._on_disk else self.of(value.values)
        if isinstance(value, list | tuple) and set(map(type, value)) <= {int, float, str}:
            return ascii(value)  # many times faster, for a table of prompts
        return self.of(value.get_state()) if isinstance(value, torch.Generator) else super()._content(value)

    def _of_library_object(self, value: Any) -> str:
        """It counts also if it holds a function that only cloudpickle can take."""
        reduced: Any = ()
        with suppress(Exception):  # such as a lock
            reduced = value.__reduce_ex__(4)
        return self.of([type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)])
