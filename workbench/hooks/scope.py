"""How long hooks hold: for all that runs inside `attach`, or for the one call that they were passed to.

While any hooks hold, the model's `forward` is wrapped. The wrapper gathers those that apply on this thread and runs one
`Pass` with them. Nothing else is changed between passes.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..anatomy import require_eager
from ..anatomy.internals import REPLICATE
from ..anatomy.operations import items_of
from ..anatomy.overrides import keep_wrapped, wrapped
from ..anatomy.parallel import is_split, keep_in_step
from ..anatomy.places import sites_of
from ..anatomy.widening import is_widening
from ..variables.variable import Point
from .context import SharedState
from .hook import Hook
from .passes import LOSS, Pass, contains, in_pass_of
from .replicas import redirect, turn_of
from .state import State, changed_state, state
from .tokens import History, by_name, first_input, remember, token_ids, tokens_of_call
from .two_stacks import TwoStacks, has_two_stacks
from .wiring import Wiring


class PrecomputeContext(SharedState):
    """Hooks, and the state that they share.

    Hooks on one variable run in the order given. `context` is a dict for their own use, and `logs[name][layer]` lists
    what they passed to `ctx.log`.

    Parameters
    ----------
    config : optional
        Anything for the hooks to find as `ctx.config`, usually the model's config.
    hooks : Hook or list of Hook
        Functions, and edits such as those of `steer` and `ablate`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> pctx = wb.PrecomputeContext(model.config, wb.Hook("post_mlp", lambda x, ctx: ctx.log(size=x.norm()), layers=3))
    >>> output = model(model.tokenizer("Hello", return_tensors="pt").input_ids, pctx=pctx)
    >>> len(pctx.logs["size"][3])
    1
    """

    def __init__(self, config: Any = None, hooks: Hook | Iterable[Hook] = ()) -> None:
        super().__init__(config)
        self.hooks: list[Hook] = []
        self.add_hooks(hooks)

    def add_hooks(self, hooks: Hook | Iterable[Hook]) -> None:
        """Add hooks for later calls and attachments.

        Parameters
        ----------
        hooks : Hook or list of Hook
            They run after those that are there.

        Examples
        --------
        >>> wb.PrecomputeContext().add_hooks(wb.ablate("mlp_residual", layers=3))
        """
        added = list(hooks) if isinstance(hooks, Iterable) and not isinstance(hooks, str) else [hooks]
        for hook in added:
            if not isinstance(hook, Hook):
                raise TypeError(f"Expected a Hook, got {hook!r}. Wrap a function as wb.Hook(variable, function).")
        self.hooks += added

    def attach(self, model: nn.Module) -> AbstractContextManager[PrecomputeContext]:
        """Hook every call of a model inside a `with` block, on any thread.

        Parameters
        ----------
        model : torch.nn.Module
            Any model, whether or not it came from `load`.

        Returns
        -------
        context manager
            It gives this context, and leaves no hook behind.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> with wb.PrecomputeContext(hooks=wb.ablate("logits")).attach(model):
        ...     wb.score(model, "Hello", wb.logit(0)).item()
        0.0
        """
        return attached(self, model)

    def __repr__(self) -> str:
        return f"PrecomputeContext(hooks={self.hooks})"


Hooks = Hook | Iterable[Hook] | PrecomputeContext | None

_attached: list[Scope] = []


class Scope:
    """The hooks of one context, on one model, for one `with` block or call."""

    def __init__(self, pctx: PrecomputeContext, owner: nn.Module, holds: Callable[[], bool] = lambda: True) -> None:
        require_eager(owner)
        self.pctx, self.owner, self.hooks, self.holds = pctx, owner, tuple(pctx.hooks), holds
        self.in_passes: set[Hook] = set()  # that were wired into a pass
        self.fired: set[Hook] = set()
        self.longest = 0  # row so far
        self._wirings: dict[tuple[nn.Module, bool], Wiring] = {}
        sites = self.wiring(owner).sites  # a hook that can never fire is an error now
        # A module that is hooked by its path may be called on its own. Named variables need a call of a model.
        self._modules = {
            p.variable: owner.get_submodule(site.path) for p, site in sites.items() if p.variable.dims is None
        }

    def wiring(self, model: nn.Module) -> Wiring:
        """The hooks on `model`, which may be a part of the owner (its base model) or a wrapper around it."""
        if (key := (model, is_widening())) not in self._wirings:  # a widened model has an anatomy of its own
            wiring = Wiring()
            for hook in self.hooks if contains(model, self.owner) or contains(self.owner, model) else ():
                wiring += self._wiring_in(model, hook)
            self._wirings[key] = wiring
        return self._wirings[key]

    def _wiring_in(self, model: nn.Module, hook: Hook) -> Wiring:
        variable, link = hook.variable, (hook, self.pctx)
        if model is self.owner or variable.source not in self._modules:
            is_model = _is_text_model(model) or contains(model, self.owner)
            return Wiring.of(sites_of(model, variable, hook.layers) if is_model else {}, lambda _: link)
        paths, of_owner = {module: path for path, module in model.named_modules()}, self._wiring_in(self.owner, hook)
        if any(self._modules.get(point.variable) not in paths for point in of_owner.sites):
            return Wiring()
        sites = {p: replace(site, path=paths[self._modules[p.variable]]) for p, site in of_owner.sites.items()}
        return Wiring(sites, of_owner.chains)

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        """Wrap each way in: the model; the text models in it, which users and PEFT call too; each hooked module."""
        hooked = set(self._modules.values())
        with ExitStack() as stack:
            for module in self.owner.modules():
                is_model = module is self.owner or _is_text_model(module)
                if is_model or module in hooked:
                    stack.enter_context(wrapped(module, "forward", partial(_forward, module)))
                    stack.enter_context(wrapped(module, REPLICATE, partial(replicated, module)))
                if is_model and hasattr(type(module), "generate"):
                    stack.enter_context(wrapped(module, "generate", partial(_generate, module)))
            yield

    def finish(self) -> None:
        for hook in self.in_passes - self.fired:
            raise ValueError(f"{hook} never fired: the model ran without calling that module.")
        for hook in self.hooks:
            if 0 < self.longest <= hook.first_position:
                warnings.warn(f"{hook} changed nothing: no row had more than {self.longest} tokens.", stacklevel=5)


def active_scopes() -> list[Scope]:
    """Outermost first."""
    now = state.get()
    return [*(scope for scope in (() if now.isolated else tuple(_attached)) if scope.holds()), *now.scopes]


def wiring_of(scopes: Iterable[Scope], model: nn.Module) -> Wiring:
    """A hook that holds twice through the same context, as when it is both attached and passed, fires once."""
    wiring = Wiring()
    for scope in scopes:
        later = scope.wiring(model)
        new = {
            point: tuple(link for link in chain if link not in wiring.chains.get(point, ()))
            for point, chain in later.chains.items()
        }
        wiring += Wiring(later.sites, new)
    return wiring


def note_pass(scopes: Iterable[Scope], model: nn.Module, fired: Iterable[Point], longest: int) -> None:
    """Tell the scopes which of their points a pass reached, or had no need to."""
    for scope in scopes:
        chains = scope.wiring(model).chains
        if chains:
            scope.longest = max(scope.longest, longest)
            scope.in_passes |= {hook for chain in chains.values() for hook, _ in chain}
            scope.fired |= {hook for point in fired for hook, _ in chains.get(point, ())}


@contextmanager
def attached(
    pctx: PrecomputeContext, model: nn.Module, holds: Callable[[], bool] = lambda: True
) -> Iterator[PrecomputeContext]:
    """`holds` is for callers that cannot be sure of leaving the block: the hooks fire only while it says so."""
    scope = Scope(pctx, model, holds)
    with scope.wrapping():
        _attached.append(scope)
        try:
            yield pctx
        finally:
            _attached.remove(scope)
    scope.finish()


@contextmanager
def for_this_call(hooks: Hooks, model: nn.Module) -> Iterator[Scope]:
    """Hook the calls that this thread makes inside."""
    scope = Scope(as_context(hooks, model), model)
    with scope.wrapping(), changed_state(scopes=(*state.get().scopes, scope)):
        yield scope
    scope.finish()


def as_context(hooks: Hooks, model: nn.Module) -> PrecomputeContext:
    if isinstance(hooks, PrecomputeContext):
        return hooks
    return PrecomputeContext(getattr(model, "config", None), () if hooks is None else hooks)


def accept_pctx(model: nn.Module) -> None:
    """Let `forward` and `generate` take `pctx=` from now on, in the model and in each model that it holds."""
    for module in model.modules():
        if module is model or isinstance(module, PreTrainedModel):
            for method, entry in (("forward", _forward), ("generate", _generate)):
                keep_wrapped(module, method, partial(_with_pctx, module, entry))
            keep_wrapped(module, REPLICATE, partial(replicated, module))


def _with_pctx(
    model: nn.Module,
    entry: Callable[..., Any],
    call: Callable[..., Any],
    /,
    *args: Any,
    pctx: Any = None,
    **kwargs: Any,
) -> Any:
    if pctx is None:
        return call(*args, **kwargs)
    with for_this_call(pctx, model):
        return entry(model, call, *args, **kwargs)


def replicated(model: nn.Module, replicate: Callable[[], nn.Module]) -> nn.Module:
    """Wraps the method by which DataParallel copies a module, so that the copy runs with the hooks of the original."""
    if in_pass_of(model):
        raise ValueError(
            "Hooks were given a DataParallel wrapper, whose replicas run on other threads. Give them the model inside "
            "it, which is its .module."
        )
    replica = replicate()
    redirect(replica, partial(_forward_of_replica, model, state.get()))
    return replica


def _forward_of_replica(
    model: nn.Module, held: State, replica: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`held` is the state of the thread that made the replica."""
    pctx = kwargs.pop("pctx", None)
    with changed_state(**vars(held)):
        if pctx is None and (in_pass_of(replica) or not active_scopes()):
            return forward(*args, **kwargs)
        with turn_of(model), nullcontext() if pctx is None else for_this_call(pctx, model):
            return _with_hooks(model, replica, forward, args, kwargs)


