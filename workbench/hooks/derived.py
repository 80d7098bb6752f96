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
from ..variables.derived import Derived, Write, nonzero_entries
from ..variables.variable import Point, Variable

type _Read = Callable[[Tensor], Tensor]  # from the source's tensor to the values


class DerivedValue:
    """A derived variable's values for one hook. They are computed only if it asks for them."""

    def __init__(self, variable: Derived, source: Tensor, read: _Read | None) -> None:
        self.variable, self.source = variable, source
        self.get: Callable[[], Tensor] = cache(partial(read or variable.read, source))
        self.writes: list[Write] = []
        self._is_fresh = read is None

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
        """If `units` are given, no others have changed."""
        self.writes.append(self.variable.write(self.source, self.get(), value, units))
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
            self.writes.append(write)
            self.get = cache(shifted)

    def splice(self, chosen: Tensor) -> None:
        """Have the model go on from these values alone, at the tokens of a (batch, position) mask."""
        whole, axis = self.variable.write_whole(self.source, self.get()), self.variable.written.token_axis
        chosen = chosen[..., None] if axis == 1 else chosen[:, None, :, None]
        self.writes.append(lambda y: whole(y).where(to_device(chosen, y.device), y))


class Derivations:
    """What the hooks of one pass have made of derived variables."""

    def __init__(self) -> None:
        self._reads: dict[Derived, _Read] = {}  # for as long as the hooks of one point run
        self.due: dict[Point, list[Write]] = defaultdict(list)  # at later points, which stay listed once it is done

    def value_of(self, variable: Derived, x: Tensor) -> DerivedValue:
        return DerivedValue(variable, x, self._reads.get(variable))

    def keep(self, value: DerivedValue, layer: int | None) -> Tensor:
        """Take over what a hook did to `value`, and give the source's tensor as that leaves it."""
        variable, x = value.variable, value.source
        if variable.writes is None:
            x = _written(value.writes, x)
        else:
            self.due[Point(variable, layer).written] += value.writes
        if value.writes:
            self._reads[variable] = partial(_remembered, variable, x, value.get)
        return x

    def arrive(self, point: Point, x: Tensor) -> Tensor:
        """The tensor at a point with all that earlier hooks wrote there."""
        writes, self.due[point] = self.due[point], []
        return _written(writes, x)

    def leave_point(self) -> None:
        self._reads.clear()

    def of_part(self, x: Tensor, part: Part) -> Derivations:
        """For hooks that hold for some of the texts in `x` alone. `merge` takes in what they did."""
        own = Derivations()
        for variable, read in self._reads.items():
            value = cache(partial(_read_part, read, x, part, variable))
            own._reads[variable] = partial(_remembered, variable, part.of(x, variable.source), value)
        return own

    def merge(self, own: Derivations, part: Part) -> None:
        for variable, read in own._reads.items():
            others = self._reads.get(variable, variable.read)
            self._reads[variable] = partial(_read_with_part, others, read, part, variable)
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


def _written(writes: Sequence[Write], x: Tensor) -> Tensor:
    for write in writes:
        x = write(x)
    return x


def _remembered(variable: Derived, left: Tensor, value: Callable[[], Tensor], x: Tensor) -> Tensor:
    if x is left:
        return value()
    return value().where(variable.flat(x == left).all(-1, keepdim=True), variable.read(x))


def _read_part(read: _Read, x: Tensor, part: Part, variable: Derived) -> Tensor:
    return part.of(read(x), variable)


def _read_with_part(others: _Read, read: _Read, part: Part, variable: Derived, x: Tensor) -> Tensor:
    return part.put(others(x).clone(), variable, read(part.of(x, variable.source)))


def _write_part(writes: Sequence[Write], part: Part, variable: Variable, x: Tensor) -> Tensor:
    return part.put(x.clone(), variable, _written(writes, part.of(x, variable)))
