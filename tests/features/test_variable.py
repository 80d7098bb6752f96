"""What a dictionary is as a variable: its methods, what it refuses, and how it is told from any other."""

import copy
import os
import pickle
from types import SimpleNamespace

import pytest
import torch
import xarray as xr
from transformers import T5Config, T5ForConditionalGeneration

import workbench as wb
from tests.by_hand import close, variables_by_hand
from tests.features.modules import WIDTH, Curved, Normalising, Paired, Plain, dense
from tests.features.test_edits import IDS, MODEL, logits
from workbench.digests.values import ValueDigests
from workbench.features.dictionary import Dictionary

X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0)) + 1
SIGNS = SimpleNamespace(encode=lambda x: torch.cat([x, -x], -1).relu(), decode=lambda f: torch.sub(*f.chunk(2, -1)))


def stream(module, **options):
    return wb.Features(module, "post_mlp", 1, **options)


class InCompany(Plain):
    def encode(self, x):
        return super().encode(x - x.mean(0))


@torch.no_grad()
@pytest.mark.parametrize("kind", [Plain, Normalising, Curved, Paired])
def test_encoding_and_decoding(kind):
    sae, mean = stream(kind(), centre=True), X.mean(-1, keepdim=True)
    features = dense(sae.module, X - mean)
    close(sae.encode(X.numpy()), features)
    close(torch.zeros_like(features).scatter_add(-1, *sae.encode_sparse(X)), features)
    close(sae.reconstruct(X), sae.module.decode_for(features, X - mean) + mean)
    indices, amounts = torch.tensor([3, 3, 7]).expand(2, 3, 3), torch.randn(2, 3, 3)
    changed = sae.decode(features.scatter_add(-1, indices, amounts), X)
    close(sae.added(X, indices, amounts), changed - sae.reconstruct(X))
    rows, bias = sae.module.decoder.weight.T, sae.module.decoder.bias
    close(sae.directions, (rows + bias).tanh() - bias.tanh() if kind is Curved else rows)
    close(sae.directions_of([5, -1]), sae.directions[[5, -1]])
    assert (sae.width, sae.input_width, sae.output_width) == (WIDTH, 64, 64)


def test_our_own_dictionary_that_decodes_beside_its_input():
    plain = Dictionary.random(64, WIDTH)
    module = Dictionary(plain.W_enc, plain.b_enc, plain.W_dec, plain.b_dec, k=5, normalise="layer_norm")
    sae = stream(module)
    close(sae.reconstruct(X), module(X))
    assert not sae.is_linear
    assert torch.equal(sae.directions, module.W_dec)


def test_an_object_without_weights_learns_its_width_from_the_model():
    sae = wb.Features(SIGNS, "model.layers.1.mlp.up_proj")
    with pytest.raises(ValueError, match="once it has met a model"):
        _ = sae.width
    assert torch.equal(logits(MODEL, wb.splice(sae)), logits(MODEL, []))
    assert sae.width == 2 * 96


