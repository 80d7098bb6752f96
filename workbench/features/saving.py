"""Writes a dictionary as a folder that SAELens and `load_features` open."""

from __future__ import annotations  # `Features` imports this module

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.torch import save_file
from torch import Tensor

from .dictionary import Dictionary
from .formats import saelens, sparsify
from .formats.hook_names import hook_of_place
from .formats.saelens_history import OURS
from .formats.stored import Folder

if TYPE_CHECKING:
    from .variable import Features

_FORMAT_VERSION = "6.0.0"  # SAELens tells its two layouts of cfg.json apart by this
# The methods with which other libraries' objects write a folder, the best first, and our reader for each.
_WRITERS = {"save_inference_model": saelens.read, "save_model": saelens.read, "save_to_disk": sparsify.read}


def save(features: Features, folder: str | os.PathLike[str]) -> None:
    """A dictionary that was saved there before is replaced, and only once the new one is written in full."""
    folder, module = Path(folder).expanduser(), _as_dictionary(features.module)
    if (folder / saelens.OPTIONS).exists() and not (folder / saelens.WEIGHTS).exists():
        raise FileExistsError(f"{folder} holds a {saelens.OPTIONS} of something else. Save to another folder.")
    options, weights = _contents(features, module)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        save_file({name: x.cpu().contiguous().clone() for name, x in weights.items()}, Path(draft, saelens.WEIGHTS))
        Path(draft, saelens.OPTIONS).write_text(json.dumps(options, indent=2) + "\n")
        shutil.copymode(Path(draft, saelens.OPTIONS), Path(draft, saelens.WEIGHTS))  # safetensors lets no one else read
        for name in (saelens.WEIGHTS, saelens.OPTIONS):
            Path(draft, name).replace(folder / name)


def _as_dictionary(module: Any) -> Dictionary:
    if isinstance(module, Dictionary):
        return module
    method = next((name for name in _WRITERS if hasattr(module, name)), None)
    if method is None:
        raise TypeError(
            "Only dictionaries from load_features, train_features, SAELens or sparsify can be saved. A "
            f"{type(module).__name__} has code of its own, so save its state_dict() with torch."
        )
    with tempfile.TemporaryDirectory() as folder:
        getattr(module, method)(folder)
        return _WRITERS[method](Folder(Path(folder), "")).module


def _contents(features: Features, module: Dictionary) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights = {name: x.detach() for name, x in module.named_parameters()}
    has_skip, keeps_scale = module.W_skip is not None, module.normalise != "none" and not module.restores_scale
    is_transcoder = features.writes is not None or has_skip or keeps_scale
    kind = ["topk"] * (module.k is not None) + ["jumprelu"] * (module.threshold is not None)
    options: dict[str, Any] = {
        "architecture": "_".join(kind + ["skip"] * has_skip + ["transcoder"] * is_transcoder) or "standard",
        "d_in": len(module.W_enc),
        "d_sae": len(module.W_dec),
        **({"d_out": len(module.b_dec)} if is_transcoder else {}),
        **({"k": module.k} if module.k else {}),
        "dtype": str(module.W_dec.dtype).removeprefix("torch."),
        "device": "cpu",
        "apply_b_dec_to_input": module.subtracts_bias and not is_transcoder,
        "normalize_activations": module.normalise,
        "reshape_activations": "hook_z" if features.source == "attn_weighted_values" and not is_transcoder else "none",
        "metadata": module.metadata | _metadata(features, module, is_transcoder),
    }
    if is_transcoder and module.restores_scale:
        raise ValueError("SAELens has no transcoder that gives its output the scale of its input, as this one does.")
    if is_transcoder and module.subtracts_bias:
        weights["b_enc"] = weights["b_enc"] - weights["b_dec"] @ weights["W_enc"]
    if has_skip:
        weights["W_skip"] = weights["W_skip"].T
    return options, weights


def _metadata(features: Features, module: Dictionary, is_transcoder: bool) -> dict[str, Any]:
    source, layer, writes = features.source, features.layer, features.writes
    centring = {"center_writing_weights": True} if features.centre else {}
    ours = {"variable": source, "layer": layer, "writes": writes, "centre": features.centre, "name": features.name}
    return {
        "sae_lens_version": _FORMAT_VERSION,
        "hook_name": hook_of_place(source, layer),
        "hook_name_out": hook_of_place(writes or source, layer) if is_transcoder else None,
        "model_from_pretrained_kwargs": module.metadata.get("model_from_pretrained_kwargs", {}) | centring,
        OURS: ours | {"names_branch": features.names_branch},
    }
