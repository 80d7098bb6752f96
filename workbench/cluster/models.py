"""Get the client's model onto a worker, exactly as it is, without sending weights that the worker can load itself.

The model is always pickled: modules, config, tokenizer, torch hooks. Only its weights and buffers are left out, each
for a hash of its bytes. A worker takes a tensor from the model that it held before, or from the checkpoint, only where
the hash is the same, and asks the client for the others. So no list of possible edits has to be complete.
"""

import gc
import logging
import secrets
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import has_torch_hooks
from ..anatomy.models import transformer_in
from ..anatomy.parallel import is_split
from ..anatomy.rounding import agree, tolerance
from ..anatomy.running import main_output, run_on
from ..anatomy.trials import is_trial, made_up_tokens, undisturbed
from ..loading import offload
from ..versions import library_versions
from ..weights.checkpoint import Stored
from ..weights.hashing import bytes_of, hash_of, is_plain
from ..weights.offload import streamer_of
from ..weights.report import Offloading, offloading_of
from ..weights.streamed import Streamed
from .pickling import Pickled
from .tasks import Call, LackingError

_LEFT_OUT = -1  # in the pickle, for the report on offloading, which a worker makes anew
_VERSIONS = {name: version.partition("+")[0] for name, version in library_versions().items()}  # any build will do

_loads: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class _TensorInfo:
    """A weight or a buffer, but for its values."""

    hash: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    is_parameter: bool
    requires_grad: bool


@dataclass(frozen=True)
class ModelDescription:
    """What a worker is told of a model."""

    structure: Pickled
    infos: list[_TensorInfo]
    loader: Pickled | None  # loads the checkpoint that the model began as
    load: str  # tells each load from all others, since a folder may hold other weights the next time
    offloading: dict[str, Any]  # the keywords for it, if any
    output: Tensor | None
    versions: dict[str, str]


class ModelSender:
    """The client's side: a model's `description`, and the `values` that workers ask for."""

    def __init__(self, model: nn.Module) -> None:
        if is_split(model):
            raise ValueError("A model that is split over ranks cannot also go to Dask workers. Leave client= out.")
        if has_torch_hooks(nn.Identity()):
            raise ValueError(
                "A global torch hook (register_module_forward_hook) belongs to this process, and cannot go to workers. "
                "Register it on the model's modules, or leave out client=."
            )
        transformer, streamer = transformer_in(model), streamer_of(model)
        offloading: Any = offloading_of(model)
        if offloading is not None and offloading.approximate:
            raise ValueError(
                "A model that reads only its active neurons cannot go to workers. Load it without neurons=."
            )
        output = _output(model) if anatomy_of(model).blocks else None  # first, since a pass may write to buffers
        tensors = _tensors_of(model)
        numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        structure = Pickled.of(model, "the model", lambda x: _LEFT_OUT if type(x) is Offloading else numbers.get(id(x)))
        self._tensors = dict(zip(hashes := list(map(hash_of, tensors)), tensors, strict=True))
        infos = [
            _TensorInfo(name, x.dtype, tuple(x.shape), x.device, isinstance(x, nn.Parameter), x.requires_grad)
            for name, x in zip(hashes, tensors, strict=True)
        ]
        loader = getattr(transformer, "loaded_by", None)
        self.description = ModelDescription(
            structure,
            infos,
            None if loader is None else Pickled.of(loader, "the options that the model was loaded with"),
            _loads.setdefault(transformer, secrets.token_hex(8)),
            {} if streamer is None else {"memory": offloading.budget, "device": streamer.device, "draft": False},
            output,
            _VERSIONS,
        )

    def values(self, name: str) -> memoryview:
        return bytes_of(self._tensors[name])


