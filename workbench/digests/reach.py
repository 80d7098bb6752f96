"""Whether a function of the user's could keep anything from one call to the next, as far as its code shows.

The answer errs one way: what is not understood counts as able to. That only costs a shortcut.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..anatomy.internals import own_attributes, runs_users_code
from .users_code import is_users
from .values import CONSTANTS, instructions, named_parts

_REACHING_OUT = ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
_ESCAPES = ("setattr", "globals", "vars", "open", "exec", "eval", "save", "register_", "add_module")


@dataclass
class Reach:
    """`names` are the attributes, globals and texts in the function, and in all of the user's code that it can call."""

    names: set[str] = field(default_factory=set)
    holds_state: bool = False  # it can reach a list or the like, or assigns outside itself
    _holds_tensors: bool = False
    _writes_in_place: bool = False
    _attributes: list[tuple[str, Any]] = field(default_factory=list)
    _seen: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, function: Any) -> Reach:
        reach = cls()
        reach._visit(function)
        # Of a library's modules, only what the code names can be used. That may be more code, which names more.
        while named := [x for name, x in reach._attributes if name in reach.names and reach._is_new(x)]:
            reach._visit(tuple(named))
        return reach

    @property
    def may_keep_state(self) -> bool:
        uses_context = not self.names.isdisjoint(("context", "pctx"))
        return uses_context or self.holds_state or (self._holds_tensors and self._writes_in_place)

    def _is_new(self, value: Any) -> bool:
        return not isinstance(value, CONSTANTS) and id(value) not in self._seen

    def _visit(self, value: Any) -> None:
        if not self._is_new(value):
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType) and is_users(value):
            self._read_code(value)
        if isinstance(value, Tensor):
            self._holds_tensors = True
            return
        if isinstance(value, nn.Module) and not (runs_users_code(value) or is_users(type(value))):
            self._holds_tensors = True
            self._attributes += [item for module in value.modules() for item in own_attributes(module).items()]
            return
        if isinstance(value, functools.partial):
            parts: Iterable[Any] = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, tuple | list | set | frozenset):
            parts = value
        else:
            parts = (named_parts(value) or {}).values()
        is_code = isinstance(value, FunctionType | MethodType | functools.partial | type | ModuleType | CodeType)
        is_builtin = isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None)
        self.holds_state |= not (is_code or is_builtin or isinstance(value, tuple | frozenset | nn.Module))
        for part in parts:
            self._visit(part)

    def _read_code(self, function: FunctionType) -> None:
        self._writes_in_place |= any(isinstance(x, tuple) and "out" in x for x in function.__code__.co_consts)
        for step in instructions(function.__code__):
            name = step.argval if isinstance(step.argval, str) else ""
            is_nonlocal = step.opname == "STORE_DEREF" and name in function.__code__.co_freevars
            self.holds_state |= is_nonlocal or step.opname in _REACHING_OUT or name.startswith(_ESCAPES)
            is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and name.endswith("_")
            self._writes_in_place |= is_in_place or is_method or step.opname in ("STORE_SUBSCR", "STORE_SLICE")
            self.names.add(name)