def _is_text_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.main_input_name == "input_ids"


def _generate(model: nn.Module, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    prompts = first_input(args, kwargs)
    if is_split(model):
        configs = (kwargs.get("generation_config"), model.generation_config)
        if kwargs.get("max_time") or any(getattr(config, "max_time", None) for config in configs):
            raise ValueError("max_time would stop the ranks of a split model at different tokens. Use max_new_tokens.")
        keep_in_step(prompts=None if prompts is None else prompts.tolist())
    if prompts is None or state.get().history is not None:
        return generate(*args, **kwargs)
    mask = kwargs.get("attention_mask")
    mask = torch.ones(prompts.shape[:2], device=prompts.device) if mask is None else mask
    with changed_state(history=History(mask.bool(), token_ids(prompts))):
        return generate(*args, **kwargs)


@torch.compiler.disable
def _forward(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs) if in_pass_of(model) else _with_hooks(model, model, forward, args, kwargs)


def _tokenizer_of(model: nn.Module, scopes: Iterable[Scope]) -> Any:
    """The model that is called may be a part of the one that has the tokenizer."""
    owners = (model, *(scope.owner for scope in scopes if scope.wiring(model).sites))
    return next((found for owner in owners if (found := getattr(owner, "tokenizer", None)) is not None), None)


def _with_hooks(
    model: nn.Module, running: nn.Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """One call under the hooks of `model`. `running` is the module that computes: the model, or a replica of it."""
    if not (wiring := wiring_of(scopes := active_scopes(), model)).sites:
        return forward(*args, **kwargs)
    arguments, generation, has_two = by_name(forward, args, kwargs), state.get().history, has_two_stacks(model)
    # The cache and the mask of an encoder-decoder model are about different tokens. `TwoStacks` tells them apart.
    about_tokens = {"input_ids": first_input(args, kwargs)} if has_two else arguments
    tokenizer = _tokenizer_of(model, scopes)
    tokens, history = tokens_of_call(args, about_tokens, None if has_two else generation, tokenizer)
    run = Pass(running, wiring, tokens, passed={hook for scope in state.get().scopes for hook in scope.hooks})
    stacks = TwoStacks(run, generation, tokenizer) if has_two else None

    # Generation computes the last position's logits only, but a hook is promised every position of the call.
    reads_head = any(point.variable.is_after_blocks for point in wiring.sites)
    kept = kwargs.pop("logits_to_keep", 0) if reads_head else 0
    wants_tuple = reads_head and kwargs.pop("return_dict", None) is False
    with run.running():
        output = run.taps.run_body("", forward, *args, **kwargs)
        if LOSS in wiring.sites:
            run.put_loss(output, arguments.get("labels"), kwargs.get("num_items_in_batch"))
    if isinstance(kept, Tensor) or kept:
        output.logits = output.logits[:, kept if isinstance(kept, Tensor) else slice(-kept, None)]

    run.require_visits()
    note_pass(scopes, model, run.visited, max(history.columns, stacks.history.columns if stacks else 0))
    remember(stacks.history if stacks else history, (*(item for _, item in items_of(output)), *arguments.values()))
    return output.to_tuple() if wants_tuple else output
