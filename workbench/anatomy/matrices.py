"""A model's matrices by name, in the form x @ W: where each one lies, and its values when they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point, Variable
from . import anatomy_of
from .columns import WRITTEN, Columns, find_columns
from .models import input_embedding, vocabulary_size
from .parallel import is_split
from .readout import Norm, read_matrix, read_norm, read_rows
from .running import is_out_of_memory
from .sites import Anatomy, NotFoundError, Projections
from .trials import is_trial, undisturbed

DIMS = {
    "query": ("layer", "head", "hidden", "head_dim"),
    "key": ("layer", "kv_head", "hidden", "head_dim"),
    "value": ("layer", "kv_head", "hidden", "head_dim"),
    "output": ("layer", "head", "head_dim", "hidden"),
    "mlp_in": ("layer", "hidden", "neuron"),
    "mlp_gate": ("layer", "hidden", "neuron"),
    "mlp_out": ("layer", "neuron", "hidden"),
    "embed": ("vocab", "hidden"),
    "unembed": ("hidden", "vocab"),
}
# For each matrix of a block: the variable that has its columns, and the one at which it meets the stream.
_PLACES: dict[str, tuple[Variable, Variable]] = {
    "query": (V.QUERY_STATES, V.PRE_ATTN),
    "key": (V.KEY_STATES, V.PRE_ATTN),
    "value": (V.VALUE_STATES, V.PRE_ATTN),
    "output": (V.ATTN_RESIDUAL, V.ATTN_RESIDUAL),
    "mlp_in": (V.POST_ACT, V.PRE_MLP),
    "mlp_gate": (V.POST_FC1, V.PRE_MLP),
    "mlp_out": (V.MLP_RESIDUAL, V.MLP_RESIDUAL),
}

_columns: WeakKeyDictionary[Anatomy, dict[Point, Columns]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Matrix:
    """`index` numbers its vectors among a module's, and `vectors` reads any of those numbers, as (..., hidden)."""

    index: Tensor
    hidden: int
    vectors: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Unembedding:
    """The whole matrix (hidden, vocab) in the type that it is stored in, and the norm that is to be folded in."""

    matrix: Tensor
    norm: Norm | None


@dataclass
class Matrices:
    """`find` raises NotFoundError with the reason. What it gives reads the weights as they are at that later time."""

    model: nn.Module
    fold_norm: bool = False
    anatomy: Anatomy = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.fold_norm, bool):
            raise TypeError(f"`fold_norm` is True or False, not {self.fold_norm!r}.")
        self.anatomy = anatomy_of(self.model)
        if is_split(self.model):
            raise ValueError("Each rank holds only a part of this model's matrices. Load it whole, or offloaded.")

    def find(self, name: str, layer: int | None = None) -> Matrix:
        if name == "embed":
            return self._embedding()
        if name == "unembed":
            projections, hidden, vocabulary = self._head()
            return self._matrix(
                Columns(projections.paths[0], torch.arange(vocabulary, device="cpu")), projections, hidden
            )
        variable, at_stream = _PLACES[name]
        self._require(WRITTEN.get(variable, variable), layer)
        hidden, found = self._require(at_stream, layer)[0], self.columns()
        projections, columns = self.anatomy.projections[Point(at_stream, layer)], found.get(Point(variable, layer))
        if columns is None and variable in WRITTEN:
            raise NotFoundError(projections.fault or f"no one linear layer takes {WRITTEN[variable]} to the stream")
        if columns is None:
            raise NotFoundError(f"no one linear layer makes {variable} straight from {at_stream}")
        if name == "mlp_gate":
            if (other := found.get(Point(V.POST_ACT, layer))) is None:
                raise NotFoundError("it cannot be told whether the MLP has a gate")
            if other.path == columns.path and torch.equal(other.index, columns.index):
                raise NotFoundError("the MLP has no gate")
        return self._matrix(columns, projections, hidden, writes=variable in WRITTEN)

    def unembedding(self) -> Unembedding:
        projections, hidden, _ = self._head()
        norm = self._norm(projections, hidden)
        return Unembedding(self._read(read_matrix, projections.paths[0], hidden), norm)

    def _require(self, variable: Variable, layer: int | None = None) -> tuple[int, ...]:
        """The variable's widths."""
        point = Point(variable, layer)
        if point not in self.anatomy.sites:
            raise NotFoundError(self.anatomy.reasons.get(point) or self.anatomy.why_missing(variable))
        return self.anatomy.widths[point]

    def columns(self) -> dict[Point, Columns]:
        if self.anatomy not in _columns:
            try:
                _columns[self.anatomy] = undisturbed(self.model, partial(find_columns, self.model, self.anatomy))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                raise NotFoundError(f"the pass that follows each projection's outputs raised {error!r}") from error
        return _columns[self.anatomy]

    def _head(self) -> tuple[Projections, int, int]:
        self._require(V.LOGITS)
        hidden = self._of_stream_width(V.POST_FINAL_LAYER_NORM)
        if (projections := self.anatomy.projections.get(Point(V.POST_FINAL_LAYER_NORM))) is None:
            raise NotFoundError("the logits are not made by one linear layer")
        return projections, hidden, self._require(V.LOGITS)[0]

    def _embedding(self) -> Matrix:
        hidden, size = self._of_stream_width(V.POST_TOK_EMBEDDINGS), vocabulary_size(self.model)
        if size is None:
            raise NotFoundError("the tokens are not looked up in a table")
        path = next(path for path, module in self.model.named_modules() if module is input_embedding(self.model))
        rows = partial(self._read, read_rows, path)
        rows(torch.arange(1, device="cpu"))  # a module that is no plain table is refused now
        return Matrix(torch.arange(size, device="cpu"), hidden, rows)

    def _of_stream_width(self, variable: Variable) -> int:
        (own,), stream = self._require(variable), self.anatomy.widths.get(Point(V.POST_POS_EMBEDDINGS))
        if stream is not None and stream[0] != own:
            raise NotFoundError(f"{variable} has {own} entries and the stream {stream[0]}, with a projection between")
        return own

    def _matrix(self, columns: Columns, projections: Projections, hidden: int, writes: bool = False) -> Matrix:
        self._norm(projections, hidden)  # one that cannot be folded is refused now

        def vectors(index: Tensor) -> Tensor:
            matrix = self._read(read_matrix, columns.path, columns.index.numel() if writes else hidden)
            rows = (matrix if writes else matrix.T)[to_device(index.flatten(), matrix.device)]
            rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
            if (norm := self._norm(projections, hidden)) is not None:
                rows = norm(rows) if writes else norm.before(rows.T).T
            return rows.reshape(*index.shape, hidden)

        return Matrix(columns.index, hidden, vectors)

    def _norm(self, projections: Projections, hidden: int) -> Norm | None:
        if self.fold_norm and projections.fault:
            raise NotFoundError(f"no norm can be folded in, since {projections.fault}")
        return self._read(read_norm, projections.norm, hidden) if self.fold_norm and projections.norm else None

    def _read[Given, Result](self, read: Callable[[nn.Module, Given], Result], path: str, given: Given) -> Result:
        return read_from(self.model.get_submodule(path), read, given)


def read_from[Given, Result](module: nn.Module, read: Callable[[nn.Module, Given], Result], given: Given) -> Result:
    """Call a function of `readout` where no hook sees it. Unlike a trial, it gets an offloaded module's weights."""

    def with_true_weights() -> Result:
        is_trial.set(False)
        return read(module, given)

    return undisturbed(module, with_true_weights)
