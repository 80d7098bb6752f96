"""The names of the tensors inside a language model, and the axes that each has."""

import difflib
from collections.abc import Iterable
from enum import ReprEnum, auto
from functools import cached_property
from typing import Any

from .variable import Layers, ModulePath, Places, Point, Variable


class HookVariableNames(Variable, ReprEnum):
    """The variables that mean the same tensor on every architecture, in the order in which a model computes them.

    Each member is its name in lower case, and either may be given. docs/variables.md says what they mean.

    Examples
    --------
    >>> wb.HookVariableNames.POST_MLP == "post_mlp"
    True
    >>> wb.HookVariableNames.ATTN_PROBS.dims
    ('head', 'key')
    """

    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name.lower()

    POST_TOK_EMBEDDINGS = auto()
    POST_POS_EMBEDDINGS = auto()
    PRE_BLOCK = auto()
    PRE_ATTN = auto()
    QUERY_STATES = auto()
    KEY_STATES = auto()
    VALUE_STATES = auto()
    PRE_MASK_ATTN_WEIGHTS = auto()
    POST_MASK_ATTN_WEIGHTS = auto()
    ATTN_PROBS = auto()
    ATTN_WEIGHTED_VALUES = auto()
    HEAD_OUTPUT = auto()
    ATTN_RESIDUAL = auto()
    POST_ATTN = auto()
    PRE_MLP = auto()
    POST_FC1 = auto()
    POST_ACT = auto()
    ROUTER_LOGITS = auto()
    MLP_RESIDUAL = auto()
    POST_MLP = auto()
    POST_FINAL_LAYER_NORM = auto()
    LOGITS = auto()
    UNREDUCED_LOSS = auto()

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return _DIMS.get(self, ("hidden",))

    @cached_property
    def is_in_blocks(self) -> bool:
        return not self.is_after_blocks and self not in (V.POST_TOK_EMBEDDINGS, V.POST_POS_EMBEDDINGS)

    @cached_property
    def is_after_blocks(self) -> bool:
        return self in (V.POST_FINAL_LAYER_NORM, V.LOGITS, V.UNREDUCED_LOSS)

    @property
    def looks_ahead(self) -> int:
        return int(self is V.UNREDUCED_LOSS)

    @property
    def past_end(self) -> float:
        return 0.0 if self is V.ATTN_PROBS else float("nan")

    def sites(self, places: Places, layers: Layers) -> dict[Point, Any]:
        return places.of_name(self, layers)


V = HookVariableNames

SCORES = (V.PRE_MASK_ATTN_WEIGHTS, V.POST_MASK_ATTN_WEIGHTS, V.ATTN_PROBS)
KEYS_AND_VALUES = (V.KEY_STATES, V.VALUE_STATES)
_DIMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((V.QUERY_STATES, V.ATTN_WEIGHTED_VALUES), ("head", "head_dim")),
    **dict.fromkeys(KEYS_AND_VALUES, ("kv_head", "head_dim")),
    **dict.fromkeys(SCORES, ("head", "key")),
    **dict.fromkeys((V.POST_FC1, V.POST_ACT), ("neuron",)),
    V.HEAD_OUTPUT: ("head", "hidden"),
    V.ROUTER_LOGITS: ("expert",),
    V.LOGITS: ("vocab",),
    V.UNREDUCED_LOSS: (),
}
# For the code that finds them in a trace. No model computes `head_output`, so it is not there.
IN_BLOCKS: tuple[V, ...] = tuple(variable for variable in V if variable.is_in_blocks and variable != V.HEAD_OUTPUT)
PER_HEAD = tuple(variable for variable in IN_BLOCKS if variable.has_heads)

TRANSFORMER_LENS = {
    "embed": V.POST_TOK_EMBEDDINGS,
    "resid_pre": V.PRE_BLOCK,
    "attn_in": V.PRE_ATTN,
    "q": V.QUERY_STATES,
    "rot_q": V.QUERY_STATES,
    "k": V.KEY_STATES,
    "rot_k": V.KEY_STATES,
    "v": V.VALUE_STATES,
    "attn_scores": V.POST_MASK_ATTN_WEIGHTS,
    "pattern": V.ATTN_PROBS,
    "z": V.ATTN_WEIGHTED_VALUES,
    "result": V.HEAD_OUTPUT,
    "attn_out": V.ATTN_RESIDUAL,
    "resid_mid": V.POST_ATTN,
    "mlp_in": V.PRE_MLP,
    "pre": V.POST_FC1,
    "post": V.POST_ACT,
    "mlp_out": V.MLP_RESIDUAL,
    "resid_post": V.POST_MLP,
}


def unknown_variable(name: str, module_paths: Iterable[str]) -> ValueError:
    """The error for a name that is neither a variable nor a module of the model."""
    ours = TRANSFORMER_LENS.get(name.rpartition(".")[2].removeprefix("hook_"))
    if ours is not None:
        return ValueError(f"Unknown variable {name!r}: that is TransformerLens's name. Did you mean '{ours}'?")
    candidates = {known: known for known in (*V, *module_paths)} | TRANSFORMER_LENS
    guesses = dict.fromkeys(f"'{candidates[match]}'" for match in difflib.get_close_matches(name, candidates))
    advice = f"Did you mean {' or '.join(guesses)}?" if guesses else f"The variables are {', '.join(V)}."
    return ValueError(f"Unknown variable {name!r}: the model has no module at that path either. {advice}")


def as_variable(given: Any) -> Variable:
    """A variable's name, in either letter case, or else a module's path."""
    if not isinstance(given, str):
        remedy = " Make a dictionary a variable with wb.Features(module, variable, layer)." * hasattr(given, "decode")
        raise TypeError(f"A variable is a name such as 'post_mlp', or a module's path; got {given!r}.{remedy}")
    return given if isinstance(given, Variable) else V.__members__.get(given.upper()) or ModulePath(given)
