"""A variable that the model does not compute: each token's value is made from that token's value of another."""

from collections.abc import Callable, Sequence

from torch import Tensor

from .variable import Variable

type Write = Callable[[Tensor], Tensor]  # from a hook's tensor of the written variable to what takes its place


class Derived(Variable):
    """Its values are (batch, position, unit). `x` is the tensor that a hook on the source would get.

    A change of its values is written into `writes`, later in the same block, or else into the source.
    """

    writes: Variable | None = None

    @property
    def is_derived(self) -> bool:
        return True

    @property
    def written(self) -> Variable:
        return self.writes or self.source

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    def rows(self, x: Tensor) -> Tensor:
        """The source as (batch, position, hidden)."""
        if x.ndim != 3 + self.source.has_heads:
            raise ValueError(f"{self} needs one vector for each token, and {self.source} has shape {tuple(x.shape)}.")
        return self.flat(x)

    def read(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def read_sparse(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return nonzero_entries(self.read(x))

    def write(self, rows: Tensor, before: Tensor, after: Tensor, units: Sequence[int] | None = None) -> Write:
        """The effect of a change in the values derived from `rows`. If `units` are given, no others differ."""
        raise NotImplementedError

    def write_shift(self, units: Tensor, amounts: Tensor) -> Write | None:
        """The effect of `DerivedValue.shift`, or None if that depends on the values."""
        return None

    def write_whole(self, rows: Tensor, value: Tensor) -> Write:
        """Puts what `value` stands for in the place of all that the model computed."""
        raise NotImplementedError

    @staticmethod
    def flat(x: Tensor) -> Tensor:
        """A hook's tensor as (batch, position, hidden), with any heads end to end."""
        return x.movedim(1, 2).flatten(2) if x.ndim == 4 else x

    @staticmethod
    def shaped_like(flat: Tensor, x: Tensor) -> Tensor:
        """The reverse of `flat`."""
        return flat.unflatten(2, (x.shape[1], -1)).movedim(2, 1) if x.ndim == 4 else flat


def nonzero_entries(dense: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, with as many places as the fullest token needs. Counting those waits for the device."""
    places = max(1, int(dense.count_nonzero(-1).max())) if dense.numel() else 1
    indices = dense.detach().abs().topk(places, sorted=False).indices
    return indices, dense.gather(-1, indices)
