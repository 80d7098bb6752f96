"""Run a function of the client's model over many items on workers, under the hooks that hold on the client."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import xarray as xr
from distributed import Client
from torch import Tensor, nn

from ..anatomy.internals import has_torch_hooks, users_hooks, write_count
from ..anatomy.models import input_device, names_of_parts, parts_by_name
from ..anatomy.randomness import reseeded
from ..hooks.scope import active_scopes
from ..variables.wording import read_with
from ..weights.offload import streamer_of
from .carried_hooks import KEPT_STATE, CarriedHooks, Effects, KeptStateError
from .kept_state import WorkerDigests
from .models import ModelDescription, ModelSender, WorkerModel
from .pickling import Pickled
from .tasks import Call, Tasks, alone, threads_of

_worker_model = WorkerModel()


class Workers:
    """A cluster's workers, with the model as it is now. One that cannot go there is refused at once."""

    def __init__(self, client: Client, model: nn.Module) -> None:
        self._client, self._model, self._sender = client, model, ModelSender(model)
        self.threads = threads_of(client)

    @contextmanager
    def map[Item, Result](
        self,
        name: str,
        work: Callable[[Item, Callable[..., None]], Result],
        items: Iterable[Item],
        users_objects: Any = None,
        *,
        draws: bool = False,
    ) -> Iterator[Iterator[Result]]:
        """Gives `work(item, check)` for each item, in order. Leaving the block ends the tasks that are under way.

        Where `work` refers to the model or a part of it, that is the worker's copy. It should call `check` now and
        then. `users_objects` holds the user's code that `work` calls, such as a metric. Like a hook, it must keep no
        state. Pass `draws=True` if `work` draws random numbers. Each task then gets its own seed from the client's
        generator, as it does whenever a user's function runs in the pass.
        """
        model = self._model
        scopes = [scope for scope in active_scopes() if scope.wiring(model).sites]
        hooks, device = CarriedHooks.of(scopes), input_device(model).type
        is_watched = bool(hooks.users_functions) or has_torch_hooks(model)
        job = _Job(
            work,
            hooks,
            users_objects,
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            int(torch.randint(1 << 62, (), device="cpu")) if is_watched or draws else None,
        )
        names = names_of_parts(model)
        pickled = Pickled.of(job, "the hooks and the metric", lambda value: names.get(id(value)))
        on_worker = _JobOnWorker(self._sender.description, pickled)

        def results(tasks: Tasks) -> Iterator[Result]:
            for result, effects in tasks.in_order(enumerate(items)):
                effects.apply_to(scopes)
                yield result

        with Tasks(self._client, name, on_worker, self._sender.values) as tasks:
            yield results(tasks)


@dataclass(frozen=True)
class _Job:
    work: Callable[..., Any]
    hooks: CarriedHooks
    users_objects: Any
    autocast: torch.dtype | None
    seed: int | None  # None where nothing draws random numbers
    on_disk: dict[int, xr.Variable] = field(default_factory=dict)

    def run(self, model: nn.Module, number: int, item: Any, call: Call) -> tuple[Any, Effects]:
        with ExitStack() as stack:
            if self.seed is not None:
                stack.enter_context(reseeded(model, self.seed + number))
            if self.autocast is not None:
                stack.enter_context(torch.autocast(input_device(model).type, self.autocast))
            stack.enter_context(read_with(getattr(model, "tokenizer", None)))
            effects = stack.enter_context(self.hooks.holding())
            return self.work(item, call.check), effects

    def state(self, model: nn.Module) -> str:
        """A digest of all that the user's functions can reach."""
        torch_hooks = [table[key] for table, key in users_hooks(model)]
        contexts = [pctx.context for pctx in self.hooks.contexts]
        reached = [self.hooks.users_functions, contexts, self.users_objects, torch_hooks]
        if self.seed is not None:
            reached.append([write_count(weight) for weight in model.parameters()])
        if torch_hooks:  # these are handed their module
            reached.append(
                [[x for x in vars(part).values() if isinstance(x, Tensor | list)] for part in model.modules()]
            )
        return WorkerDigests(names_of_parts(model), self.on_disk).of(reached)


class _JobOnWorker:
    """A worker has one of these for each call, and its threads share it."""

    def __init__(self, description: ModelDescription, job: Pickled) -> None:
        self._description, self._pickled = description, job
        self._ready: tuple[nn.Module, _Job, str] | None = None

    def __call__(self, numbered: tuple[int, Any], call: Call) -> tuple[Any, Effects]:
        with ExitStack() as turn:
            turn.enter_context(alone())
            call.check()
            model, job, state = self._ready = self._ready or self._unpack(call)
            # A user's function may hand values from one layer to the next, and an offloaded model has one budget.
            if job.seed is None and streamer_of(model) is None:
                turn.close()
            try:
                result = job.run(model, *numbered, call)
            finally:
                if has_changed := job.state(model) != state:
                    with alone():
                        _worker_model.drop()  # it may be the model that was changed
        if has_changed:
            raise KeptStateError(f"A hook or the metric changes an object outside itself, such as a list. {KEPT_STATE}")
        return result

    def _unpack(self, call: Call) -> tuple[nn.Module, _Job, str]:
        model = _worker_model.model_for(self._description, call)
        job = self._pickled.load(parts_by_name(model).__getitem__)
        return model, job, job.state(model)
