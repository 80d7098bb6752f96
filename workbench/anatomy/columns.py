"""Which outputs of which projection become each head's queries, keys and values, and each neuron's inputs.

Models fuse, interleave and group these in many ways. So one pass puts a code in the place of each output: its number in
binary, as signs down the rows of a batch. The code is read where it arrives. At the first position a rotary encoding
turns nothing, and norms, scales and gates keep a sign or flip it in all rows alike, so they do not hide the code.
The same finds the inputs of the projections that write to the stream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..transfers import to_device
from ..variables.names import KEYS_AND_VALUES, V
from ..variables.variable import Point, Variable
from .running import run_on
from .sites import Anatomy
from .taps import Taps
from .trials import made_up_tokens

READ = (V.QUERY_STATES, *KEYS_AND_VALUES, V.POST_FC1, V.POST_ACT)
# The variables that go into a projection, by the residual which that makes.
WRITTEN: dict[Variable, Variable] = {V.ATTN_RESIDUAL: V.ATTN_WEIGHTED_VALUES, V.MLP_RESIDUAL: V.POST_ACT}
_BITS, _RANDOM_ROWS, _LENGTH = 20, 6, 2
_ROWS = 2 * (_RANDOM_ROWS + _BITS)  # the second half is the first one negated, so that their difference has no bias


@dataclass(frozen=True)
class Columns:
    """`index` has the shape of a variable for one token, and numbers outputs of the projection at `path`, or inputs."""

    path: str
    index: Tensor


class _Code:
    """Signs (row, entry). The first row is random, and the others are its product with a random sign or a bit."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.signs = torch.empty(_ROWS // 2, 0, dtype=torch.bool, device="cpu")

    def in_place_of(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The codes of further entries, as (row, *shape), in the type of `x` and on its device."""
        numbers = self.signs.shape[1] + torch.arange(torch.Size(shape).numel(), device="cpu")
        random = torch.rand(_RANDOM_ROWS, len(numbers), generator=self._generator, device="cpu") < 0.5
        signs = torch.cat([random, random[0] ^ ((numbers >> torch.arange(_BITS, device="cpu")[:, None]) % 2 == 1)])
        self.signs = torch.cat([self.signs, signs], 1)
        return to_device(torch.cat([signs, ~signs]) * 2.0 - 1, x.device, x.dtype).view(_ROWS, *shape)

    def numbers_in(self, x: Tensor) -> Tensor | None:
        """Whose code each entry of (row, ...) holds, or None if any holds a mixture."""
        plus, minus = x.cpu().float().flatten(1).chunk(2)
        flips = (plus > minus) ^ (plus[0] > minus[0])
        numbers = (flips[_RANDOM_ROWS:].long() << torch.arange(_BITS, device="cpu")[:, None]).sum(0)
        if not ((plus - minus).abs() > 0).all() or numbers.max() >= self.signs.shape[1]:
            return None
        expected = self.signs[:, numbers]
        return numbers.view(x.shape[1:]) if torch.equal(flips, expected ^ expected[0]) else None


class _Layer:
    """The codes of one block, whose attention and MLP may share a projection."""

    def __init__(self) -> None:
        self._of_readers, self._starts = _Code(), dict[int, str]()
        self._of_writers = {variable: _Code() for variable in WRITTEN.values()}
        self._shapes: dict[Variable, torch.Size] = {}
        self.found: dict[Variable, Columns] = {}

    def reader(self, path: str, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        self._starts[self._of_readers.signs.shape[1]] = path
        code = self._of_readers.in_place_of(output, (1, output.shape[-1]))
        return code.repeat(1, _LENGTH, 1).view(output.shape)

    def visit(self, variable: Variable, x: Tensor) -> Tensor:
        first = x.select(variable.token_axis, 0)
        if variable in READ and (numbers := self._of_readers.numbers_in(first)) is not None:
            starts = {max(start for start in self._starts if start <= end) for end in numbers.aminmax()}
            # A rotation at the first position would leave the stronger of two codes, perhaps in the other's place.
            is_turned = variable in (V.QUERY_STATES, V.KEY_STATES) and bool((numbers.diff() <= 0).any())
            if len(starts) == 1 and not is_turned:
                self.found[variable] = Columns(self._starts[min(starts)], numbers - min(starts))
        if variable not in self._of_writers:
            return x
        self._shapes[variable] = first.shape[1:]
        code = self._of_writers[variable].in_place_of(x, first.shape[1:])
        return code.unsqueeze(variable.token_axis).expand_as(x).clone()

    def writer(self, residual: Variable, path: str, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        source, x = WRITTEN[residual], next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        if (shape := self._shapes.get(source)) is not None:
            numbers = self._of_writers[source].numbers_in(x.reshape(_ROWS, _LENGTH, -1)[:, 0])
            if numbers is not None and torch.equal(numbers.sort().values, torch.arange(shape.numel(), device="cpu")):
                self.found[residual] = Columns(path, numbers.argsort().view(shape))
        return forward(*args, **kwargs)


def find_columns(model: nn.Module, anatomy: Anatomy) -> dict[Point, Columns]:
    """For the variables in `READ`, the outputs that they are made of. For a residual, the inputs of its projection.

    In a gated MLP, `post_act` has the sign of the factor that passes through no activation, and so gives its outputs.
    """
    layers = [_Layer() for _ in anatomy.blocks]
    sites = anatomy.sites_of(*READ, *WRITTEN.values())
    taps = Taps(model, sites, (_ROWS, _LENGTH), lambda point, x: layers[point.layer or 0].visit(point.variable, x))
    for (variable, layer), projections in anatomy.projections.items():
        if layer is not None:
            wrapper = partial(layers[layer].writer, variable) if variable in WRITTEN else layers[layer].reader
            taps.wrappers |= {path: partial(wrapper, path) for path in projections.paths}
    with taps.installed():
        run_on(model, made_up_tokens(model, 1, _LENGTH).repeat(_ROWS, 1))
    return {Point(variable, layer): found for layer, own in enumerate(layers) for variable, found in own.found.items()}
