"""The names of the tensors inside a language model, and the axes that each has."""

import difflib
from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Any, NamedTuple


class HookVariableNames(StrEnum):
    """A tensor that means the same on every architecture, in the order in which a model computes them."""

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


V = HookVariableNames

BEFORE_BLOCKS = (V.POST_TOK_EMBEDDINGS, V.POST_POS_EMBEDDINGS)
AFTER_BLOCKS = (V.POST_FINAL_LAYER_NORM, V.LOGITS, V.UNREDUCED_LOSS)
IN_BLOCKS = tuple(variable for variable in V if variable not in BEFORE_BLOCKS + AFTER_BLOCKS)
SCORES = (V.PRE_MASK_ATTN_WEIGHTS, V.POST_MASK_ATTN_WEIGHTS, V.ATTN_PROBS)
KEYS_AND_VALUES = (V.KEY_STATES, V.VALUE_STATES)
# These reach a hook as (batch, head, position, ...); all others as (batch, position, ...).
PER_HEAD = (V.QUERY_STATES, *KEYS_AND_VALUES, *SCORES, V.ATTN_WEIGHTED_VALUES)

# The axes besides batch and position.
DIMS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(V, ("hidden",)),
    **dict.fromkeys((V.QUERY_STATES, V.ATTN_WEIGHTED_VALUES), ("head", "head_dim")),
    **dict.fromkeys(KEYS_AND_VALUES, ("kv_head", "head_dim")),
    **dict.fromkeys(SCORES, ("head", "key")),
    **dict.fromkeys((V.POST_FC1, V.POST_ACT), ("neuron",)),
    V.ROUTER_LOGITS: ("expert",),
    V.LOGITS: ("vocab",),
    V.UNREDUCED_LOSS: (),
}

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
    "attn_out": V.ATTN_RESIDUAL,
    "resid_mid": V.POST_ATTN,
    "mlp_in": V.PRE_MLP,
    "pre": V.POST_FC1,
    "post": V.POST_ACT,
    "mlp_out": V.MLP_RESIDUAL,
    "resid_post": V.POST_MLP,
}


class Point(NamedTuple):
    """One variable at one layer. `layer` is None outside the blocks, and where the variable is a module path."""

    variable: str
    layer: int | None = None

    def __str__(self) -> str:
        return str(self.variable) if self.layer is None else f"{self.variable} at layer {self.layer}"


def named(name: str) -> V | None:
    """The variable with this name, in either letter case, if there is one."""
    return V.__members__.get(name.upper())


def unknown_variable(name: str, module_paths: Iterable[str]) -> ValueError:
    """The error for a name that is neither a variable nor a module of the model."""
    ours = TRANSFORMER_LENS.get(name.rpartition(".")[2].removeprefix("hook_"))
    if ours is not None:
        return ValueError(f"Unknown variable {name!r}: that is TransformerLens's name. Did you mean '{ours}'?")
    candidates = {known: known for known in (*V, *module_paths)} | TRANSFORMER_LENS
    guesses = dict.fromkeys(f"'{candidates[match]}'" for match in difflib.get_close_matches(name, candidates))
    advice = f"Did you mean {' or '.join(guesses)}?" if guesses else f"The variables are {', '.join(V)}."
    return ValueError(f"Unknown variable {name!r}: the model has no module at that path either. {advice}")


def variable_name(variable: Any) -> str:
    if not isinstance(variable, str):
        raise TypeError(f"A variable is a name such as 'post_mlp', or a module's path; got {variable!r}.")
    return named(variable) or variable
