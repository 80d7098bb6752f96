"""One call of an experiment: all that surrounds its own few steps."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import xarray as xr
from torch import nn

from .. import cluster, store
from ..anatomy.parallel import failing_together, from_all, is_split, keep_in_step
from ..anatomy.running import evaluating
from ..anatomy.widening import widening
from ..engine.engine import Engine
from ..engine.reading import Reader
from ..hooks.hook import Hook
from ..hooks.scope import Hooks, active_scopes, for_this_call
from ..inputs.rows import Row
from ..inputs.samples import Sample
from ..progress import Advance, Progress, reporting, within
from ..results.layout import Layout
from ..results.origin import approximation, origin
from ..room import require_memory
from ..variables.variable import Point
from .fitting import require_fit
from .footprint import pass_bytes
from .precision import Precision, computing_in
from .shared_writer import shared_writer

type Work[Item, Result] = Callable[[Item, Advance], Result]

_LEAST_SHARE = 512  # tokens for one task on a worker


class Session:
    """Inside its `with` block, `hooks` hold on this thread, and the model is in evaluation mode, without gradients.
    It computes in `precision`, and `dtype` names the narrowest type that it then uses. `outer_hooks` run before
    `hooks`, and hold in `engine_without_own_hooks` too.

    An experiment cuts its work into items and hands them to `map`, which runs them here, on the workers of a Dask
    `client`, or on all ranks of a split model. The experiment need not know which.
    """

    def __init__(
        self,
        model: nn.Module,
        hooks: Hooks = None,
        client: Any = None,
        batch_tokens: int | None = None,
        progress: Progress = False,
        precision: Precision = "model",
        outer_hooks: Hooks = None,
    ) -> None:
        if batch_tokens is not None and batch_tokens < 1:
            raise ValueError(f"batch_tokens must be at least 1, not {batch_tokens}.")
        self.model, self.batch_tokens, self.is_local = model, batch_tokens, client is None
        self._hooks, self._client, self._progress, self._precision = hooks, client, progress, precision
        self._outer_hooks, self._stack = outer_hooks, ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.dtype = stack.enter_context(computing_in(self._precision, self.model))
            self.outer_hooks: Sequence[Hook] = ()
            if self._outer_hooks is not None:
                self.outer_hooks = stack.enter_context(for_this_call(self._outer_hooks, self.model)).hooks
            own = stack.enter_context(for_this_call(self._hooks, self.model))
            self.own_hooks, self._is_split = own.hooks, is_split(self.model)
            self._scopes = [scope for scope in active_scopes() if scope.wiring(self.model).sites]
            self.hooks = [hook for scope in self._scopes for hook in scope.hooks]  # attached ones too
            self._outer_scopes = len(self._scopes) - (own in self._scopes)
            for mode in (evaluating(self.model), torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(mode)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self._scopes, self.batch_tokens)

    def engine_without_own_hooks(self) -> Engine:
        return Engine(self.model, self._scopes[: self._outer_scopes], self.batch_tokens)

    @cached_property
    def _workers(self) -> cluster.Workers:
        with widening(False):  # the model goes to the workers as it is stored
            return cluster.Workers(self._client, self.model)

    @property
    def tasks_at_once(self) -> int:
        return 1 if self.is_local else self._workers.threads

    @contextmanager
    def map[Item, Result](
        self,
        name: str,
        begin: Callable[[Session], Work[Item, Result]],
        items: Iterable[Item],
        size: Callable[[Item], float],
        total: float | None,
        users_objects: Any = None,
        draws: bool = False,
        part: tuple[float, float] = (0, 1),
    ) -> Iterator[Iterator[Result]]:
        """Gives each item's result, in order, and reports progress under `name`.

        `begin(session)` gives the function that does an item, which tells `advance` how much of the item's `size` it
        has done. On a cluster `begin` is sent to the workers with all that it names, and is called there for each item,
        so it must name neither this session nor the inputs. See `cluster.Workers.map` for `users_objects` and
        `draws`. A call with several rounds says in `part` which fractions of its work this one goes from and to.
        """
        with reporting(within(self._progress, *part), name, total, bar_format=_BAR if total else None) as advance:
            if self.is_local:
                work = begin(self)
                yield (work(item, advance) for item in items)
                return
            model, batch_tokens, outer_scopes = self.model, self.batch_tokens, self._outer_scopes
            precision = self._precision

            def on_worker(sized: tuple[Item, float], check: Advance) -> tuple[Result, float]:
                with Session(model, batch_tokens=batch_tokens, precision=precision) as session:
                    session._outer_scopes = outer_scopes  # the client's hooks hold there
                    return begin(session)(sized[0], check), sized[1]

            def counted(results: Iterable[tuple[Result, float]]) -> Iterator[Result]:
                for result, done in results:
                    yield result
                    advance(done)

            sized = ((item, size(item)) for item in items)
            with widening(False), self._workers.map(name, on_worker, sized, users_objects, draws=draws) as results:
                yield counted(results)

    def share(self, done: int, total: int | None) -> float:
        """How many tokens the next task should have. Tasks shrink, so that all workers finish together."""
        if self.is_local:
            return math.inf
        left = done // 4 if total is None else total - done  # a stream may end at any time
        return max(min(_LEAST_SHARE, self.engine.batch_tokens), left // (2 * self.tasks_at_once))

    def results_by_sample(
        self, name: str, reader: Callable[[Session], Reader], rows: Sequence[Row], users_objects: Any = None
    ) -> dict[Any, np.ndarray]:
        """A reader's `results` for these rows, which are numbered from 0: arrays with the samples along axis 0."""

        def begin(session: Session) -> Work[list[Row], list[Any]]:
            own = reader(session)

            def work(part: list[Row], advance: Advance) -> list[Any]:
                found = []
                for reading in own.read(part):
                    results = {key: values.cpu().numpy() for key, values in reading.results.items()}
                    found.append(([row.sample for row in reading.rows], results))
                    advance(count_tokens(reading.rows))
                return found

            return work

        require_fit(self.hooks, rows)
        parts, total, done = [list[Row]()], count_tokens(rows), 0
        room = self.share(done, total)
        for row in rows:
            if room <= 0:
                parts, room = [*parts, []], self.share(done, total)
            parts[-1].append(row)
            done, room = done + len(row.ids), room - len(row.ids)
        with self.map(name, begin, parts, count_tokens, total, users_objects) as results:
            found = [batch for part in results for batch in part]
        order = np.argsort(np.concatenate([samples for samples, _ in found]))
        return {key: np.concatenate([batch[key] for _, batch in found])[order] for key in found[0][1]}

    def on_all_ranks(self) -> AbstractContextManager[None]:
        """For work whose errors not every rank of a split model would meet by itself."""
        return failing_together() if self._is_split else nullcontext()

    def require_same(self, **arguments: Any) -> None:
        if self._is_split:
            keep_in_step(**arguments)

    def of_first_rank[Item](self, value: Item) -> Item:
        return from_all(value)[0] if self._is_split else value

    def require_pass(
        self,
        points: Collection[Point],
        row: Row,
        remedy: str,
        result: int = 0,
        what: str = "The result",
        **options: Any,
    ) -> None:
        """Refuse a pass over this row, beside a `result` of so many bytes, if it cannot fit. See `pass_bytes`."""
        needed = pass_bytes(self.model, points, len(row.ids), result, **options) if self.is_local else result
        require_memory(needed, f"{what}, with the pass over sample {row.sample} ({len(row.ids):,} tokens),", remedy)

    def writer(self, to: Any, settings: dict[str, Any], **options: Any) -> AbstractContextManager[Any]:
        """A `StoreWriter`, or what stands in for rank 0's."""
        return (shared_writer if self._is_split else store.StoreWriter)(to, settings, **options)

    def origin(self, layout: Layout, **settings: Any) -> dict[str, Any]:
        return origin(self.model, self.engine.wiring, layout, **settings)

    def marked[Labelled: (xr.Dataset, xr.DataArray)](self, result: Labelled) -> Labelled:
        """The result, with the attribute `precision`, and `approximate` if the model is not run exactly."""
        return result.assign_attrs(approximation(self.model), precision=self.dtype)


_BAR = "{l_bar}{bar}| {elapsed}<{remaining}"


def count_tokens(rows: Iterable[Row] | Iterable[Sample]) -> int:
    return sum(len(row.ids) for row in rows)