def test_a_capture_of_a_module_path_and_a_call_of_that_module_alone():
    sae = wb.Features(Plain(), "model.layers.1.mlp")
    expected = sae.module.encode(variables_by_hand(MODEL, IDS)["mlp_residual", 1]).flatten(0, 1)
    close(wb.capture(MODEL, IDS, sae)[sae.name], expected)
    plain = MODEL.model.layers[1].mlp(X)
    with wb.PrecomputeContext(hooks=wb.splice(sae)).attach(MODEL):
        close(MODEL.model.layers[1].mlp(X), sae.reconstruct(plain))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stream(torch.nn.Linear(3, 3)), "needs the methods encode and decode"),
        (lambda: stream(InCompany()), "other features in other company"),
        (lambda: stream(Plain(32)), "reads vectors of width 32, and this model's post_mlp at layer 1 has width 64"),
        (lambda: stream(Plain(64, 32)), "writes vectors of width 32"),
        (lambda: wb.Features(Plain(), "model.layers.1.mlp.up_proj"), "has width 96"),
        (lambda: wb.Features(Plain(), "model.rotary_emb"), "one vector for each token"),
        (lambda: wb.Features(Plain(), "attn_probs", 1), "one vector of the model's for each token"),
        (lambda: wb.Features(Plain(), stream(Plain()), 1), "one vector of the model's for each token"),
        (lambda: wb.Features(Plain(), "post_mlp"), "pass `layer`"),
        (lambda: wb.Features(Plain(), "post_mlp", [1, 2]), "for one layer"),
        (lambda: wb.Features(Plain(), "resid_post", 1), "'resid_post' is not a name such as"),
        (lambda: wb.Features(Plain(), "post_mlp", 9), "no layer 9"),
        (lambda: wb.Features(Plain(), "post_tok_embeddings", 0), "takes no `layer`"),
        (lambda: stream(Plain(), writes="pre_mlp"), "computes before post_mlp"),
        (lambda: stream(Plain(), writes="post_final_layer_norm"), "in one block"),
        (lambda: wb.Features(Plain(), "model.layers.1.mlp", writes="model.layers.2.mlp"), "in one block"),
        (lambda: wb.Features(Plain(), "model.layers.1", writes="model.layers.1.mlp"), "computes before"),
        (lambda: stream(Plain(), name="logits"), "`name` must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dictionary_that_does_not_fit_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        logits(MODEL, wb.ablate(make()))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda sae: wb.steer(sae, features=7, layers=2), r"for post_mlp at layer 1, so `layers` cannot be \[2\]"),
        (lambda sae: wb.splice(sae, layers=[1, 2]), "`layers` cannot be"),
        (lambda sae: wb.steer(sae, features=WIDTH), "no feature 80"),
        (lambda sae: wb.steer(sae, [1.0], features=[1, 2]), "one entry for each"),
        (lambda sae: wb.steer(sae, torch.ones(64)), "one token of features_"),
        (lambda sae: wb.steer(sae, xr.DataArray([1, 2], {"feature": [2, 1]}), features=[1, 2]), "is labelled"),
        (wb.steer, "a `vector`, or"),
        (lambda sae: wb.ablate(sae, neurons=3), "has no neurons"),
        (lambda sae: wb.ablate("post_mlp", features=3), "has no features"),
        (lambda sae: wb.ablate(sae.module, features=3), "wb.Features"),
        (lambda sae: wb.clamp(sae, features=3), "takes a `value`"),
        (lambda sae: wb.clamp(sae, torch.ones(WIDTH), 1, features=3), "either a `direction` or"),
        (lambda sae: wb.splice("post_mlp"), "takes a dictionary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_that_does_not_fit_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        logits(MODEL, make(stream(Plain())))


def test_a_layer_may_be_counted_from_the_last():
    hooks = [wb.splice(wb.Features(Plain(), "post_mlp", -3), layers=1), wb.splice(stream(Plain()), layers=-3)]
    assert torch.equal(*(logits(MODEL, hook) for hook in hooks))


def test_a_copy_is_the_same_variable_until_its_weights_change():
    sae = stream(Normalising(), centre=True)
    edits = [wb.steer(sae, features=[7]), wb.steer(sae, [1, 2], features=[7, 8]), wb.clamp(sae, features=1, value=2)]
    for edit in [*edits, wb.splice(sae, positions=-1), wb.ablate(sae, features=2)]:
        assert wb.Edit.from_json(edit.to_json(), sae) == edit == pickle.loads(pickle.dumps(edit))
    for twin in (pickle.loads(pickle.dumps(sae)), copy.deepcopy(sae), stream(Normalising(), centre=True)):
        twin.encode(X)  # it leaves state behind
        assert (twin, twin.name, twin.fingerprint(), repr(twin)) == (sae, sae, sae.fingerprint(), repr(sae))
        twin.module.decoder.weight.data[0, 0] += 1
        assert twin != sae
        assert wb.splice(twin) != wb.splice(sae)
        assert wb.splice(twin).fingerprint() != wb.splice(sae).fingerprint()
        assert ValueDigests({}).of([twin]) != ValueDigests({}).of([sae])
        with pytest.raises(ValueError, match="none with that name and its weights"):
            wb.Edit.from_json(edits[0].to_json(), [twin])


def test_it_is_still_a_text_to_those_who_encode_texts():
    sae = wb.Features(Plain(), "post_mlp", 1, name="née")
    assert os.fsencode(sae) == sae.encode() == "née".encode()
    assert sae.encode(encoding="ascii", errors="replace") == b"n?e"


def test_two_dictionaries_at_one_place_are_kept_apart():
    assert stream(Plain()).name != stream(Plain(seed=1)).name
    assert stream(Dictionary.random(64, WIDTH, k=2)) != stream(Dictionary.random(64, WIDTH, k=3))
    first, second = (stream(Plain(seed=seed), name="same") for seed in (0, 1))
    expected = logits(MODEL, [wb.ablate(stream(each.module)) for each in (first, second)])
    assert torch.equal(logits(MODEL, [wb.ablate(first), wb.ablate(second)]), expected)


def test_a_decoder_that_was_tied_to_the_encoder_is_followed_as_it_is_trained():
    module = Plain()
    module.decoder, module.out = None, torch.nn.Parameter(module.encoder.weight.detach().clone())
    module.decode = lambda features: features @ module.out
    sae = stream(module)
    with torch.no_grad():
        module.out.mul_(-2)
    close(logits(MODEL, wb.steer(sae, features=7)), logits(MODEL, wb.steer("post_mlp", module.out[7], 1)))


@pytest.mark.parametrize("is_captured", [True, False])
def test_a_store_is_not_resumed_with_retrained_weights(tmp_path, is_captured):
    sae = stream(Plain())
    options = {"variables": sae} if is_captured else {"variables": "post_mlp", "hooks": wb.ablate(sae, features=7)}
    wb.capture(MODEL, IDS[:1], to=tmp_path / "acts", **options)
    wb.capture(MODEL, IDS[:2], to=tmp_path / "acts", resume=True, **options)
    sae.module.encoder.bias.data[9] += 1e-6
    with pytest.raises(ValueError, match="Cannot resume"):
        wb.capture(MODEL, IDS, to=tmp_path / "acts", resume=True, **options)


def test_the_encoder_of_a_model_with_two_stacks():
    config = T5Config(vocab_size=128, d_model=64, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    sae, inputs = wb.Features(Plain(), "encoder.block.0"), {"input_ids": IDS, "decoder_input_ids": IDS[:, :2]}
    found = []
    for hook in (wb.splice(sae), wb.Hook(sae.source, lambda x, ctx: sae.module.decode(sae.module.encode(x)))):
        with wb.PrecomputeContext(hooks=hook).attach(model):
            found.append(model(**inputs).logits)
    close(*found)
