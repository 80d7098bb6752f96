"""What SAELens did to the activations in training, which its files leave unsaid or say wrongly in some versions."""

import re
from collections.abc import Mapping
from typing import Any

from ...variables.names import V
from .hook_names import place_of_hook
from .stored import Folder

SCALER = "activation_scaler.json"  # in a checkpoint, since version 6
OURS = "workbench"  # under this key of the metadata, a folder that we wrote names its place in our own words

_CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
# What SAELens's list of published dictionaries adds to these repositories' own files.
_CORRECTIONS: dict[str, dict[str, Any]] = {
    "GPT2-Small-SAEs-Reformatted": _CENTRED,
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8": _CENTRED,
    "gpt2-small-mlp-out-saes": _CENTRED,
    "Mistral-7B-Residual-Stream-SAEs": {"normalize_activations": "constant_norm_rescale"},
}
# The same list has the input scales of these folders.
_SCALES = {
    "gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255,
    "sae_group_gpt2_blocks.0.hook_mlp_out_24576:v1": 1.049317316132615,
    "sae_group_gpt2_blocks.1.hook_mlp_out_24576:v0": 2.3693984005104283,
    "sae_group_gpt2_blocks.2.hook_mlp_out_24576:v0": 1.6411934982190302,
    "sae_group_gpt2_blocks.3.hook_mlp_out_24576:v0": 1.8958522157897557,
    "sae_group_gpt2_blocks.4.hook_mlp_out_24576:v0": 1.81673478700627,
    "sae_group_gpt2_blocks.5.hook_mlp_out_24576:v0": 1.550234472245924,
    "sae_group_gpt2_blocks.6.hook_mlp_out_24576:v0": 1.3237742807210804,
    "sae_group_gpt2_blocks.7.hook_mlp_out_24576:v0": 1.1042905114723296,
    "sae_group_gpt2_blocks.8.hook_mlp_out_24576:v1": 0.9123762783479742,
    "sae_group_gpt2_blocks.9.hook_mlp_out_24576:v0": 0.6955335635232373,
    "sae_group_gpt2_blocks.10.hook_mlp_out_24576:v0": 0.3619728926727644,
    "sae_group_gpt2_blocks.11.hook_mlp_out_24576:v2": 0.2851548652550073,
}
_FOLDS_SCALE_SINCE, _LEAVES_WEIGHTS_SINCE = (3, 12, 4), (3, 19, 2)
_IN_STREAM = (V.POST_TOK_EMBEDDINGS, V.PRE_BLOCK, V.ATTN_RESIDUAL, V.POST_ATTN, V.MLP_RESIDUAL, V.POST_MLP)
# TransformerLens does not centre a model with RMS norms, even if it is told to.
_HAS_RMS_NORMS = re.compile(r"llama|gemma|mi[sx]tral|qwen|phi-?[34]|smollm|olmo-?[23e]|gpt-oss|\b(yi|t5)-", re.I)


def corrections(folder: Folder) -> dict[str, Any]:
    return next((added for name, added in _CORRECTIONS.items() if name in folder.label), {})


def rewrites_weights(metadata: Mapping[str, Any], option: str) -> bool:
    """Whether TransformerLens was given an option such as "fold_ln". Early versions left all but one of them on."""
    version = _training_version(metadata)
    is_early = version is not None and version < _LEAVES_WEIGHTS_SINCE
    is_default = is_early and metadata.get("model_class_name") in (None, "HookedTransformer")
    given = metadata.get("model_from_pretrained_kwargs") or {}
    return bool(given.get(option, is_default and option != "refactor_factored_attn_matrices"))


def is_centred(metadata: Mapping[str, Any]) -> bool:
    """Whether each token that it was trained on had a mean of zero."""
    if ours := metadata.get(OURS):
        return bool(ours["centre"])
    return (
        rewrites_weights(metadata, "center_writing_weights")
        and place_of_hook(metadata.get("hook_name") or "").variable in (None, *_IN_STREAM)
        and not _HAS_RMS_NORMS.search(metadata.get("model_name") or "")
    )


def metadata_of(module: Any) -> dict[str, Any]:
    """That of one of SAELens's own objects, and nothing for any other."""
    options = getattr(module, "cfg", None)
    holder = getattr(options, "metadata", options)
    return dict(vars(holder)) if hasattr(holder, "sae_lens_training_version") else {}


def input_scale(options: Mapping[str, Any], folder: Folder) -> float | None:
    """The factor on the activations in training, as far as the weights do not include it. None if it is lost."""
    if options.get("normalize_activations") not in (True, "expected_average_only_in"):
        return 1.0
    if (folder.path / SCALER).exists():
        return folder.options(SCALER).get("scaling_factor") or 1.0
    # Until version 6, the end of a training put the factor into the weights, and still wrote the option beside them.
    if re.fullmatch(r"final_\d+", folder.path.name) and (_training_version(options) or ()) >= _FOLDS_SCALE_SINCE:
        return 1.0
    return _SCALES.get(folder.path.name)


def _training_version(metadata: Mapping[str, Any]) -> tuple[int, ...] | None:
    """A dictionary that was converted from another library has none."""
    return tuple(map(int, re.findall(r"\d+", str(metadata.get("sae_lens_training_version")))[:3])) or None
