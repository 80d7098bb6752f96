"""The names that other libraries give to places in a model, and our variables for them."""

import re

from ...variables.names import V
from .stored import Place

# The first name of each variable is the one that we write.
_IN_BLOCK = {
    "hook_resid_pre": V.PRE_BLOCK,
    "hook_in": V.PRE_BLOCK,
    "attn.hook_in": V.PRE_ATTN,
    "attn.hook_z": V.ATTN_WEIGHTED_VALUES,
    "hook_attn_out": V.ATTN_RESIDUAL,
    "hook_resid_mid": V.POST_ATTN,
    "hook_mlp_in": V.POST_ATTN,  # it lies before the MLP's norm
    "mlp.hook_in": V.PRE_MLP,
    "mlp.hook_pre": V.POST_FC1,
    "mlp.hook_post": V.POST_ACT,
    "hook_mlp_out": V.MLP_RESIDUAL,
    "hook_resid_post": V.POST_MLP,
    "hook_out": V.POST_MLP,
}
_EMBEDDINGS = ("hook_embed", "embed.hook_out")
_EMBEDDING_MODULES = ("embed_tokens", "embed_in", "wte", "word_embeddings")
# What a block, or a module directly in it, is given and returns.
_MODULES = {
    "": (V.PRE_BLOCK, V.POST_MLP),
    "mlp": (V.PRE_MLP, V.MLP_RESIDUAL),
    **dict.fromkeys(("attn", "self_attn", "attention"), (V.PRE_ATTN, V.ATTN_RESIDUAL)),
}


def place_of_hook(name: str) -> Place:
    """For a name of TransformerLens's, such as "blocks.6.hook_resid_post"."""
    if name in _EMBEDDINGS:
        return Place(V.POST_TOK_EMBEDDINGS)
    doubt = f"No variable is known to be the tensor at {name!r}."
    if name.endswith("hook_normalized"):
        doubt += " That lies inside a norm, before its gain, whereas 'pre_attn' and 'pre_mlp' come after the gain."
    if not (found := re.fullmatch(r"blocks\.(\d+)\.(.+)", name)):
        return Place(doubt=doubt)
    return Place(_IN_BLOCK.get(found[2]), int(found[1]), doubt=doubt)


def hook_of_place(variable: str, layer: int | None) -> str | None:
    """TransformerLens's name, if it has one."""
    if variable == V.POST_TOK_EMBEDDINGS:
        return _EMBEDDINGS[0]
    if layer is None or layer < 0:
        return None
    return next((f"blocks.{layer}.{hook}" for hook, ours in _IN_BLOCK.items() if ours == variable), None)


def place_of_module(path: str, is_transcoder: bool = False) -> Place:
    """For the output of a module such as "layers.6.mlp", or for a transcoder from its input to its output."""
    if path.rpartition(".")[2] in _EMBEDDING_MODULES:
        return Place(V.POST_TOK_EMBEDDINGS)
    doubt = f"No variable is known to be the output of a module called {path!r}."
    if not (found := re.fullmatch(r"(?:\w+\.)*(?:layers|h|blocks)[._](\d+)(?:\.(.+))?", path)):
        return Place(doubt=doubt)
    given, returned = _MODULES.get(found[2] or "", (None, None))
    read, written = (given, returned) if is_transcoder else (returned, None)
    return Place(read, int(found[1]), written, doubt, names_branch=bool(found[2]))
