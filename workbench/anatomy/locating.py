"""From a value in a trace to a site where a hook can read and replace it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from . import operations as ops
from .sites import ModuleOutput, NotFoundError, Operation, Site
from .tracing import Call, Trace, Value


@dataclass(frozen=True)
class Found:
    """`value` is the variable. Inside an attention function, it has the same heads, and the variable is `reshaped`."""

    site: Site
    value: Value
    reshaped: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reshaped or self.value.shape


# Each raises NotFoundError, with the reason, if its variable is not there.
Finder = Callable[[], Found]


def absent(reason: str) -> Finder:
    def find() -> Found:
        raise NotFoundError(reason)

    return find


def operation(value: Value, operand: int | str | None = None) -> Operation:
    """The site of the operation that made `value`: its result, or one of its operands."""
    if value.ordinal is None:
        raise NotFoundError(f"it is made by `{value.op}`, where no hook can reach")
    return Operation(value.call.path, value.op, value.ordinal, operand, frozenset(value.call.callees))


def operand_of(user: Value, value: Value) -> Found:
    """`value`, as that one operation reads it."""
    return Found(operation(user, next(key for key, operand in user.operands if operand is value)), value)


def returned_by(trace: Trace, value: Value) -> Found | None:
    """`value` as the output of the module that made it, if that module only hands it on."""
    call = value.call.with_its_wrappers()
    if call is not trace.root and trace.ran_once(call) and not any(map(call.made, value.users)):
        for item, output in call.outputs:
            if output is value:
                return Found(ModuleOutput(call.path, item), value)
    return None


def where_made(trace: Trace, value: Value) -> Found:
    """`value` for all who read it."""
    while (found := returned_by(trace, value)) is None:
        if value.op not in ops.PLUMBING:
            return Found(operation(value), value)
        value = value.inputs[0]
    return found


def where_read(trace: Trace, value: Value, branch: Collection[Value], others: Collection[Value]) -> Found:
    """`value` as `branch` reads it, leaving it as it is for the `others`."""
    ours = [user for user in value.users if user in branch]
    theirs = [user for user in value.users if user in others and user not in branch]

    def reads_for_branch_alone(call: Call) -> bool:
        return trace.ran_once(call) and all(map(call.made, ours)) and not any(map(call.made, theirs))

    for call in trace.calls:
        arguments = [site for site, given in call.inputs if given is value]
        if len(arguments) == 1 and reads_for_branch_alone(call):
            return Found(arguments[0], value)
    if not theirs:
        return where_made(trace, value)
    if len(ours) == 1:
        return operand_of(ours[0], value)
    raise NotFoundError("it is read in several places, which no one hook can reach without also changing the stream")
