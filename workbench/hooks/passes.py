"""One forward pass with hooks: each point's chain of hooks, gradient hooks, the loss, and checkpointing's replays."""

import copy
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..anatomy.parallel import failing_together, keep_in_step, require_same
from ..anatomy.running import main_output
from ..anatomy.taps import Taps, current
from ..variables.derived import Derived
from ..variables.names import V
from ..variables.variable import Point
from .calling import call_hook, call_on_values
from .checkpointing import Checkpointing, checkpointed_modules, not_followed
from .context import HookContext
from .derived import Derivations
from .hook import Hook, InternalHook
from .tokens import NO_LOSS, Tokens
from .wiring import NO_STATE, Link, Wiring

LOSS = Point(V.UNREDUCED_LOSS)


class Pass:
    """`passed` are the hooks that came with this call, and so come again if the call is repeated. None means all."""

    def __init__(
        self, model: nn.Module, wiring: Wiring, tokens: Tokens, passed: Collection[Hook] | None = None
    ) -> None:
        self.model, self.wiring, self.tokens = model, wiring, tokens
        self.other_tokens: dict[Point, Tokens] = {}  # for the points whose rows are not those of `tokens`
        # A cycle would leave what the hooks hold, often all of a batch's values, for the garbage collector to find.
        visit = weakref.WeakMethod(self._visit)
        self.taps = Taps(model, wiring.sites, tokens.shape, lambda point, x: visit()(point, x))  # type: ignore[misc]
        self.is_split = any(site.slices is not None for site in wiring.sites.values())
        self.visited: set[Point] = set()
        self.after_visit: Callable[[Point, Tensor], None] = lambda *_: None  # it gets what the hooks leave
        self._passed, self._derivations = passed, Derivations()
        self._replay: Iterator[Callable[[Tensor], Tensor]] | None = None
        # While a checkpointed block first runs: for each visit, what to do when it comes round again.
        self._script: list[Callable[[Tensor], Tensor]] | None = None
        self._around_call = self._followed = Checkpointing()
        self._has_backward = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self._keep_ranks_in_step()
        self._around_call = self._followed = Checkpointing.here()
        self._has_backward = torch.is_grad_enabled() or self._around_call.is_reentrant
        with ExitStack() as stack:
            stack.enter_context(self.taps.installed())
            for path, attribute in checkpointed_modules(self.model) if torch.is_grad_enabled() else ():
                stack.enter_context(self.taps.around(path, attribute, partial(self._checkpoint, path)))
            yield

    def again(self, tokens: Tokens) -> AbstractContextManager[None]:
        """For one more pass, without gradients, through taps that are left standing."""
        self.tokens, self.taps.shape = tokens, tokens.shape
        self.visited.clear()
        self._derivations.due.clear()
        self._keep_ranks_in_step()
        return self.taps.answering()

    def require_visits(self) -> None:
        """After a whole pass, every named variable has come by. Only training may drop layers at random."""
        if len(self.visited) < len(self.wiring.sites) and not self.model.training:
            for point in (p for p in self.wiring.sites if p not in self.visited and p.variable.dims is not None):
                raise RuntimeError(
                    f"A hook on {point} did not fire: the model ran differently from when it was checked."
                )

    def _keep_ranks_in_step(self) -> None:
        if self.is_split:
            ids = self.tokens.shape if self.tokens.ids is None else self.tokens.ids.tolist()
            keep_in_step(inputs=ids, hooks=sorted(map(str, self.wiring.sites)))

    def losses(self, logits: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor]:
        """The loss at each position (b, n-1): as computed, and as the hooks leave it."""
        if labels is None:
            if self.tokens.ids is None:
                raise ValueError("unreduced_loss needs token ids or labels, and this call had only embeddings.")
            labels = self.tokens.ids.where(self.tokens.mask & self.tokens.mask.roll(1, 1), NO_LOSS)
        is_packed = self.tokens.next_ids is not None
        targets = (labels[:, 1:] if self.tokens.next_ids is None else self.tokens.next_ids[:, :-1]).to(logits.device)
        scores = logits[:, :-1].flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
        raw = F.cross_entropy(scores, targets.flatten(), reduction="none", ignore_index=NO_LOSS).view_as(targets)
        return raw, self.taps.visit(LOSS, raw.where(targets != NO_LOSS, torch.nan) if is_packed else raw)

    def put_loss(self, output: Any, labels: Tensor | None, num_items: Any) -> None:
        """Run the hooks on the loss, and carry their edits into `output.loss`."""
        raw, edited = self.losses(main_output(output), labels)
        if labels is not None:
            # Adding the difference keeps whatever else is in the model's loss, such as a router's balancing term.
            count = (labels[:, 1:] != NO_LOSS).sum() if num_items is None else num_items
            output.loss = output.loss + (edited - raw).sum() / count
        elif not torch.equal(raw, edited):
            raise ValueError("A hook edited unreduced_loss, but the call computes no loss. Pass labels= to the model.")

    def _visit(self, point: Point, x: Tensor) -> Tensor:
        if not self.wiring.chains[point] and point not in self._derivations.due:  # it is tapped for `after_visit` alone
            self.visited.add(point)
            self.after_visit(point, x)
            return x
        lost = self._lost_in_recomputation(point) if self._has_backward else []
        if self._replay is not None:
            if lost:
                raise not_followed(lost[0])
            return next(self._replay)(x)
        self.visited.add(point)
        chain: Callable[[Point, Tensor], Tensor] = self._run_chain
        if lost:
            chain = partial(self._run_unless_it_matters, lost)
        elif self._script is not None:
            chain = partial(self._run_for_replay, self._script)
        x = _on_all_ranks(chain, point, x) if self.is_split else chain(point, x)
        for target in (target for target, writes in self._derivations.due.items() if writes and target in self.visited):
            raise ValueError(f"A transcoder cannot write {target}, which this model computes before {point}.")
        self.after_visit(point, x)
        return x

    def _links(self, point: Point) -> tuple[Link, ...]:
        """What a transcoder's hooks wrote into this point is there before the point's own hooks run."""
        if point not in self._derivations.due:
            return self.wiring.chains[point]
        return (InternalHook(point.variable, _arrive, text="An edit of a transcoder"), NO_STATE), *self.wiring.chains[
            point
        ]

    def _run_chain(self, point: Point, x: Tensor, edits: list[tuple[Hook, HookContext]] | None = None) -> Tensor:
        """Run the point's hooks in order. `edits` collects those that changed something."""
        tokens = self.other_tokens.get(point, self.tokens)
        for hook, pctx in self._links(point):
            if not hook.backward:
                ctx = HookContext(pctx, pctx.context, *point, tokens, x, derivations=self._derivations)
                before = None if edits is None else _frozen(ctx)
                x, is_edit = call_hook(hook, x, ctx, compare=edits is not None)
                if edits is not None and before is not None and is_edit:
                    edits.append((hook, before))
        return self._watch_gradient(point, tokens, x)

    def _watch_gradient(self, point: Point, tokens: Tokens, x: Tensor) -> Tensor:
        links = [(hook, pctx) for hook, pctx in self.wiring.chains[point] if hook.backward]
        variables = dict.fromkeys(hook.variable for hook, _ in links) if torch.is_grad_enabled() else ()
        for variable in variables:
            own = partial(_on_gradient, [link for link in links if link[0].variable == variable], tokens)
            where = Point(variable, point.layer)
            watch = partial(_on_all_ranks, own, where) if self.is_split else partial(own, where)
            if isinstance(variable, Derived):
                value = self._derivations.value_of(variable, x, tokens.mask)
                value.set(differentiable(value.get()))
                value.get().register_hook(watch)
                x = self._derivations.keep(value, point.layer)
            else:
                x = differentiable(x)
                x.register_hook(watch)
        self._derivations.leave_point()
        return x

    def _run_noting_edits(self, point: Point, x: Tensor) -> tuple[Tensor, list[tuple[Hook, HookContext]]]:
        edits: list[tuple[Hook, HookContext]] = []
        # The hooks keep their own tensors for backward, so that checkpointing need not see them run twice.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self._run_chain(point, x, edits), edits

    def _run_for_replay(self, script: list[Callable[[Tensor], Tensor]], point: Point, x: Tensor) -> Tensor:
        result, edits = self._run_noting_edits(point, x)
        if not torch.is_grad_enabled():  # reentrant: only the replay builds a graph
            script.append(partial(self._edit_again, point, self.other_tokens.get(point, self.tokens), edits))
        elif edits or result.requires_grad != x.requires_grad:
            script.append(partial(_as_before, result.detach().clone(), result.requires_grad))
        else:
            script.append(lambda again: again)
        return result

    def _edit_again(self, point: Point, tokens: Tokens, edits: list[tuple[Hook, HookContext]], x: Tensor) -> Tensor:
        for hook, ctx in edits:
            x, _ = call_hook(hook, x, ctx)
        return self._watch_gradient(point, tokens, x)

    def _lost_in_recomputation(self, point: Point) -> list[Hook]:
        """The point's hooks that a checkpoint around it may compute again without."""
        hooks = [hook for hook, _ in self.wiring.chains[point]]
        if Checkpointing.here() != self._followed:
            return hooks
        if self._passed is None or self._around_call == Checkpointing():
            return []
        return [hook for hook in hooks if hook not in self._passed]  # `attach` may have ended by then

    def _run_unless_it_matters(self, lost: list[Hook], point: Point, x: Tensor) -> Tensor:
        """Hooks that only read may be missing from a recomputation. Any others would give a wrong gradient."""
        result, edits = self._run_noting_edits(point, x)
        editors = [hook for hook, _ in edits if hook in lost]
        if not torch.is_grad_enabled():
            wrong = editors or [hook for hook in lost if hook.backward]
        elif point.variable.has_keys or result.requires_grad != x.requires_grad:  # the graph is another
            wrong = lost
        else:
            wrong = [] if torch.equal(result, x) else editors
        if wrong:
            raise not_followed(wrong[0])
        return result

    def _checkpoint(
        self, path: str, checkpoint: Callable[..., Any], body: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Bind the hooks to the part of the graph that backward will compute again, perhaps on another thread."""
        if self._script is not None or Checkpointing.here() != self._followed:  # inside another checkpoint
            return checkpoint(body, *args, **kwargs)
        script: list[Callable[[Tensor], Tensor]] = []
        has_run = False

        def bound(*inputs: Any, **options: Any) -> Any:
            nonlocal has_run
            outside, self._followed = self._followed, Checkpointing.here()
            try:
                if has_run:
                    self._replay = iter(script)
                    return self.taps.rerun(path, body, *inputs, **options)
                has_run, self._script = True, script
                return body(*inputs, **options)
            finally:
                self._script = self._replay = None
                self._followed = outside

        return checkpoint(bound, *args, **kwargs)


def _arrive(x: Tensor, ctx: HookContext) -> Tensor:
    return ctx.derivations.arrive(Point(ctx.variable, ctx.layer), x)


def _on_gradient(links: list[Link], tokens: Tokens, point: Point, gradient: Tensor) -> Tensor:
    """It is no method, since it must not keep the pass, and so itself, alive."""
    for hook, pctx in links:
        gradient, _ = call_on_values(hook, gradient, HookContext(pctx, pctx.context, *point, tokens, gradient))
    return gradient


def _on_all_ranks(chain: Callable[[Point, Tensor], Tensor], point: Point, x: Tensor) -> Tensor:
    """Each rank of a split model runs the hooks. If they did not all do the same, they would compute nonsense."""
    with failing_together():
        result = chain(point, x)
    if result is not x:
        require_same(result, f"The hooks on {point} give different values on different ranks. Give all the same data.")
    return result


def in_pass_of(module: nn.Module) -> bool:
    """Whether this thread is already running a pass of the module, or of a model around it."""
    taps = current.get()
    return taps is not None and contains(taps.model, module)


def contains(model: nn.Module, module: nn.Module) -> bool:
    return any(module is part for part in model.modules())


def differentiable(x: Tensor) -> Tensor:
    """A copy with a gradient of its own, even in a model whose weights are frozen."""
    return (x if x.requires_grad else x.detach().requires_grad_()).clone()


def _as_before(value: Tensor, requires_grad: bool, _: Tensor) -> Tensor:
    return value.detach().requires_grad_(requires_grad).clone()


def _frozen(ctx: HookContext) -> HookContext:
    """The context as it is now, for a replay whose writes go nowhere."""
    context = {
        key: copy.copy(value) if isinstance(value, list | dict | set) else value for key, value in ctx.context.items()
    }
    return replace(ctx, context=context, like=ctx.like.new_empty(()).expand(ctx.like.shape), is_replay=True)
