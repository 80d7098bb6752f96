"""The hooks that hold on the client, at work in one task on a worker.

What they pass to `ctx.log` or assign in `ctx.context` goes back with the task's result. Any other state that they keep
would stay on the worker, and would depend on which tasks it happened to get, so it is an error.
"""

import copy
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..hooks.hook import Hook
from ..hooks.scope import PrecomputeContext, Scope
from ..hooks.state import changed_state

KEPT_STATE = (
    "Each worker has its own copy of that, so what is kept there would be lost. Pass values to ctx.log, which brings "
    "them back in the `logs` of the PrecomputeContext given as hooks=, or leave out client=."
)


class KeptStateError(ValueError):
    """A function changed something that lives on the client."""


@dataclass
class Effects:
    """What a task did to the scopes and their contexts. Hooks are numbered within their scope."""

    logs: list[dict[str, dict[int | None, list[Any]]]] = field(default_factory=list)
    assigned: list[dict[str, Any]] = field(default_factory=list)
    reached: list[tuple[list[int], list[int], int]] = field(default_factory=list)

    def apply_to(self, scopes: Sequence[Scope]) -> None:
        for pctx, logs, assigned in zip(_contexts_of(scopes), self.logs, self.assigned, strict=True):
            pctx.context.update(assigned)
            for name, by_layer in logs.items():
                for layer, values in by_layer.items():
                    pctx.logs.setdefault(name, {}).setdefault(layer, []).extend(values)
        for scope, (in_passes, fired, longest) in zip(scopes, self.reached, strict=True):
            scope.in_passes |= {scope.hooks[number] for number in in_passes}
            scope.fired |= {scope.hooks[number] for number in fired}
            scope.longest = max(scope.longest, longest)


@dataclass(frozen=True)
class CarriedHooks:
    contexts: list[PrecomputeContext]
    scopes: list[tuple[int, nn.Module, tuple[Hook, ...]]]  # each one's context, owner and hooks

    @classmethod
    def of(cls, scopes: Sequence[Scope]) -> CarriedHooks:
        contexts = _contexts_of(scopes)
        described = [(contexts.index(scope.pctx), scope.owner, scope.hooks) for scope in scopes]
        return cls([_without_logs(pctx, pctx.context) for pctx in contexts], described)

    @property
    def users_functions(self) -> list[Any]:
        return [hook.fn for _, _, hooks in self.scopes for hook in hooks if hook.is_users]

    @contextmanager
    def holding(self) -> Iterator[Effects]:
        """The effects are filled in when the block ends. Whether a hook ever fired is for the client to judge."""
        dicts = [_Context(pctx.context) for pctx in self.contexts]
        contexts, scopes, effects = list(map(_without_logs, self.contexts, dicts, strict=True)), [], Effects()
        for number, owner, hooks in self.scopes:
            contexts[number].hooks = list(hooks)
            scopes.append(Scope(contexts[number], owner))
        with ExitStack() as stack:
            for scope in scopes:
                stack.enter_context(scope.wrapping())
            stack.enter_context(changed_state(scopes=tuple(scopes), isolated=True))
            yield effects
        effects.logs, effects.assigned = [pctx.logs for pctx in contexts], [each.assigned() for each in dicts]
        effects.reached = [
            ([*map(scope.hooks.index, scope.in_passes)], [*map(scope.hooks.index, scope.fired)], scope.longest)
            for scope in scopes
        ]


class _Context(UserDict[str, Any]):
    """`ctx.context` in one task. An entry that is read first and then assigned carries state from pass to pass."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.data = dict(given)
        self._read_first: set[str] = set()
        self._written: set[str] = set()
        self._was_listed = False

    def __contains__(self, key: Any) -> bool:
        if key not in self._written:
            self._read_first.add(key)
        return key in self.data

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._written.add(key)
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._written.add(key)
        del self.data[key]

    def __len__(self) -> int:
        self._was_listed = True
        return len(self.data)

    def __iter__(self) -> Iterator[str]:
        self._was_listed = True
        return iter(self.data)

    def assigned(self) -> dict[str, Any]:
        for key in (self._written if self._was_listed else self._written & self._read_first) - {"layer"}:
            raise KeptStateError(f"A hook keeps ctx.context[{key!r}] from one pass to the next. {KEPT_STATE}")
        return {key: value for key, value in self.data.items() if key in self._written}


def _contexts_of(scopes: Sequence[Scope]) -> list[PrecomputeContext]:
    """One context may hold through two scopes."""
    return list(dict.fromkeys(scope.pctx for scope in scopes))


def _without_logs(pctx: PrecomputeContext, context: Any) -> PrecomputeContext:
    twin = copy.copy(pctx)
    twin.context, twin.logs = context, {}
    return twin
