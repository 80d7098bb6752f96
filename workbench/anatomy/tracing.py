"""Watch one forward pass, and keep the graph of everything that depends on the tokens.

Only shapes are kept, so the trace of a large model is as small as that of a tiny one.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from ..variables.variable import Variable
from . import operations as ops
from .attention import InterfaceCall, cache_among, intercepted, uses_interface
from .internals import view_base
from .overrides import wrapped
from .parallel import split_matrix
from .signatures import parameters_of
from .sites import ModuleInput, hook_shape

# These take only a shape or a type from their later arguments.
_FIRST_ARGUMENT_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as"}
# A score this low has been masked.
_MASKED = -5e3


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    module: nn.Module
    start: int  # the values made inside are those with start <= time < end
    caller: Call | None = None
    end: int = 0
    inputs: list[tuple[ModuleInput, Value]] = field(default_factory=list)
    outputs: list[tuple[Any, Value]] = field(default_factory=list)
    returns: int | None = None  # the length of the output, if it is a tuple
    cache_argument: ModuleInput | None = None
    callees: set[str] = field(default_factory=set)
    tally: Counter[str] = field(default_factory=Counter)

    def with_its_wrappers(self) -> Call:
        """The call of an adapter that only hands on to this module. Switched off, it may hand on to another."""
        caller = self.caller
        if (
            caller is None
            or not caller.path
            or (caller.start, caller.end, caller.returns) != (self.start, self.end, self.returns)
        ):
            return self
        return caller.with_its_wrappers()

    def made(self, value: Value) -> bool:
        return self.start <= value.time < self.end


@dataclass(eq=False, repr=False)
class Value:
    """One state of one tensor, and the operation that made it."""

    time: int
    shape: tuple[int, ...]
    floating: bool
    op: str
    operands: list[tuple[int | str, Value]]
    call: Call
    ordinal: int | None = None
    masked: bool = False
    sliced_by: Call | None = None  # if it is one rank's slice: the layer that returned only some of its features
    users: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return [value for _, value in self.operands]

    def source(self, through: Iterable[str] = ops.PLUMBING) -> Value:
        """This value before any reshaping, casting and dropout."""
        value = self
        while value.op in through and value.operands:
            value = value.inputs[0]
        return value

    def ancestors(self, stop: Callable[[Value], bool]) -> set[Value]:
        """This value and all that it was computed from, short of the values that `stop` picks."""
        found: set[Value] = set()
        pending = [self]
        while pending:
            value = pending.pop()
            if value not in found and not stop(value):
                found.add(value)
                pending += value.inputs
        return found


class Trace(TorchFunctionMode):
    """The graph of `run(ids)`."""

    def __init__(self, model: nn.Module, ids: Tensor, run: Callable[[Tensor], Any], is_split: bool = False) -> None:
        super().__init__()
        self.is_split = is_split
        self.batch, self.length = ids.shape
        self.values: list[Value] = []
        self.calls: list[Call] = []
        self.calls_of: dict[str, list[Call]] = defaultdict(list)
        self._live = WeakIdKeyDictionary()
        self._stack = [Call("", model, 0)]
        self._caches: list[Cache] = []
        self._paused, self._thread = False, threading.get_ident()
        self._add(ids, "tokens", [])
        with ExitStack() as self._cleanup:
            for path, module in model.named_modules():
                self._cleanup.enter_context(
                    module.register_forward_pre_hook(
                        partial(self._on_own_thread, partial(self._enter, path)), with_kwargs=True
                    )
                )
                self._cleanup.enter_context(module.register_forward_hook(partial(self._on_own_thread, self._leave)))
                if uses_interface(module):
                    self._cleanup.enter_context(wrapped(module, "forward", partial(self._attention_module, module)))
            with self:
                run(ids)
        self.root = self.calls[0]

    def _on_own_thread(self, hook: Callable[..., None], *args: Any) -> None:
        if threading.get_ident() == self._thread:  # another may be running the model meanwhile
            hook(*args)

    def fits(self, value: Value, variable: Variable | None = None) -> bool:
        """Whether the value has the batch and position axes that the variable needs."""
        return value.floating and hook_shape(variable, value.shape, self.batch, self.length) is not None

    def ran_once(self, call: Call) -> bool:
        return len(self.calls_of[call.path]) == 1

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name, tally, ordinal = ops.name_of(func), self._stack[-1].tally, None
        if ops.counts(name, args):
            ordinal = tally[name]
            tally[name] += 1
        operands = self._operands(
            [(0, args[0])] if name in _FIRST_ARGUMENT_ONLY else [*enumerate(args), *kwargs.items()]
        )
        result = func(*args, **kwargs)
        if operands and not name.endswith("_like") and not name.startswith("new_"):
            in_place = ops.is_in_place(func)
            for tensor in ops.tensors_in(args[0] if in_place else result):
                value = self._add(tensor, name, operands, ordinal)
                if in_place and (base := view_base(tensor)) is not None:
                    self._add(base, "setitem", [*self._operands([(0, base)]), (1, value)])
        return result

    def _operands(self, arguments: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Value]]:
        return [
            (key, self._live[t]) for key, argument in arguments for t in ops.tensors_in(argument) if t in self._live
        ]

    def _add(self, tensor: Tensor, op: str, operands: list[tuple[Any, Value]], ordinal: int | None = None) -> Value:
        floating = tensor.is_floating_point()
        value = Value(len(self.values), tuple(tensor.shape), floating, op, operands, self._stack[-1], ordinal)
        if floating and value.shape[-2:] == (self.length, self.length):
            value.masked = bool((tensor < _MASKED).any())
        for operand in value.inputs:
            operand.users.append(value)
            value.sliced_by = value.sliced_by or operand.sliced_by
        self.values.append(value)
        self._live[tensor] = value
        return value

    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(path, module, len(self.values), self._stack[-1])
        parameters = parameters_of(module.forward).values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        arguments = [(ModuleInput(path, i, names[i] if i < len(names) else None), arg) for i, arg in enumerate(args)]
        arguments += [(ModuleInput(path, names.index(k) if k in names else None, k), arg) for k, arg in kwargs.items()]
        call.inputs = self._operands((site, arg) for site, arg in arguments if isinstance(arg, Tensor))
        call.cache_argument = next((site for site, arg in arguments if isinstance(arg, Cache)), None)
        cache = cache_among(args, kwargs)
        if cache is not None and not any(cache is seen for seen in self._caches):
            self._caches.append(cache)
            self._cleanup.enter_context(wrapped(cache, "update", self._cache_update))
        self._stack[-1].callees.add(path)
        self._stack.append(call)
        self.calls.append(call)
        self.calls_of[path].append(call)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._stack[-1]
        if call.inputs and isinstance(output, Tensor):
            # The code of a split layer changes with the gradient mode, and holds partial sums.
            is_split = self.is_split and split_matrix(module) is not None
            if is_split or (output not in self._live and _has_weights(module)):
                self._as_one(ops.OPAQUE, [value for _, value in call.inputs], [output])
            if is_split:
                self._live[output].sliced_by = call if output.shape[-1] < getattr(module, "out_features", 0) else None
        call.outputs = self._operands(item for item in ops.items_of(output) if isinstance(item[1], Tensor))
        call.returns = len(output) if isinstance(output, tuple | list) else None
        call.end = len(self.values)
        self._stack.pop()

    def _unseen(self, function: Callable[[], Any]) -> Any:
        paused, self._paused = self._paused, True
        try:
            return function()
        finally:
            self._paused = paused

    def _as_one(self, op: str, inputs: list[Value | None], results: Iterable[Tensor]) -> None:
        operands = [(key, value) for key, value in enumerate(inputs) if value is not None]
        self._unseen(lambda: [self._add(result, op, operands) for result in results])

    def _cache_update(self, update: Callable[..., Any], key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        stored = self._unseen(lambda: update(key, value, *args, **kwargs))
        # The operand's key tells keys (0) from values (1).
        entries = [[self._live.get(key)], [None, self._live.get(value)]]
        for inputs, result in zip(entries, stored, strict=True):
            self._as_one(ops.CACHE, inputs, [result])
        return stored

    def _attention_module(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with intercepted(module, self._attention) if threading.get_ident() == self._thread else nullcontext():
            return forward(*args, **kwargs)

    def _attention(self, call: InterfaceCall) -> tuple[Tensor, Tensor | None]:
        result = self._unseen(call.run)
        self._as_one(ops.ATTENTION, [self._live.get(x) for x in (call.query, call.key, call.value)], result[:1])
        return result


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
