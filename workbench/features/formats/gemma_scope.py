"""Reads Gemma Scope's JumpReLU dictionaries. The first release names the place in its paths, the second in a file."""

import math
import re
from dataclasses import replace

from ...variables.names import V
from ..dictionary import Dictionary
from .stored import Folder, Place, Stored, chosen, require_known, require_weights

FIRST_WEIGHTS = "params.npz"
OPTIONS, WEIGHTS = "config.json", "params.safetensors"

_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec", "affine_skip_connection": "W_skip"}
_ALWAYS = ("W_enc", "b_enc", "W_dec", "b_dec", "threshold")
_IN_REPOSITORY = {"res": V.POST_MLP, "mlp": V.MLP_RESIDUAL, "att": V.ATTN_WEIGHTED_VALUES, "transcoders": V.POST_ATTN}
_IN_BLOCK = {
    "output": V.POST_MLP,
    "self_attn.o_proj.input": V.ATTN_WEIGHTED_VALUES,
    "pre_feedforward_layernorm.output": V.PRE_MLP,
    "post_feedforward_layernorm.output": V.MLP_RESIDUAL,
}


def read_first(folder: Folder) -> Stored:
    weights = {_NAMES.get(name, name): x for name, x in folder.weights(FIRST_WEIGHTS).items()}
    require_weights(weights, _ALWAYS)
    kinds = re.findall(rf"gemma-scope-\w+-(?:pt|it)-({'|'.join(_IN_REPOSITORY)})\b", folder.label)
    layers = re.findall(r"/layer_(\d+)(?=/|$)", folder.label)
    doubt = "Only the name of Gemma Scope's repository says where its dictionary belongs, and this path lacks it."
    place = Place(_IN_REPOSITORY[kinds[-1]] if kinds else None, int(layers[-1]) if layers else None, doubt=doubt)
    if place.variable == V.POST_ATTN:
        # A transcoder reads the MLP's input without the norm's gain, which is the stream before it at a fixed length.
        module = Dictionary(**weights, normalise="constant_norm_rescale", restores_scale=False)  # type: ignore[arg-type]
        return Stored(module, replace(place, writes=V.MLP_RESIDUAL), is_transcoder=True)
    module = Dictionary(**weights)  # type: ignore[arg-type]
    if kinds and not layers and "/embedding/" in folder.label:
        module.scale_input(
            1 / math.sqrt(len(module.W_enc))
        )  # it was trained on the embeddings before Gemma scales them
        place = Place(V.POST_TOK_EMBEDDINGS)
    return Stored(module, place)


def read(folder: Folder) -> Stored:
    options = folder.options(OPTIONS) if (folder.path / OPTIONS).exists() else {}
    points = ("hf_hook_point_in", "hf_hook_point_out")
    require_known(options, (*points, "architecture", "type", "affine_connection", "model_name", "width", "l0"))
    chosen(options, "architecture", "jump_relu")
    is_transcoder = chosen(options, "type", "sae", "transcoder") == "transcoder" or (
        not options and "/transcoder" in folder.label
    )
    weights = {_NAMES.get(name, name): x for name, x in folder.weights(WEIGHTS).items()}
    require_weights(weights, [*_ALWAYS, *["W_skip"] * options.get("affine_connection", "W_skip" in weights)])
    module = Dictionary(**weights)  # type: ignore[arg-type]
    module.metadata = {"model_name": options.get("model_name")}
    source, target = (_place_of(options[point]) if options.get(point) else Place() for point in points)
    return Stored(module, replace(source, writes=target.variable), is_transcoder)


def _place_of(point: str) -> Place:
    doubt = f"No variable is known to be the tensor at {point!r}."
    found = re.fullmatch(r"(?:\w+\.)*layers\.(\d+)\.(.+)", point)
    return Place(_IN_BLOCK.get(found[2]), int(found[1]), doubt=doubt) if found else Place(doubt=doubt)
