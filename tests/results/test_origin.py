"""A store resumes with the model that began it, and with no other."""

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.results.origin import weights_digest
from workbench.weights import hashing

IDS = random_ids(3, 6)


@torch.no_grad()
def test_permuted_weights_and_edited_buffers_are_another_model(tmp_path):
    model = wb.load(tiny_model("llama", num_hidden_layers=1))
    wb.capture(model, IDS[:1], "logits", to=tmp_path)
    for tensor in (model.model.layers[0].mlp.up_proj.weight, model.model.rotary_emb.inv_freq):
        tensor.copy_(tensor.flip(0))
        with pytest.raises(ValueError, match="weights"):
            wb.capture(model, IDS, "logits", to=tmp_path, resume=True)
        tensor.copy_(tensor.flip(0))
    assert wb.capture(model, IDS, "logits", to=tmp_path, resume=True).sizes["token"] == IDS.numel()


@torch.no_grad()
def test_a_long_input_does_not_make_a_model_with_dynamic_frequencies_another():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=8, rope_parameters=rope)
    before, frequencies = weights_digest(model), model.model.rotary_emb.inv_freq.clone()
    model(random_ids(1, 20))
    assert not torch.equal(model.model.rotary_emb.inv_freq, frequencies)
    assert weights_digest(model) == before
    model(IDS)
    assert weights_digest(model) == before


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_offloading_changes_nothing(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.weights.checkpoint.PIECE", 1000)
    tiny_model(kind, num_hidden_layers=2).bfloat16().save_pretrained(tmp_path)
    models = [wb.load(tmp_path, memory="250kB", device="cpu"), wb.offload(wb.load(tmp_path), "200kB", device="cpu")]
    assert all(model.offloading.streamed for model in models)
    assert set(map(weights_digest, models)) == {weights_digest(wb.load(tmp_path))}


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.permutations(range(12)))
def test_a_hash_is_of_the_values_in_order_however_they_lie_in_memory(order):
    values = torch.tensor(order, dtype=torch.float32).view(3, 4).T
    assert hashing.hash_of(values) == xxhash.xxh3_128_hexdigest(b"torch.float32 (4, 3)" + values.numpy().tobytes())