class WorkerModel:
    """A worker's side: its one model. Used by one thread at a time."""

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._built_from: tuple[Any, ...] = ()
        self._tensors: dict[str, Tensor] = {}  # by hash
        self._in_checkpoint: dict[str, set[str]] = {}  # of the last load
        self._checked: Tensor | None = None

    def model_for(self, description: ModelDescription, call: Call) -> nn.Module:
        if description.versions != _VERSIONS:
            raise RuntimeError(
                f"The client has {description.versions}, and a worker {_VERSIONS}. Install the same on both."
            )
        if not all(map(_can_be_read, self._tensors.values())):
            self.drop()
        wanted = description.structure.data, description.infos, description.offloading
        if self._model is None or self._built_from != wanted:
            self._gather(description, call)
            self._model, self._built_from, self._checked = self._build(description), wanted, None
        self._check(self._model, description.output)
        return self._model

    def drop(self) -> None:
        self._model, self._tensors = None, {}

    def _gather(self, description: ModelDescription, call: Call) -> None:
        """Afterwards this worker holds all of the model's tensors, and no others."""
        infos = {info.hash: info for info in description.infos}
        self._model, self._tensors = None, {name: x for name, x in self._tensors.items() if name in infos}
        if self._built_from:
            self._built_from = ()
            gc.collect()  # a model is full of cycles, and its memory is needed now
        lacking = infos.keys() - self._tensors.keys() - call.supplies.keys()
        if description.loader is not None and lacking & self._in_checkpoint.get(description.load, lacking):
            found = _load(description.loader, description.offloading)
            self._in_checkpoint = {description.load: set(found)}
            self._tensors |= {name: _apart_from_file(found.pop(name)) for name in lacking & found.keys()}
            del found
            gc.collect()
        if lacking := lacking - self._tensors.keys():
            raise LackingError(sorted(lacking))
        for name in infos.keys() - self._tensors.keys():
            values = torch.frombuffer(call.supplies.pop(name), dtype=torch.uint8)
            self._tensors[name] = values.view(infos[name].dtype).view(infos[name].shape)

    def _build(self, description: ModelDescription) -> nn.Module:
        def made(info: _TensorInfo) -> Tensor:
            values = held[info.hash]
            if not info.is_parameter or (isinstance(values, Streamed) and not description.offloading):
                values = values.clone()  # a model may write to its buffers
            values = values if description.offloading else values.to(info.device)
            return nn.Parameter(values, info.requires_grad) if info.is_parameter else values

        held, self._tensors = self._tensors, {}
        tensors = list(map(made, description.infos))
        model: nn.Module = description.structure.load(lambda number: None if number == _LEFT_OUT else tensors[number])
        hashes = {id(tensor): info.hash for tensor, info in zip(tensors, description.infos, strict=True)}
        named = {name: hashes[id(x)] for name, x in _named_tensors(model).items() if id(x) in hashes}
        held.clear()
        tensors.clear()
        if description.offloading:
            offload(model, **description.offloading, progress=False)
        for name, x in _named_tensors(model).items():
            if name in named:
                self._tensors[named[name]] = x.detach() if isinstance(x, nn.Parameter) else x.clone()
        return model

    def _check(self, model: nn.Module, expected: Tensor | None) -> None:
        """A pickle names a library's classes, so it cannot show that one of them was patched."""
        if expected is None or (self._checked is not None and torch.equal(self._checked, expected)):
            return
        output, limit = _output(model), 5 * tolerance(model)
        if not agree(output, expected, limit) and agree(output, _output(model), limit):  # else it is random
            raise RuntimeError(
                "The model gives another output on a worker than here, with the same modules and weights. Code of "
                "torch or transformers must have been replaced in one process. Make that change on the workers too "
                "(client.run), make it on the model's own modules, or leave out client=."
            )
        self._checked = expected


def _load(loader: Pickled, offloading: dict[str, Any]) -> dict[str, Tensor]:
    try:
        tensors = _tensors_of(loader.load()(**offloading))
    except (OSError, ValueError) as error:  # such as a deleted folder, or a gated model
        logging.getLogger(__name__).warning("The client must send all weights, since loading failed: %s", error)
        return {}
    return {hash_of(tensor): tensor.detach() for tensor in tensors}


def _apart_from_file(tensor: Tensor) -> Tensor:
    """transformers maps the checkpoint, which the user may write over while a worker still has its weights."""
    return tensor.clone() if tensor.is_cpu and not isinstance(tensor, Streamed) else tensor


def _can_be_read(tensor: Tensor) -> bool:
    try:
        for source in tensor.weight.sources if isinstance(tensor, Streamed) else ():
            if isinstance(source, Stored):
                source.part(0, 1).read()
    except OSError:  # its file was replaced
        return False
    return True


def _output(model: nn.Module) -> Tensor:
    def run() -> Tensor:
        is_trial.set(False)  # with the true weights
        return main_output(run_on(model, made_up_tokens(model, 1, 7)))[:, -1].to("cpu", copy=True)

    return undisturbed(model, run)


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return list(filter(is_plain, _named_tensors(model).values()))
