"""Have SAELens and sparsify write tiny dictionaries, and the values that they compute for them.

Run it with the peers' Python (benchmarks/peers.txt) and SPARSIFY_DISABLE_TRITON=1. With folders as arguments, it
instead prints SAELens's features and reconstructions for each, on the same inputs, as JSON.

Gemma Scope has no package that writes its files. They are written here, and their values come from SAELens's loaders.
"""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import sae_lens
import sparsify
import torch
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.saes.sae import SAEMetadata
from safetensors.torch import save_file

ROOT = Path(__file__).parents[1] / "fixtures" / "dictionaries"
HIDDEN, WIDTH = 6, 10
X = 3 * torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0)) + 1
STREAM = {"hook_name": "blocks.1.hook_resid_post"}
MLP = {"hook_name": "blocks.1.mlp.hook_in", "hook_name_out": "blocks.1.hook_mlp_out"}
TRANSCODER = {"d_out": HIDDEN, "apply_b_dec_to_input": False}
SAELENS = {
    "relu": ("StandardSAE", {}),
    "relu_plain_input": ("StandardSAE", {"apply_b_dec_to_input": False}),
    "relu_constant_norm": ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
    "gated": ("GatedSAE", {}),
    "jumprelu": ("JumpReLUSAE", {}),
    "topk": ("TopKSAE", {"k": 3}),
    "topk_layer_norm": ("TopKSAE", {"k": 3, "normalize_activations": "layer_norm"}),
    "topk_checkpoint": ("TopKTrainingSAE", {"k": 3}),
    "jumprelu_checkpoint": ("JumpReLUTrainingSAE", {}),
    "transcoder": ("Transcoder", TRANSCODER | {"normalize_activations": "layer_norm"}),
    "topk_skip_transcoder": ("TopKSkipTranscoder", TRANSCODER | {"k": 3}),
    "jumprelu_transcoder": ("JumpReLUTranscoder", TRANSCODER),
}
SPARSIFY = {"layers.1": {}, "layers.1.mlp": {"transcode": True, "skip_connection": True}}
# The layout of cfg.json before SAELens 6, which today's SAELens still reads.
OLD_TOPK = {
    "architecture": "standard",
    "activation_fn_str": "topk",
    "activation_fn_kwargs": {"k": 3},
    "d_in": HIDDEN,
    "d_sae": WIDTH,
    "dtype": "torch.float32",
    "hook_layer": 1,
    "normalize_activations": "none",
    "sae_lens_training_version": "3.23.4",
    **STREAM,
}
GEMMA_SCOPE = {
    "gemma-scope-2b-pt-res/layer_1/width_16k": loaders.gemma_2_sae_huggingface_loader,
    "gemma-scope-2-1b-pt/transcoder/layer_1_affine": loaders.gemma_3_sae_huggingface_loader,
}


def randomised(module):
    for weight in module.parameters():
        weight.data = torch.randn_like(weight)
    return module.eval()


def values_of(sae):
    x = X.unflatten(-1, (2, -1)) if sae.cfg.reshape_activations == "hook_z" else X
    return {"features": sae.encode(x), "reconstruction": sae(x).flatten(1)}


def with_saelens():
    for name, (kind, options) in SAELENS.items():
        metadata = SAEMetadata(**(MLP if "transcoder" in name else STREAM))
        config = getattr(sae_lens, f"{kind}Config")(d_in=HIDDEN, d_sae=WIDTH, metadata=metadata, **options)
        sae = randomised(getattr(sae_lens, kind)(config))
        if name == "jumprelu_checkpoint":  # only in training would a threshold below zero let negative values pass
            sae.threshold.abs_()
        sae.save_model(ROOT / name)
        yield name, values_of(sae)
    shutil.copytree(ROOT / "relu", ROOT / "topk_old")
    (ROOT / "topk_old/cfg.json").write_text(json.dumps(OLD_TOPK))
    yield "topk_old", values_of(sae_lens.SAE.load_from_disk(ROOT / "topk_old"))


def with_sparsify():
    for name, options in SPARSIFY.items():
        coder = randomised(sparsify.SparseCoder(HIDDEN, sparsify.SparseCoderConfig(num_latents=WIDTH, k=3, **options)))
        coder.save_to_disk(ROOT / name)
        out = coder(X)
        features = torch.zeros(len(X), WIDTH).scatter(1, out.latent_indices, out.latent_acts)
        yield name, {"features": features, "reconstruction": out.sae_out}


def with_gemma_scope():
    shapes = {"w_enc": (HIDDEN, WIDTH), "w_dec": (WIDTH, HIDDEN), "b_enc": WIDTH, "b_dec": HIDDEN, "threshold": WIDTH}
    for name, loader in GEMMA_SCOPE.items():
        (folder := ROOT / name).mkdir(parents=True)
        weights = {key: torch.randn(shape) for key, shape in shapes.items()}
        if "transcoder" in name:
            save_file(weights | {"affine_skip_connection": torch.randn(HIDDEN, HIDDEN)}, folder / "params.safetensors")
            points = {
                f"hf_hook_point_{end}": f"model.layers.1.{side}_feedforward_layernorm.output"
                for end, side in (("in", "pre"), ("out", "post"))
            }
            rest = {"architecture": "jump_relu", "type": "transcoder", "affine_connection": True, "model_name": "gemma"}
            (folder / "config.json").write_text(json.dumps(points | rest | {"width": WIDTH, "l0": 3}))
        else:
            np.savez(folder / "params.npz", **{key.replace("w_", "W_"): x.numpy() for key, x in weights.items()})

        def download(repo_id, filename, folder=folder, **_):
            return folder / Path(filename).name

        with mock.patch.multiple(loaders, hf_hub_download=download, get_safetensors_tensor_shapes=lambda *_: shapes):
            options, state, _ = loader(*name.split("/", 1), cfg_overrides={"d_in": HIDDEN, "d_sae": WIDTH})
        sae = sae_lens.SAE.from_dict(loaders.handle_config_defaulting(options))
        sae.load_state_dict(state)
        yield name, values_of(sae)


@torch.no_grad()
def main(folders):
    if folders:
        found = [values_of(sae_lens.SAE.load_from_disk(folder)) for folder in folders]
        print(json.dumps([{key: x.tolist() for key, x in values.items()} for values in found]))
        return
    shutil.rmtree(ROOT, ignore_errors=True)
    torch.manual_seed(0)
    found = dict([*with_saelens(), *with_sparsify(), *with_gemma_scope()])
    flat = {f"{name}:{key}": x.contiguous() for name, values in found.items() for key, x in values.items()}
    save_file(flat | {"x": X}, ROOT / "values.safetensors")


if __name__ == "__main__":
    main(sys.argv[1:])
