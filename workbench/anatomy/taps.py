"""Intercept chosen points for the length of one forward pass.

Taps go on before a pass and come off after it, and they answer only to the thread that runs that pass. So nothing
can be left behind, and two threads can run one model with different hooks.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from ..variables.names import KEYS_AND_VALUES, SCORES, V
from ..variables.variable import Point
from . import operations as ops
from .attention import Attention, InterfaceCall, cache_among, intercepted, uses_interface
from .frames import Frame
from .head_outputs import HeadTap
from .internals import run_recorders_last
from .overrides import Wrapper, wrapped
from .parallel import failing_together
from .sites import AttentionFunction, CacheEntry, HeadOutputs, ModuleInput, ModuleOutput, Operation, Site, hook_shape

# The taps of the pass that this thread is running.
current: ContextVar[Taps | None] = ContextVar("taps", default=None)

_ORDER: dict[str, int] = {variable: index for index, variable in enumerate(V)}

_BEFORE_SCORES = (V.QUERY_STATES, *KEYS_AND_VALUES)

Points = dict[str, Point]  # of one attention module, by variable
Steps = Callable[..., tuple[Tensor | None, Tensor]]  # `Taps.by_steps` for one module
Kernel = Callable[[InterfaceCall, Collection[str], Steps], Tensor]  # the second are the scores that `Steps` shows


class Taps:
    """Passes the tensor at each of `sites` through `visit`, in one pass over `shape` = (batch, positions) tokens."""

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[Point, Site],
        shape: tuple[int, int],
        visit: Callable[[Point, Tensor], Tensor],
    ) -> None:
        self.model, self.shape, self._visit = model, shape, visit
        self.sites = dict(sorted(sites.items(), key=lambda item: _ORDER.get(item[0].variable, -1)))
        # Attention modules, by path, whose weighted values the caller computes.
        self.kernels: dict[str, Kernel] = {}
        # Modules, by path, whose forward method the caller wraps.
        self.wrappers: dict[str, Wrapper] = {}
        self._frames: dict[str, Frame] = {}

    @property
    def is_running(self) -> bool:
        """Whether it is this pass that the calling thread is in."""
        return current.get() is self

    @contextmanager
    def installed(self, under: str = "") -> Iterator[None]:
        """Tap the sites in the module at path `under`, for this thread."""
        with self.answering(), self.standing(under):
            yield

    @contextmanager
    def answering(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def aside(self) -> AbstractContextManager[None]:
        """Inside, this thread can call the model's modules, and no tap or hook answers."""
        return Taps(self.model, {}, self.shape, self._visit).answering()

    @contextmanager
    def standing(self, under: str = "") -> Iterator[None]:
        """Put the taps on. They are idle but for the passes that a thread runs while `answering`."""
        self._frames = {}
        attention: dict[str, Points] = defaultdict(dict, {path: {} for path in self.kernels})
        with ExitStack() as stack:
            stack.callback(self._frames.clear)  # they refer back to these taps
            for point, site in self.sites.items():
                if under and not f"{site.path}.".startswith(f"{under}."):
                    continue
                module = self.model.get_submodule(site.path)
                if isinstance(site, ModuleInput):
                    stack.enter_context(
                        module.register_forward_pre_hook(partial(self._input, point, site), with_kwargs=True)
                    )
                elif isinstance(site, ModuleOutput) and site.path:
                    stack.enter_context(module.register_forward_hook(partial(self._output, point, site)))
                    run_recorders_last(module)
                elif isinstance(site, HeadOutputs):
                    HeadTap(self, point, site).put_on(stack)
                elif isinstance(site, Operation):
                    self._frames.setdefault(site.path, Frame(self)).add(point, site)
                elif isinstance(site, AttentionFunction | CacheEntry):
                    attention[site.path][point.variable] = point
            for path, frame in self._frames.items():
                stack.enter_context(self.around(path, "forward", frame.run))
                for callee in map(self.model.get_submodule, frame.callees):
                    stack.enter_context(callee.register_forward_pre_hook(frame.step_out, prepend=True))
                    stack.enter_context(callee.register_forward_hook(frame.step_in))
            for path, points in attention.items():
                stack.enter_context(self.around(path, "forward", self._attention_wrapper(path, points)))
            for path, wrapper in self.wrappers.items():
                stack.enter_context(self.around(path, "forward", wrapper))
            yield

    def around(self, path: str, method: str, wrapper: Wrapper, outermost: bool = False) -> Any:
        """A context in which a module's method is wrapped, for this pass alone."""

        def ours_only(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return wrapper(call, *args, **kwargs) if current.get() is self else call(*args, **kwargs)

        return wrapped(self.model.get_submodule(path), method, ours_only, outermost=outermost)

    def rerun(self, path: str, body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a module's code again after the pass has ended, as gradient checkpointing does."""
        with self.installed(under=path):
            return self.run_body(path, body, *args, **kwargs)

    def run_body(self, path: str, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the code of a module whose call began before the taps went on."""
        output = self._frames[path].run(body, *args, **kwargs) if path in self._frames else body(*args, **kwargs)
        for point, site in self.sites.items():
            if isinstance(site, ModuleOutput) and site.path == path == "":
                output = self._output(point, site, self.model, args, output)
        return output

    def visit(self, point: Point, x: Tensor) -> Tensor:
        shape = hook_shape(point.variable, x.shape, *self.shape) if point.variable.dims else x.shape
        if shape is None:
            raise RuntimeError(
                f"{point} has shape {tuple(x.shape)} in a call on {self.shape[0]} rows of {self.shape[1]} tokens. "
                "The model runs differently from when it was checked; hook a module path instead."
            )
        shown = x if shape == x.shape else x.reshape(shape)
        token = current.set(None)  # a hook may call the model's modules itself
        try:
            slices = self.sites[point].slices
            whole = shown if slices is None else slices.gathered(point, shown)
            result = self._visit(point, whole)
            if result is whole:
                return x
            result = result if slices is None else slices.cut(point, result)
        finally:
            current.reset(token)
        result = result if shown is x else result.reshape(x.shape)
        return result.contiguous() if x.is_contiguous() else result  # the model may go on to take a view

    def _input(self, point: Point, site: ModuleInput, _: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        if not self.is_running:
            return None
        return _with_argument(site, self.visit(point, site.given(args, kwargs)), args, kwargs)

    def _output(self, point: Point, site: ModuleOutput, _: nn.Module, args: Any, output: Any) -> Any:
        if not self.is_running:
            return None
        tensors = {key: item for key, item in ops.items_of(output) if isinstance(item, Tensor)}
        if not tensors:
            raise ValueError(f"The module {site.path!r} returned a {type(output).__name__}, and no tensor to hook.")
        key = site.item if site.item in tensors else next(iter(tensors))
        return ops.with_item(output, key, self.visit(point, tensors[key]))

    def _attention_wrapper(self, path: str, points: Points) -> Wrapper:
        module = self.model.get_submodule(path)
        entries = {name: site for name, point in points.items() if isinstance(site := self.sites[point], CacheEntry)}
        stand_in, has_interface = next((site.stand_in for site in entries.values()), None), uses_interface(module)

        def attend(unvisited: Points, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not has_interface:
                return forward(*args, **kwargs)
            with intercepted(module, partial(self._interface, path, unvisited)):
                return forward(*args, **kwargs)

        def with_cache(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            cache, unvisited = cache_among(args, kwargs), dict(points)

            def update(store: Callable[..., Any], key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
                states = dict(zip(KEYS_AND_VALUES, (key, value), strict=True))
                edited = (self.visit(unvisited.pop(name), x) if name in entries else x for name, x in states.items())
                return store(*edited, *rest, **options)

            if cache is None and stand_in is not None:
                cache = DynamicCache()
                args, kwargs = _with_argument(stand_in, cache, args, kwargs)
            with nullcontext() if cache is None else wrapped(cache, "update", update):
                return attend(unvisited, forward, *args, **kwargs)

        return with_cache if entries else partial(attend, points)

    def _interface(self, path: str, points: Points, call: InterfaceCall) -> tuple[Tensor, Tensor | None]:
        visit = partial(self.visit_among, points)
        if not points.keys().isdisjoint(_BEFORE_SCORES):
            key, value = map(partial(self._newest, points), KEYS_AND_VALUES, (call.key, call.value), strict=True)
            call = replace(call, query=visit(V.QUERY_STATES, call.query), key=key, value=value)
        weighted, probs = None, None
        if path in self.kernels:
            weighted = self.kernels[path](call, points.keys() & SCORES, partial(self.by_steps, points))
        elif not points.keys().isdisjoint(SCORES):
            weighted, probs = self.by_steps(points, call.attention(), lambda: call.run()[0].transpose(1, 2))
        if weighted is None:
            weighted, probs = call.run()
            weighted = weighted.transpose(1, 2)
        return visit(V.ATTN_WEIGHTED_VALUES, weighted).transpose(1, 2).contiguous(), probs

    def visit_among(self, points: Points, variable: str, x: Tensor) -> Tensor:
        return self.visit(points[variable], x) if variable in points else x

    def by_steps(
        self, points: Points, attention: Attention, usual: Callable[[], Tensor] | None = None
    ) -> tuple[Tensor | None, Tensor]:
        """Show the scores and the pattern. Gives no weighted values if the `usual` kernel can go on as it would have.

        That kernel rounds differently, so its result must stand where hooks change nothing. To ask a GPU whether they
        did would be a wait in every layer, so there both results are computed and the GPU picks.
        """
        matters, changes = False, list[Tensor]()

        def visit(variable: V, x: Tensor) -> Tensor:
            nonlocal matters
            result = self.visit_among(points, variable, x)
            matters = matters or result.requires_grad
            if not (matters or result is x):
                if x.is_cpu or usual is None:
                    matters = usual is None or not torch.equal(result, x)
                else:
                    changes.append((result != x).any())
            return result

        probs = attention.pattern(visit)
        if changes and not matters and usual is not None:
            return attention.weigh(probs).where(torch.stack(changes).any(), usual()), probs
        return attention.weigh(probs) if matters else None, probs

    def _newest(self, points: Points, variable: V, states: Tensor) -> Tensor:
        """Visit keys or values that no cache has seen, or that were rebuilt from what a cache holds."""
        if variable not in points:
            return states
        if states.shape[2] == self.shape[1]:
            return self.visit(points[variable], states)
        newest = states[:, :, -self.shape[1] :]
        edited = self.visit(points[variable], newest)
        # The edit may lie in the heads of one rank alone.
        with nullcontext() if self.sites[points[variable]].slices is None else failing_together():
            if not (edited is newest or torch.equal(edited, newest)):
                raise ValueError(
                    f"An edit of {variable} would not last: this model rebuilds them from its KV cache at each step. "
                    "Generate with use_cache=False."
                )
        return states


def _with_argument(site: ModuleInput, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if site.position is not None and site.position < len(args):
        return ops.with_item(args, site.position, value), kwargs
    return args, kwargs | {site.keyword: value}
