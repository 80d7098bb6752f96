"""Reads SAELens's folders. Since its version 6 the place is under "metadata", and before that beside the rest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...variables.names import V
from ..dictionary import Dictionary
from .hook_names import hook_of_place, place_of_hook, place_of_module
from .saelens_history import OURS, corrections, input_scale, is_centred, rewrites_weights
from .stored import Folder, Place, Stored, chosen, require_known, require_sizes, require_weights

OPTIONS, WEIGHTS = "cfg.json", "sae_weights.safetensors"

_TRANSCODERS = [f"{kind}{skip}transcoder" for kind in ("", "topk_", "jumprelu_") for skip in ("", "skip_")]
_RENAMED = {"hook_point": "hook_name", "hook_point_head_index": "hook_head_index", "activation_fn_str": "activation_fn"}
_READ = """
    architecture d_in d_sae d_out k apply_b_dec_to_input normalize_activations reshape_activations activation_fn
    activation_fn_kwargs rescale_acts_by_decoder_norm finetuning_scaling_factor metadata
""".split()  # noqa: SIM905
_METADATA = """
    model_name model_class_name model_from_pretrained_kwargs hook_name hook_name_out hook_head_index hook_head_index_out
    hf_hook_name hf_hook_name_out prepend_bos exclude_special_tokens neuronpedia_id context_size seqpos_slice
    dataset_path sae_lens_version sae_lens_training_version
""".split()  # noqa: SIM905
# Checkpoints also hold the settings of their training, on which no value depends.
_OF_TRAINING = """
    act_store_device adam_beta1 adam_beta2 autocast autocast_lm aux_loss_coefficient b_dec_init_method
    cached_activations_path checkpoint_path compile_llm compile_sae dataset_trust_remote_code
    dead_feature_estimation_method dead_feature_threshold dead_feature_window decoder_heuristic_init
    decoder_heuristic_init_norm decoder_init_norm decoder_orthogonal_init device dtype eval_batch_size_prompts
    eval_every_n_wandb_logs expansion_factor feature_reinit_scale feature_sampling_method feature_sampling_window
    finetuning_method finetuning_tokens from_pretrained_path hook_eval hook_layer hook_point_eval hook_point_layer
    init_encoder_as_decoder_transpose is_dataset_tokenized jumprelu_bandwidth jumprelu_init_threshold
    jumprelu_sparsity_loss_mode jumprelu_ste_to_input jumprelu_tanh_scale l0_coefficient l0_warm_up_steps l1_coefficient
    l1_warm_up_steps llm_compilation_mode log_activations_store_to_wandb log_optimizer_state_to_wandb log_to_wandb
    lp_norm lr lr_decay_steps lr_end lr_scheduler_name lr_warm_up_steps model_kwargs mse_loss_normalization
    n_batches_in_buffer n_checkpoints n_eval_batches n_restart_cycles noise_scale normalize_sae_decoder
    pre_act_loss_coefficient resample_batches resume run_name sae_compilation_mode
    scale_sparsity_penalty_by_decoder_norm seed store_batch_size store_batch_size_prompts streaming target_l0
    tokens_per_buffer total_training_tokens train_batch_size train_batch_size_tokens training_tokens
    use_cached_activations use_ghost_grads use_sparse_activations verbose wandb_entity wandb_id wandb_log_frequency
    wandb_project
