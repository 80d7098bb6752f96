"""The numbers in one module: a projection's matrix, a norm's gain, an embedding's rows.

Where a module is more than a plain linear layer, it is run on made-up inputs, and what is learned is checked on others.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D

from ..transfers import to_device
from .internals import inner_tensors, placing_hook
from .overrides import own_method
from .rounding import agree, tolerance
from .sites import NotFoundError
from .widening import placed_as_stored, widening

_LARGE = 1024.0  # inputs are this large, so that a bias or a norm's epsilon leaves no mark
_SMALL = 1e-3
_VALUES_AT_ONCE = 1 << 24


def matrix_of(module: Any) -> Tensor:
    """A projection's weight as (output, input)."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def plain_matrix(module: Any) -> Tensor | None:
    """A view of its weight as (input, output), if all that the module does is to multiply by that and add a bias."""
    has_other_code = own_method(module, "forward") is not None and placing_hook(module) is None
    if type(module) not in (nn.Linear, Conv1D) or has_other_code or module.weight.is_meta:
        return None
    return matrix_of(module).T if inner_tensors(module.weight)[0] is module.weight else None


def read_matrix(module: nn.Module, inputs: int) -> Tensor:
    """The matrix (input, output) of any projection with so many inputs. It may be a view of the model's weight."""
    if (matrix := plain_matrix(module)) is not None:
        return _with_values(matrix)
    with _running(module) as run:
        bias = run(torch.zeros(1, inputs, device="cpu"))
        rows = torch.arange(inputs, device="cpu").split(max(1, _VALUES_AT_ONCE // max(inputs, bias.shape[1])))
        matrix = torch.cat([(run(F.one_hot(part, inputs) * _LARGE) - bias) / _LARGE for part in rows])
        x = _made_up(inputs)
        if not agree(to_device(x, matrix.device, matrix.dtype) @ matrix + bias, run(x), tolerance(module)):
            raise NotFoundError(f"its {type(module).__name__} does not compute x @ W + b")
    return matrix


@dataclass(frozen=True)
class Norm:
    """The linear part of a norm: it may take the mean off, and it multiplies by a gain."""

    gain: Tensor
    centres: bool

    def __call__(self, x: Tensor) -> Tensor:
        """Of vectors (..., hidden)."""
        return (x - x.mean(-1, keepdim=True) if self.centres else x) * self.gain.to(x)

    def before(self, matrix: Tensor) -> Tensor:
        """This and then a matrix (hidden, ...), as one matrix."""
        gained = matrix * self.gain.to(matrix)[:, None]
        return gained - gained.mean(0) if self.centres else gained


def read_norm(module: nn.Module, width: int) -> Norm:
    signs = torch.where(torch.arange(width, device="cpu") % 2 == 0, 1.0, -1.0)
    signs, x = _of_unit_size(signs - signs.mean())[None], _made_up(width) + 1
    with _running(module) as run:
        given = torch.cat([signs, x]) * _LARGE
        without_bias = ((run(given) - run(-given)) / 2).cpu()
    gain, x = without_bias[0] / signs[0], x.to(without_bias.dtype)
    for centres in (False, True):
        if agree(_of_unit_size(x - centres * x.mean(-1, keepdim=True)) * gain, without_bias[1:], tolerance(module)):
            return Norm(gain, centres)
    raise NotFoundError(f"its {type(module).__name__} is neither a layer norm nor an RMS norm")


def read_whole_norm(module: nn.Module, width: int) -> tuple[Norm, float]:
    """Also its epsilon, which it adds to the mean square before it takes the root. Only small inputs show that."""
    norm, x = read_norm(module, width), _made_up(width)
    x = _of_unit_size(x - x.mean(-1, keepdim=True)) * torch.tensor([_SMALL, 0.01, 0.1, 1], device="cpu")[:, None]
    with _running(module) as run:
        given = ((run(x) - run(-x)) / 2).cpu().double()
    gained, squares = x.double() * norm.gain, x.double().square().mean(-1, keepdim=True)
    epsilon = max(0.0, float((gained[0].norm() / given[0].norm()) ** 2 - squares[0]))
    if not agree(gained * (squares + epsilon).rsqrt(), given, tolerance(module)):
        raise NotFoundError(f"its {type(module).__name__} does not divide by the root of a mean square")
    return norm, epsilon


def read_rows(embedding: nn.Module, ids: Tensor) -> Tensor:
    """Rows of an embedding's table, with any adapter's, and without the scale that some modules apply to them."""
    table: Any = next(module for module in embedding.modules() if isinstance(module, nn.Embedding))
    weight = placing_hook(table).weights_map["weight"] if table.weight.is_meta else table.weight
    some = torch.arange(0, len(weight), max(1, len(weight) // 8), device="cpu")

    with _running(embedding) as run:

        def stored(ids: Tensor) -> Tensor:
            return weight[to_device(ids, weight.device)].cpu().to(torch.promote_types(run.dtype, torch.float32))

        rows, given = stored(some).double(), _Runner(table, run.dtype)(some).cpu()
        scale = float((given * rows).sum() / rows.square().sum()) if rows.any() else 1.0
        if not agree(rows * scale, given, tolerance(embedding)):
            raise NotFoundError(f"its {type(table).__name__} does more than look rows up and scale them")
        return stored(ids) if table is embedding else run(ids).cpu() / scale


@dataclass(frozen=True)
class _Runner:
    """Calls a module on rows, as the tokens of one sample, and gives float32 or float64."""

    module: nn.Module
    dtype: torch.dtype

    def __call__(self, rows: Tensor) -> Tensor:
        device = next((w.device for w in self.module.parameters() if not w.is_meta), torch.device("cpu"))
        result = self.module(to_device(rows, device, self.dtype if rows.is_floating_point() else None)[None])[0]
        return result.to(torch.promote_types(self.dtype, torch.float32))


@contextmanager
def _running(module: nn.Module) -> Iterator[_Runner]:
    """A 16-bit module computes in float32, so that nothing is rounded that its weights do not round."""
    dtypes = {part.dtype for weight in module.parameters() for part in inner_tensors(weight)}
    if any(dtype.itemsize == 1 for dtype in dtypes):  # quantised kernels take the type that they were made for
        floats = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1]
        yield _Runner(module, min(floats, key=lambda dtype: dtype.itemsize, default=torch.float32))
        return
    with placed_as_stored(module), widening():
        yield _Runner(module, torch.float64 if torch.float64 in dtypes else torch.float32)


def _with_values(matrix: Tensor) -> Tensor:
    """An offloaded weight is read once, rather than for each use."""
    return matrix.detach() if type(matrix) is Tensor else matrix.detach().clone()


def _made_up(width: int) -> Tensor:
    return torch.randn(4, width, generator=torch.Generator().manual_seed(0), device="cpu")


def _of_unit_size(x: Tensor) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).rsqrt()
