"""The fixtures, and the values expected of them, come from the real packages through make_fixtures.py."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.features.dictionary import Dictionary

ROOT = Path(__file__).parents[1] / "fixtures" / "dictionaries"
VALUES = load_file(ROOT / "values.safetensors")
X, NAMES = VALUES["x"], sorted({key.partition(":")[0] for key in VALUES} - {"x"})
GEMMA = "gemma-scope-2b-pt-res/layer_1/width_16k"


def assert_values(sae, name):
    torch.testing.assert_close(sae.encode(X), VALUES[f"{name}:features"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(sae.reconstruct(X), VALUES[f"{name}:reconstruction"], rtol=1e-4, atol=1e-4)


@pytest.fixture
def altered(tmp_path):
    def copy(name, to="copy", metadata=None, without=(), **options):
        folder = shutil.copytree(ROOT / name, tmp_path / to)
        for file in folder.glob("c*.json"):
            found = {key: x for key, x in json.loads(file.read_text()).items() if key not in without} | options
            file.write_text(json.dumps(found | ({"metadata": found["metadata"] | metadata} if metadata else {})))
        return folder

    return copy


@pytest.mark.parametrize("name", NAMES)
def test_values_and_place_are_the_packages_own_and_outlast_saving(name, tmp_path):
    sae, is_transcoder = wb.load_features(ROOT / name), "transcoder" in name or name.endswith("mlp")
    assert_values(sae, name)
    assert (sae.source, sae.writes) == (("pre_mlp", "mlp_residual") if is_transcoder else ("post_mlp", None))
    assert (sae.layer, sae.centre) == (1, False)
    sae.save(tmp_path)
    assert_values(again := wb.load_features(tmp_path), name)
    assert again.fingerprint() == sae.fingerprint()


@pytest.mark.skipif("WORKBENCH_PEERS" not in os.environ, reason="needs the peers' Python, which has SAELens")
def test_saelens_opens_what_we_save(tmp_path):
    acts = wb.capture(
        tiny_model("gpt2", n_embd=6, n_head=2), random_ids(8, 16), ["pre_mlp", "mlp_residual"], layers=[1]
    )
    ours = [wb.load_features(ROOT / name) for name in NAMES]
    ours += [wb.train_features(acts, "pre_mlp", width=12, k=3, steps=9, writes=to) for to in (None, "mlp_residual")]
    ours += [wb.Features(Dictionary.random(6, 9), place, 0) for place in ("attn_weighted_values", "query_states")]
    for number, sae in enumerate(ours):
        sae.save(tmp_path / str(number))
    command = [os.environ["WORKBENCH_PEERS"], Path(__file__).with_name("make_fixtures.py")]
    printed = subprocess.check_output(command + [tmp_path / str(number) for number in range(len(ours))])
    for sae, theirs in zip(ours, json.loads(printed.splitlines()[-1]), strict=True):
        torch.testing.assert_close(sae.encode(X), torch.tensor(theirs["features"]), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(sae.reconstruct(X), torch.tensor(theirs["reconstruction"]), rtol=1e-4, atol=1e-4)


def test_what_we_save_has_the_options_that_saelens_writes(tmp_path):
    for name in ("relu_constant_norm", "jumprelu", "topk_layer_norm", "topk_skip_transcoder", "jumprelu_transcoder"):
        wb.load_features(ROOT / name).save(tmp_path / name)
        ours, theirs = (json.loads((root / name / "cfg.json").read_text()) for root in (tmp_path, ROOT))
        assert ours.pop("metadata")["hook_name"] == theirs["metadata"]["hook_name"]
        assert ours.items() <= theirs.items()
        ours, theirs = (load_file(root / name / "sae_weights.safetensors") for root in (tmp_path, ROOT))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hook", "variable", "layer"),
    [
        ("blocks.3.hook_resid_pre", "pre_block", 3),
        ("blocks.12.hook_resid_mid", "post_attn", 12),
        ("blocks.0.hook_mlp_in", "post_attn", 0),
        ("blocks.2.attn.hook_z", "attn_weighted_values", 2),
        ("blocks.2.mlp.hook_post", "post_act", 2),
        ("hook_embed", "post_tok_embeddings", None),
        ("model.layers.7", "post_mlp", 7),
        ("transformer.h.4.attn", "attn_residual", 4),
    ],
)
def test_hook_names_become_variables(altered, hook, variable, layer):
    sae = wb.load_features(altered("relu", metadata={"hook_name": hook}))
    assert (sae.source, sae.layer) == (variable, layer)


def test_a_place_that_is_not_known_must_be_given(altered):
    inside_norm = altered("transcoder", metadata={"hook_name": "blocks.1.ln2.hook_normalized"})
    with pytest.raises(ValueError, match=r"before its gain.*Pass variable="):
        wb.load_features(inside_norm)
    assert wb.load_features(inside_norm, "pre_mlp").layer == 1
    with pytest.raises(ValueError, match=r"fold_ln.*Pass variable="):
        wb.load_features(altered("transcoder", "c", metadata={"model_from_pretrained_kwargs": {"fold_ln": True}}))
    early = altered("topk_old", "d", hook_name="blocks.1.attn.hook_z", sae_lens_training_version="3.13.0")
    with pytest.raises(ValueError, match=r"fold_value_biases.*Pass variable="):
        wb.load_features(early)
    assert not wb.load_features(early, "attn_weighted_values").centre
    with pytest.raises(ValueError, match="Pass writes="):
        wb.load_features(altered("transcoder", "a", metadata={"hook_name_out": None}))
    with pytest.raises(ValueError, match="Pass layer="):
        wb.load_features(altered(GEMMA, "b"), "post_mlp")
    moved = wb.load_features(ROOT / "relu", "pre_block", 2, name="mine")
    assert (moved.source, moved.layer, moved.name) == ("pre_block", 2, "mine")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("relu", {"whiten": True}, "not known here.*whiten"),
        ("relu", {"architecture": "matching_pursuit"}, "architecture is 'matching_pursuit'"),
        ("relu", {"architecture": "jumprelu"}, "call for the weights.*threshold"),
        ("relu", {"normalize_activations": "covariance_whitening"}, "covariance_whitening"),
        ("relu", {"k": 3}, "disagree on whether it is top-k"),
        ("relu", {"d_in": 7}, "encoder's shape"),
        ("relu", {"metadata": {"hook_head_index": 2}}, "head 2 alone"),
        ("topk", {"without": ["k"]}, "disagree on whether it is top-k"),
        ("topk_old", {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        ("topk_old", {"activation_fn_kwargs": {"k": 3, "signed": True}}, "signed"),
        ("transcoder", {"metadata": {"hook_name_out": "blocks.2.hook_mlp_out"}}, "in one layer"),
        ("layers.1", {"activation": "groupmax"}, "groupmax"),
        ("layers.1", {"normalize_io": True}, "normalize_io"),
        ("gemma-scope-2-1b-pt/transcoder/layer_1_affine", {"type": "clt"}, "type is 'clt'"),
    ],
)
def test_what_is_not_known_is_refused(altered, name, change, cause):
    with pytest.raises(ValueError, match=f"Cannot load the dictionary in .*{cause}"):
        wb.load_features(altered(name, **change))


def test_damaged_and_pickled_files_are_refused(altered):
    np.savez((folder := altered(GEMMA)) / "params.npz", W_enc=np.array([{}], object))
    with pytest.raises(ValueError, match="holds more than numbers"):
        wb.load_features(folder, "post_mlp", 0)
    (file := altered("relu", "cut") / "sae_weights.safetensors").write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        wb.load_features(file.parent)
    with pytest.raises(FileNotFoundError, match="Choose a subfolder=, such as 'gated'"):
        wb.load_features(ROOT)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        wb.load_features(folder / "nothing")


def test_the_stream_is_centred_where_the_file_says_so(altered, tmp_path):
    folder = altered("relu", metadata={"model_from_pretrained_kwargs": {"center_writing_weights": True}})
    plain = wb.load_features(folder, centre=False)
    wb.load_features(folder).save(tmp_path / "again")
    for sae in map(wb.load_features, (folder, tmp_path / "again", altered("relu", "GPT2-Small-SAEs-Reformatted/a"))):
        torch.testing.assert_close(sae.encode(X), plain.encode(X - X.mean(-1, keepdim=True)))


@pytest.mark.parametrize(
    ("options", "centre"),
    [
        ({"hook_point": "blocks.1.hook_resid_pre", "without": ["hook_name", "sae_lens_training_version"]}, True),
        ({"sae_lens_training_version": "3.19.1"}, True),
        ({"sae_lens_training_version": "3.19.2"}, False),
        ({"sae_lens_training_version": None}, False),
        ({"sae_lens_training_version": "3.2.0", "model_name": "gemma-2b"}, False),
        ({"sae_lens_training_version": "3.2.0", "hook_name": "blocks.1.mlp.hook_post"}, False),
        (
            {"sae_lens_training_version": "3.2.0", "model_from_pretrained_kwargs": {"center_writing_weights": False}},
            False,
        ),
    ],
)
def test_early_versions_centred_models_with_layer_norm_unless_told_not_to(altered, options, centre):
    assert wb.load_features(altered("topk_old", **{"model_name": "gpt2-small"} | options)).centre == centre


def test_an_object_of_saelens_says_itself_whether_it_is_centred():
    module, centring = Dictionary.random(6, 9), {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    module.cfg = SimpleNamespace(metadata=SimpleNamespace(sae_lens_training_version=None, **centring))
    assert wb.Features(module, "pre_block", 1).centre
    assert not wb.Features(module, "pre_block", 1, centre=False).centre


def test_the_scale_of_the_inputs_is_found_or_asked_for(altered):
    def folder(name, **options):
        return altered("relu", name, normalize_activations="expected_average_only_in", **options)

    def assert_scale(sae, scale):
        torch.testing.assert_close(sae.encode(X / scale), VALUES["relu:features"])
        torch.testing.assert_close(sae.reconstruct(X / scale), VALUES["relu:reconstruction"] / scale)

    for lost in (
        folder("4096", sae_lens_training_version="5.11.0"),
        folder("final_1", sae_lens_training_version="3.2.0"),
    ):
        with pytest.raises(ValueError, match="Pass it as input_scale="):
            wb.load_features(lost)
    assert_scale(wb.load_features(lost, input_scale=4, centre=False), 4)
    assert_scale(wb.load_features(folder("final_4096", sae_lens_training_version="5.11.0")), 1)
    assert_scale(wb.load_features(folder("gemma_2b_blocks.12.hook_resid_post_16384")), 0.21381938)
    (checkpoint := folder("8192")).joinpath("activation_scaler.json").write_text('{"scaling_factor": 0.5}')
    assert_scale(wb.load_features(checkpoint), 0.5)


def test_sixteen_bits_are_widened_and_a_fine_tuned_factor_is_used(altered):
    weights = load_file(file := altered("topk_old") / "sae_weights.safetensors")
    save_file({name: x.bfloat16() for name, x in weights.items()} | {"scaling_factor": torch.full([10], 2.0)}, file)
    torch.testing.assert_close(wb.load_features(file.parent).directions, 2 * weights["W_dec"].bfloat16().float())


def test_gemma_scope_names_the_place_in_its_paths(altered):
    def load(path):
        return wb.load_features(altered(GEMMA, f"gemma-scope-9b-pt-{path}/width_16k"))

    assert load("att/layer_20").source == "attn_weighted_values"
    assert (load("mlp/layer_3").source, load("res/layer_31").layer) == ("mlp_residual", 31)
    embedding, transcoder = load("res/embedding"), load("transcoders/layer_2")
    torch.testing.assert_close(embedding.encode(X * 6**0.5), VALUES[f"{GEMMA}:features"])
    assert (transcoder.source, transcoder.writes) == ("post_attn", "mlp_residual")
    expected = wb.load_features(ROOT / GEMMA).reconstruct(torch.nn.functional.rms_norm(X, [6], eps=1e-6))
    torch.testing.assert_close(transcoder.reconstruct(X), expected)


def test_a_repository_is_read_from_the_hubs_cache(altered, tmp_path, monkeypatch):
    commit = "a" * 40
    altered("layers.1", f"models--owner--saes/snapshots/{commit}/layers.1/seed3")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_values(wb.load_features("owner/saes", subfolder="layers.1/seed3", revision=commit), "layers.1")
    assert wb.load_features("owner/saes/layers.1/seed3", revision=commit).layer == 1
    with pytest.raises(FileNotFoundError, match="the hub did not give it"):
        wb.load_features("owner/other")


def sparsify_folder(folder, hidden=64):
    folder.mkdir()
    module = Dictionary.random(hidden, 96, k=4)
    names = {"encoder.weight": "W_dec", "encoder.bias": "b_enc", "W_dec": "W_dec", "b_dec": "b_dec"}
    save_file({name: getattr(module, ours).clone() for name, ours in names.items()}, folder / "sae.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": hidden, "k": 4, "num_latents": 96}))
    return folder


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "qwen2", "gemma2", "olmo2", "phi", "bloom"])
def test_a_module_is_read_as_torch_sees_it_or_refused(kind, tmp_path):
    """The last block's output comes before the final norm, and some MLPs' is not what they add to the stream."""
    model, ids = tiny_model(kind), random_ids(1, 5)
    path = next(name for name, _ in model.named_modules() if name.endswith(".3"))
    for part in ("", ".mlp"):
        folder, seen = sparsify_folder(tmp_path / f"{path.partition('.')[2]}{part}"), []
        with model.get_submodule(path + part).register_forward_hook(lambda *call, seen=seen: seen.append(call[2])):
            model(ids)
        wb.load_features(folder).save(tmp_path / "again")
        sae = wb.load_features(tmp_path / "again")
        if part and kind in ("gemma2", "olmo2", "bloom"):
            with pytest.raises(ValueError, match="output of the MLP module, which in this model is not mlp_residual"):
                wb.capture(model, ids, sae)
            sae = wb.load_features(folder, path + part)
        expected = sae.encode(seen[0][0].reshape(5, 64)).detach()
        np.testing.assert_allclose(wb.capture(model, ids, sae)[sae.name].squeeze().values, expected, atol=1e-4)


def test_another_width_is_refused(llama):
    with pytest.raises(ValueError, match=r"width 6.*width 64"):
        wb.capture(llama, [1, 2], wb.load_features(ROOT / "topk"))


def test_saving_spares_other_files_and_says_what_it_cannot_save(altered, tmp_path):
    with pytest.raises(FileExistsError, match="something else"):
        wb.load_features(ROOT / "relu").save(altered("layers.1"))
    own = torch.nn.Linear(4, 4)
    own.encode = own.decode = own.forward
    with pytest.raises(TypeError, match="state_dict"):
        wb.Features(own, "post_mlp", 0).save(tmp_path / "own")
    by_path = wb.Features(Dictionary.random(4, 8), "model.norm", name="mine")
    by_path.save(tmp_path / "path")
    assert wb.load_features(tmp_path / "path") == by_path