""".split()  # noqa: SIM905

# TransformerLens's changes of a model's weights besides centring, and the variables whose values they change.
_REWRITES = {
    "fold_ln": (V.PRE_ATTN, V.PRE_MLP),
    "fold_value_biases": (V.ATTN_WEIGHTED_VALUES,),
    "refactor_factored_attn_matrices": (V.ATTN_WEIGHTED_VALUES,),
}


def read(folder: Folder) -> Stored:
    written = folder.options(OPTIONS)
    options = {_RENAMED.get(key, key): value for key, value in written.items()}
    options |= corrections(folder)
    if "metadata" not in written:
        options.setdefault("prepend_bos", True)
    if "hook_point" in written and not options.get("sae_lens_training_version"):  # the first versions wrote no number
        options["sae_lens_training_version"] = "0.0.0"
    chosen(options, "architecture", "standard", "gated", "jumprelu", "topk", *_TRANSCODERS)
    require_known(options, {*_READ, *_METADATA, *_OF_TRAINING})
    metadata = (options.get("metadata") or {}) | {key: options[key] for key in _METADATA if key in options}
    is_transcoder = options.get("architecture") in _TRANSCODERS
    module = _module(options, folder.weights(WEIGHTS), is_transcoder)
    module.metadata = _of_origin(metadata)
    if (ours := metadata.get(OURS)) and hook_of_place(ours["variable"], ours["layer"]) == metadata.get("hook_name"):
        place = Place(ours["variable"], ours["layer"], ours["writes"], names_branch=ours.get("names_branch", False))
        return Stored(module, place, place.writes is not None, is_centred(metadata), name=ours["name"])
    return Stored(module, _place(metadata), is_transcoder, is_centred(metadata), input_scale(options, folder))


def _of_origin(metadata: dict[str, Any]) -> dict[str, Any]:
    """Without what saving writes anew, so that a dictionary is the same after it is saved and loaded."""
    kept = {
        key: x for key, x in metadata.items() if key not in (OURS, "sae_lens_version", "hook_name", "hook_name_out")
    }
    loading = dict(kept.pop("model_from_pretrained_kwargs", None) or {})
    loading.pop("center_writing_weights", None)
    return kept | ({"model_from_pretrained_kwargs": loading} if loading else {})


def _module(options: dict[str, Any], weights: dict[str, Tensor], is_transcoder: bool) -> Dictionary:
    kind = options.get("architecture") or "standard"
    chosen(options, "reshape_activations", "none", "hook_z")
    per_token = ("constant_norm_rescale", "layer_norm")
    normalise: Any = chosen(
        options, "normalize_activations", "none", "expected_average_only_in", *per_token, False, True
    )
    k = _k(options, kind)
    # Early versions kept a factor on each direction, which only fine-tuning changed.
    factors = [weights.pop(name) for name in ("scaling_factor", "finetuning_scaling_factor") if name in weights]
    if "log_threshold" in weights:
        weights["threshold"] = weights.pop("log_threshold").exp()
    if kind == "gated":
        weights = _ungated(weights)
    extras = ["threshold"] * kind.startswith(("gated", "jumprelu")) + ["W_skip"] * ("skip" in kind)
    require_weights(weights, ["W_enc", "b_enc", "W_dec", "b_dec", *extras])
    if "W_skip" in weights:
        weights["W_skip"] = weights["W_skip"].T
    module = Dictionary(
        **weights,
        k=k,
        subtracts_bias=not is_transcoder and chosen(options, "apply_b_dec_to_input", True, False),
        normalise=normalise if normalise in per_token else "none",
        restores_scale=not is_transcoder,
    )
    require_sizes(module, options.get("d_in"), options.get("d_sae"))
    for factor in factors:
        module.W_dec.mul_(factor[:, None])
    if options.get("rescale_acts_by_decoder_norm"):
        lengths = module.W_dec.norm(dim=-1)
        module.W_enc.mul_(lengths)
        module.b_enc.mul_(lengths)
        module.W_dec.div_(torch.where(lengths == 0, 1.0, lengths)[:, None])
    return module


def _k(options: dict[str, Any], kind: str) -> int | None:
    """Older files call a top-k dictionary "standard", and name its activation function apart."""
    arguments = options.get("activation_fn_kwargs") or {}
    require_known(arguments, ("k", "signed"))
    chosen(arguments, "signed", False)
    is_topk = chosen(options, "activation_fn", "relu", "topk") == "topk" or kind.startswith("topk")
    k = options.get("k", arguments.get("k"))
    if is_topk != (k is not None):
        raise ValueError(f"Its options disagree on whether it is top-k: the architecture is {kind!r}, and k is {k}.")
    return k


def _ungated(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gate and magnitude read one direction, so the gate opens exactly where the magnitude passes a threshold."""
    require_weights(weights, ("W_enc", "W_dec", "b_dec", "b_gate", "b_mag", "r_mag"))
    gain, bias, gate = weights.pop("r_mag").exp(), weights.pop("b_mag"), weights.pop("b_gate")
    return weights | {"W_enc": weights["W_enc"] * gain, "b_enc": bias, "threshold": bias - gain * gate}


def _place(metadata: dict[str, Any]) -> Place:
    if not (hook := metadata.get("hook_name")):
        return Place()
    place = _place_of(hook)
    if (head := metadata.get("hook_head_index")) is not None:
        raise ValueError(f"It reads head {head} alone (hook_head_index), and no variable holds only one head.")
    for option, changed in _REWRITES.items():
        if rewrites_weights(metadata, option) and place.variable in changed:
            doubt = f"It was trained under TransformerLens's {option}, which changes most models' {place.variable}."
            place = replace(place, variable=None, doubt=doubt)
    written = _place_of(metadata.get("hook_name_out") or "")
    if written.variable and written.layer != place.layer:
        raise ValueError(f"It reads {hook} and writes {metadata['hook_name_out']}, but both must be in one layer.")
    return replace(place, writes=written.variable)


def _place_of(name: str) -> Place:
    """SAELens also trains on transformers' own models, and then names a module."""
    return place_of_hook(name) if "hook_" in name else place_of_module(name)
