"""How hooks reach a derived variable, such as a dictionary's features, in one pass.

They run among the hooks on its source, in the order given. Each gets the values that the one before it left, since
to derive them again from the edited source would not give those. A token's values are derived anew only where some
other hook has changed its source.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ..transfers import to_device
from ..variables.derived import Derived, nonzero_entries
from ..variables.variable import Point, Variable

type _Read = Callable[[Tensor], Tensor]  # from the source's tensor to something with the axes (batch, position, ...)
type _Reads = tuple[_Read, ...]  # for the rows that the values were derived from, and for the values
# From the written tensor as earlier steps left it, and as it was before all of them, to what this step leaves.
type _Step = Callable[[Tensor, Tensor], Tensor]


class DerivedValue:
    """A derived variable's values for one hook. They are computed only if it asks for them.

    `get()` gives them, and `rows()` the source as it was when they were derived.
    """

    def __init__(self, variable: Derived, source: Tensor, mask: Tensor, reads: _Reads | None) -> None:
        self.variable, self.source, self._mask = variable, source, mask
        self.rows: Callable[[], Tensor]
        self.get: Callable[[], Tensor]
        self.rows, self.get = (cache(partial(read, source)) for read in reads or _afresh(variable))
        self.writes: list[_Step] = []
        self._is_fresh = reads is None

    @property
    def like(self) -> Tensor:
        """A tensor with their shape and device, which takes no memory."""
        shape = len(self.source), self.source.shape[self.variable.source.token_axis], self.variable.width
        return self.source.new_empty((), dtype=torch.promote_types(self.source.dtype, torch.float32)).expand(shape)

    def sparse(self) -> tuple[Tensor, Tensor]:
        """The indices and values of each token's entries that are not zero, with 0 as the value of spare places."""
        is_as_read = self._is_fresh and not self.writes
        return self.variable.read_sparse(self.source) if is_as_read else nonzero_entries(self.get())

    def set(self, value: Tensor, units: Sequence[int] | None = None) -> None:
        """If `units` are given, no others have changed. Padding is left alone: a dictionary may make NaN of it."""
        write = self.variable.write(self.rows(), self.get(), value, units)
        self._write_at(self._mask, lambda y, _: write(y))
        self.get = lambda: value

    def shift(self, units: Sequence[int] | Tensor, amounts: Tensor) -> None:
        """Add (batch, position, place) amounts to some units: the same for all tokens, or in that shape their own."""
        before, index = self.get, to_device(units, self.source.device)

        def shifted() -> Tensor:
            value = before()
            shape = *value.shape[:2], index.shape[-1]
            return value.scatter_add(2, index.expand(shape), amounts.to(value).expand(shape))

        if (write := self.variable.write_shift(index, amounts)) is None:
            self.set(shifted())
        else:
            self.writes.append(lambda y, _: write(y))
            self.get = cache(shifted)

    def splice(self, chosen: Tensor) -> None:
        """Have the model go on from these values alone, at the tokens of a (batch, position) mask."""
        write = self.variable.write_whole(self.rows(), self.get())
        self._write_at(chosen, lambda _, unedited: write(unedited))  # it may keep a mean, which must hold no edit

    def _write_at(self, chosen: Tensor, step: _Step) -> None:
        chosen = chosen[:, None, :, None] if self.variable.written.has_heads else chosen[..., None]
        self.writes.append(lambda y, unedited: step(y, unedited).where(to_device(chosen, y.device), y))


class Derivations:
    """What the hooks of one pass have made of derived variables."""

    def __init__(self) -> None:
        self._reads: dict[Derived, _Reads] = {}  # for as long as the hooks of one point run
        self.due: dict[Point, list[_Step]] = defaultdict(list)  # at later points, which stay listed once it is done

    def value_of(self, variable: Derived, x: Tensor, mask: Tensor) -> DerivedValue:
        return DerivedValue(variable, x, mask, self._reads.get(variable))

    def keep(self, value: DerivedValue, layer: int | None) -> Tensor:
        """Take over what a hook did to `value`, and give the source's tensor as that leaves it."""
        variable, x = value.variable, value.source
        if variable.writes is None:
            x = _written(value.writes, x, x)
        else:
            self.due[Point(variable, layer).written] += value.writes
        if value.writes:
            self._reads[variable] = _remembering(variable, x, [value.rows, value.get])
        return x

    def arrive(self, point: Point, x: Tensor) -> Tensor:
        """The tensor at a point with all that earlier hooks wrote there."""
        writes, self.due[point] = self.due[point], []
        return _written(writes, x, x)

    def leave_point(self) -> None:
        self._reads.clear()

    def of_part(self, x: Tensor, part: Part) -> Derivations:
        """For hooks that hold for some of the texts in `x` alone. `merge` takes in what they did."""
        own = Derivations()
        for variable, reads in self._reads.items():
            values = [cache(partial(_read_part, read, x, part, variable)) for read in reads]
            own._reads[variable] = _remembering(variable, part.of(x, variable.source), values)
        return own

    def merge(self, own: Derivations, part: Part) -> None:
        for variable, reads in own._reads.items():
            pairs = zip(self._reads.get(variable, _afresh(variable)), reads, strict=True)
            self._reads[variable] = tuple(partial(_read_with_part, *pair, part, variable) for pair in pairs)
        for point, writes in own.due.items():
            self.due[point].append(partial(_write_part, writes, part, point.variable))


class Part:
    """Some rows of a batch, or some tokens of a packed one."""

    def __init__(self, index: Tensor, is_packed: bool) -> None:
        self._index, self._is_packed = index, is_packed

    def of(self, x: Tensor, variable: Variable) -> Tensor:
        return x.index_select(variable.token_axis * self._is_packed, self._index.to(x.device))

    def put(self, x: Tensor, variable: Variable, values: Tensor) -> Tensor:
        """In place."""
        return x.index_copy_(variable.token_axis * self._is_packed, self._index.to(x.device), values)


def _written(writes: Sequence[_Step], x: Tensor, unedited: Tensor) -> Tensor:
    for write in writes:
        x = write(x, unedited)
    return x


def _afresh(variable: Derived) -> _Reads:
    return variable.rows, variable.read


def _remembering(variable: Derived, left: Tensor, values: Sequence[Callable[[], Tensor]]) -> _Reads:
    """They give these values for each token whose source is still as it was `left`."""

    def read(value: Callable[[], Tensor], afresh: _Read, x: Tensor) -> Tensor:
        return value() if x is left else value().where(variable.flat(x == left).all(-1, keepdim=True), afresh(x))

    return tuple(partial(read, *pair) for pair in zip(values, _afresh(variable), strict=True))


def _read_part(read: _Read, x: Tensor, part: Part, variable: Derived) -> Tensor:
    return part.of(read(x), variable)


def _read_with_part(others: _Read, read: _Read, part: Part, variable: Derived, x: Tensor) -> Tensor:
    return part.put(others(x).clone(), variable, read(part.of(x, variable.source)))


def _write_part(writes: Sequence[_Step], part: Part, variable: Variable, x: Tensor, unedited: Tensor) -> Tensor:
    return part.put(x.clone(), variable, _written(writes, part.of(x, variable), part.of(unedited, variable)))
