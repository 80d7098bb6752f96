"""Follow the residual stream through a block, and tell the branches that add to it apart.

The stream is the path from a block's input to its output that passes through no matrix product. Whatever is added to
it along the way is a branch. The operand of that add is the true residual, after any norm, scale or dropout.
"""

from dataclasses import dataclass

from . import operations as ops
from .sites import NotFoundError
from .tracing import Call, Trace, Value

_ATTENDS = {ops.ATTENTION, ops.SDPA, ops.MULTI_HEAD}


@dataclass(eq=False)
class Branch:
    add: Value  # the sum that the branch goes into
    result: Value  # its operand there
    values: set[Value]  # all that the branch computes
    read: Value | None  # the latest state of the stream that it reads

    def is_passed_through(self, value: Value) -> bool:
        """Whether all that the branch takes from the stream flows through `value`."""
        rest = self.result.ancestors(stop=lambda other: other is value or other not in self.values)
        return not any(self.read in other.inputs for other in rest)


class Stream:
    """The stream of one block, with its token mixer (attention, a state-space layer...) and its MLP."""

    def __init__(self, trace: Trace, block: Call, entering: Value, leaving: Value) -> None:
        self.trace, self.block, self.entering, self.leaving = trace, block, entering, leaving
        self.unmixed = {entering}  # reached from the input without a product: the stream, and norms of it
        for value in trace.values[block.start : block.end]:
            if value.floating and value.op not in ops.PRODUCTS and not self.unmixed.isdisjoint(value.inputs):
                self.unmixed.add(value)
        self.used = leaving.ancestors(stop=lambda value: not block.made(value))
        self.path = self._path()
        self.branches = [branch for value in self.path[1:] for branch in self._branches_into(value)]
        if not self.branches:
            raise NotFoundError("the block adds nothing to a residual stream")
        self.mixers, self.mlps = self._sorted_branches()

    @property
    def is_plain(self) -> bool:
        """Whether the output is the input plus one mixer and one MLP at most, with no norm or scale on the way."""
        adds = {branch.add for branch in self.branches}
        untouched = all(value in adds or value.op in ops.PLUMBING or self._adds(value) for value in self.path[1:])
        return untouched and self.has_named_branches

    @property
    def has_named_branches(self) -> bool:
        return max(len(self.mixers), len(self.mlps)) == 1 and len(self.branches) == len(self.mixers + self.mlps)

    @property
    def has_mixed_mixers(self) -> bool:
        """Whether attention's branch also holds a state-space layer or a convolution."""
        return any(self._attends(branch) and any(map(is_scan, branch.values)) for branch in self.mixers)

    def _like_stream(self, value: Value) -> bool:
        return self.trace.fits(value) and value.shape[-1] == self.leaving.shape[-1]

    def _adds(self, value: Value) -> bool:
        return value.op == "add" and sum(map(self._like_stream, value.inputs)) == 2

    def _path(self) -> list[Value]:
        path = [self.leaving]
        while path[-1] is not self.entering:
            sources = [value for value in path[-1].inputs if value in self.unmixed and self._like_stream(value)]
            if not sources or path[-1] not in self.unmixed:
                raise NotFoundError(
                    "the block has no residual stream: no path of sums leads from its input to its output"
                )
            path.append(min(sources, key=lambda value: value.time))
        return path[::-1]

    def _branch(self, add: Value, result: Value) -> Branch:
        on_path = set(self.path)
        values = result.ancestors(stop=lambda value: value in on_path or not self.block.made(value))
        read = [operand for value in values for operand in value.inputs if operand in on_path]
        return Branch(add, result, values, max(read, key=lambda value: value.time, default=None))

    def _branches_into(self, add: Value) -> list[Branch]:
        if not self._adds(add):
            return []
        result = next((value for value in add.inputs if value not in self.path), None)
        if result is None:
            return []
        # Parallel blocks may sum attention and MLP before they add both to the stream.
        inner = result.source()
        if self._adds(inner) and inner.call is add.call:
            halves = [self._branch(inner, half) for half in inner.inputs]
            if sum(map(self._mixes, halves)) == 1 and all(half.read is not None for half in halves):
                return halves
        return [self._branch(add, result)]

    def _attends(self, branch: Branch) -> bool:
        return any(value.op in _ATTENDS or is_pattern(self.trace, value) for value in branch.values)

    def _mixes(self, branch: Branch) -> bool:
        return self._attends(branch) or any(is_scan(v) or self._multiplies_positions(v) for v in branch.values)

    def _multiplies_positions(self, value: Value) -> bool:
        """As in an MLP-Mixer: a weight from the left, or a linear layer on the transposed stream."""
        if value.op not in ops.MATRIX_PRODUCTS or len(value.operands) != 1:
            return False
        key, operand = value.operands[0]
        is_transposed = operand.shape == (self.trace.batch, self.leaving.shape[-1], self.trace.length)
        return is_transposed or (value.op == "matmul" and key == 1 and self._like_stream(operand))

    def _has_other_input(self, branch: Branch) -> bool:
        """As where a block adds its own embedding of each token."""
        outside = {value for made in branch.values for value in made.inputs if not self.block.made(value)}
        return any(self.trace.fits(value) for value in outside - {self.entering})

    def _sorted_branches(self) -> tuple[list[Branch], list[Branch]]:
        branches = [b for b in self.branches if b.read is not None and any(v.op in ops.PRODUCTS for v in b.values)]
        mixers = [b for b in branches if self._attends(b)] or [b for b in branches if self._mixes(b)][:1]
        if not mixers and len(branches) == 2:  # a recurrence written as a loop
            mixers = branches[:1]
        mlps = [branch for branch in branches if branch not in mixers]
        return mixers, mlps if len(mlps) < 2 else [branch for branch in mlps if not self._has_other_input(branch)]


def is_scan(value: Value) -> bool:
    """Whether it mixes tokens as state-space layers, convolutions and linear attention do."""
    return value.op in ("conv1d", "cumsum") and value.floating


def is_pattern(trace: Trace, value: Value) -> bool:
    return value.op == "softmax" and value.shape[-2:] == (trace.length, trace.length)
