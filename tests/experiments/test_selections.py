"""Spans and roles in every call, against torch's own hooks on each sample alone."""

import functools
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn
from transformers import AutoModelForSeq2SeqLM, T5Config

import workbench as wb
from tests.decoding.test_replaying import Bench
from tests.serving.served import direction, small_model, small_tokenizer
from tests.tiny import small_config

FAMILIES = ["llama", "gpt2", "opt", "gpt_neox", "mistral", "gemma2", "qwen3_moe", "bloom", "mamba"]
# After the BOS, each of these letters is one token. The first two prompts differ only in their span and their end.
START = "Long ago, in a small old villa, "
TEXTS = [f"{START}Bo and Alf", f"{START}Bo and Alf go", "Zed is", f"{START}I saw Kim"]
NAMES = ["Bo", "Alf", "Zed", "Kim"]
PLACES = [[1 + text.index(name) + at for at in range(len(name))] for text, name in zip(TEXTS, NAMES, strict=True)]
VECTOR = 3 * direction(0)
GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}

model_of = functools.cache(small_model)


def steer(positions):
    return wb.steer("post_mlp", VECTOR, layers=1, positions=positions)


def ids_of(model, text):
    return torch.tensor([model.tokenizer(text).input_ids])


@contextmanager
def steered_by_torch(model, places):
    def add(module, args, output):
        stream = output[0] if isinstance(output, tuple) else output
        stream[:, [at for at in places if at < stream.shape[1]]] += VECTOR.to(stream)

    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    with blocks[1].register_forward_hook(add), torch.no_grad():
        yield


def logits_by_torch(model, ids, places):
    with steered_by_torch(model, places):
        return model(ids, use_cache=False).logits[0]


def greedy_by_torch(model, ids, places):
    for _ in range(GREEDY["max_new_tokens"]):
        ids = torch.cat([ids, logits_by_torch(model, ids, places)[-1].argmax().view(1, 1)], 1)
    return ids[0, -GREEDY["max_new_tokens"] :].tolist(), logits_by_torch(model, ids, places)


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_edit_of_a_span_in_capture_score_and_generate(kind):
    model, edit = model_of(kind), steer(wb.span(NAMES))
    new, logits = zip(
        *(greedy_by_torch(model, ids_of(model, text), places) for text, places in zip(TEXTS, PLACES, strict=True)),
        strict=True,
    )
    of_prompts = [each[: len(text) + 1] for each, text in zip(logits, TEXTS, strict=True)]
    acts = wb.capture(model, TEXTS, "logits", hooks=edit)
    np.testing.assert_allclose(acts.logits, torch.cat(of_prompts), atol=2e-4)
    scores = wb.score(model, TEXTS, wb.logit(7), hooks=edit)
    np.testing.assert_allclose(scores, [each[-1, 7] for each in of_prompts], atol=2e-4)
    out = wb.generate(model, TEXTS, edit, capture="logits", **GREEDY)
    assert out.token_ids == list(new)
    np.testing.assert_allclose(out.activations.logits, torch.cat(logits), atol=2e-4)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}])
def test_on_the_loop_of_transformers(options):
    model = model_of("llama")
    found = wb.generate(model, TEXTS, steer(wb.span(NAMES)[1:]), capture="post_mlp", **GREEDY, **options)
    for sample, (text, places) in enumerate(zip(TEXTS, PLACES, strict=True)):
        with steered_by_torch(model, places[1:]):
            expected = model.generate(ids_of(model, text), **GREEDY | options | {"use_cache": False})
        assert found.token_ids[sample] == expected[0, len(text) + 1 :].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_attached_to_a_padded_batch(side):
    model = model_of("llama")
    batch = model.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    with wb.PrecomputeContext(hooks=steer(wb.span(NAMES))).attach(model), torch.no_grad():
        logits = model(batch.input_ids, attention_mask=batch.attention_mask).logits
    for row, real, text, places in zip(logits, batch.attention_mask.bool(), TEXTS, PLACES, strict=True):
        torch.testing.assert_close(row[real], logits_by_torch(model, ids_of(model, text), places), atol=2e-4, rtol=0)


def test_the_assistants_role_goes_on_through_the_new_tokens():
    model, edit = model_of("llama"), steer(wb.role("assistant"))
    turns = [("user", "Hi"), ("assistant", "Yo"), ("user", "Go on")]
    chats = [[{"role": role, "content": text} for role, text in turns[:count]] for count in (1, 3)]
    out = wb.generate(model, chats, edit, capture="logits", **GREEDY)
    for sample, chat in enumerate(chats):
        ids = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        said = [at for at, token in enumerate(model.tokenizer.convert_ids_to_tokens(ids[0])) if token == "Y"]
        places = [*said, *(at + 1 for at in said), *range(ids.shape[1], 99)]
        new, logits = greedy_by_torch(model, ids, places)
        np.testing.assert_allclose(out.activations.logits.wb.select(sample=sample), logits, atol=2e-4)
        with wb.PrecomputeContext(hooks=edit).attach(model):
            assert model.generate(ids, **GREEDY)[0, ids.shape[1] :].tolist() == new == out.token_ids[sample]


@pytest.mark.parametrize("span", [wb.role("assistant"), wb.span("<s><turn>")], ids=repr)
def test_steps_are_replayed_while_texts_come_and_go(span, monkeypatch):
    bench, model = Bench("cpu", monkeypatch), small_model()
    chats = [[{"role": "user", "content": "x" * count}] for count in range(1, 8)]
    ends = [wb.generate(model, chats[1:2], steer(span), **GREEDY).token_ids[0][2]]
    bench.counts.clear()
    bench.compare(model, chats, steer(span), capture="post_mlp", batch_size=3, eos_token_id=ends)
    assert sum(bench.counts) > 10


def test_a_sweep_of_strengths_has_one_text_for_each_prompt():
    model, span, other = model_of("llama"), wb.span(NAMES), wb.ablate("mlp_residual", 0, positions=wb.span(NAMES)[0])
    sweep = wb.steering_sweep(model, TEXTS, "post_mlp", VECTOR, [0, 1], 1, positions=span, hooks=other, **GREEDY)
    for strength, hooks in ((0, [other]), (1, [other, steer(span)])):
        expected = wb.generate(model, TEXTS, hooks, **GREEDY).token_ids
        assert sweep.token_id.sel(strength=strength).values.tolist() == expected
    with wb.PrecomputeContext(hooks=other).attach(model), pytest.raises(ValueError, match="Pass it in hooks="):
        wb.steering_sweep(model, TEXTS, "post_mlp", VECTOR, [0, 1], 1, **GREEDY)


@pytest.mark.parametrize("tokenwise", [False, True])
def test_a_function_is_told_which_tokens_are_chosen(tokenwise):
    model, span = model_of("llama"), wb.span(NAMES)
    hook = wb.Hook("post_mlp", lambda x, ctx: x + VECTOR * ctx.chosen(span)[..., None], 1, tokenwise=tokenwise)
    found, expected = (wb.capture(model, TEXTS, "logits", hooks=each) for each in (hook, steer(span)))
    np.testing.assert_allclose(found.logits, expected.logits, atol=2e-4)


def test_offloaded_and_in_16_bits():
    plain = model_of("llama")
    for model in (wb.offload(small_model(), "400kB", progress=False), wb.load(small_model(), dtype="bfloat16")):
        found = wb.capture(model, TEXTS, "post_mlp", 1, hooks=steer(wb.span(NAMES))).post_mlp[0]
        moved = (found - wb.capture(plain, TEXTS, "post_mlp", 1).post_mlp[0]).values @ VECTOR.numpy()
        is_edited = moved > VECTOR.square().sum().item() / 2
        assert found.position.values[is_edited].tolist() == [at for places in PLACES for at in places]


def test_a_span_is_the_encoders():
    tokenizer = small_tokenizer()
    config = small_config(T5Config, is_decoder=False, d_kv=16, decoder_start_token_id=2, vocab_size=len(tokenizer))
    model = wb.load(AutoModelForSeq2SeqLM.from_config(config).eval(), tokenizer=tokenizer)
    inputs = {"input_ids": ids_of(model, TEXTS[2]), "decoder_input_ids": ids_of(model, "Zed")}

    def logits(path, positions):
        return model(**inputs, pctx=wb.PrecomputeContext(hooks=wb.steer(path, VECTOR, positions=positions))).logits

    assert torch.equal(logits("encoder.block.1", wb.span("Zed")), logits("encoder.block.1", PLACES[2]))
    with pytest.raises(ValueError, match="these tokens have none"):
        logits("decoder.block.1", wb.span("Zed"))


@pytest.mark.parametrize("call", [wb.capture, wb.score, wb.generate])
def test_a_span_that_does_not_fit_is_met_before_the_model_runs(call):
    model, seen = model_of("llama"), []
    arguments = {wb.capture: ["logits"], wb.score: [wb.logit(7)], wb.generate: []}[call]
    watch = wb.Hook("pre_block", lambda x, ctx: seen.append(x), 0)
    for span, message in ((wb.span("Bo"), "Sample 2 does not contain"), (wb.span(NAMES * 2), "there are 4 samples")):
        with pytest.raises(ValueError, match=message):
            call(model, TEXTS, *arguments, hooks=[watch, steer(span)])
    assert not seen


def test_without_a_tokenizer(llama):
    with pytest.raises(ValueError, match="the model has no tokenizer"):
        wb.capture(llama, [5, 6], "post_mlp", tokens=wb.span("a"))


def test_capture_keeps_and_pools_a_span(tmp_path):
    model, variables, span = model_of("llama"), ["post_mlp", "unreduced_loss"], wb.span(NAMES)
    whole = wb.capture(model, TEXTS, variables)
    expected = xr.concat([whole.wb.select(sample, places) for sample, places in enumerate(PLACES)], "token")
    kept = wb.capture(model, iter(TEXTS), variables, tokens=span)
    assert "".join(kept.token_text.values) == "".join(NAMES)
    xr.testing.assert_allclose(kept, expected, atol=1e-4)
    stored = wb.capture(model, TEXTS, variables, to=tmp_path / "whole")
    xr.testing.assert_equal(whole.wb.select(position=span), expected)
    assert stored.wb.select([3, 1], span[-1]).token_text.values.tolist() == ["m", "f"]
    for acts, wrong, message in ((kept, span, "only some of sample 0"), (whole, wb.role("user"), "does not record")):
        with pytest.raises(ValueError, match=message):
            acts.wb.select(position=wrong)
    pooled = wb.capture(model, TEXTS, variables, tokens="mean", positions=span, to=tmp_path / "means")
    for name in variables:
        means = expected[name].groupby("sample").mean().transpose(*pooled[name].dims)
        np.testing.assert_allclose(pooled[name], means, atol=1e-4)
    with pytest.raises(ValueError, match="other settings: tokens was"):
        wb.capture(model, TEXTS, variables, tokens="mean", positions=span[0], to=tmp_path / "means", resume=True)
    with pytest.raises(ValueError, match="pass them as tokens="):
        wb.capture(model, TEXTS, variables, positions=span)
    with pytest.raises(ValueError, match="there are 3 samples"):
        wb.capture(model, TEXTS[:3], variables, tokens=span)
    assert wb.logit_lens(model, TEXTS, tokens=span[-1]).token_text.values.tolist() == [name[-1] for name in NAMES]


@pytest.mark.parametrize("is_stored", [False, True])
def test_samples_line_up_at_their_ends(is_stored, tmp_path):
    model, to = model_of("llama"), tmp_path / "acts" if is_stored else None
    acts = wb.capture(model, ["abc", "d"], "post_mlp", 0, to=to)
    aligned = acts.wb.by_sample(align="end")
    assert aligned.position.values.tolist() == [-4, -3, -2, -1]
    assert aligned.token_text.values.tolist() == [["<s>", "a", "b", "c"], ["", "", "<s>", "d"]]
    np.testing.assert_array_equal(aligned.post_mlp[0, 1, 2:], acts.post_mlp[0, 4:])
    assert aligned.post_mlp[0, 1, :2].isnull().all()
    some = acts.post_mlp.isel(token=[4, 1]).wb.by_sample("end")
    assert (some.position.values.tolist(), some.token_text.values.tolist()) == ([-3, -2], [["", "<s>"], ["a", ""]])
    with pytest.raises(ValueError, match="no 'sample_length' to count back from"):
        acts.drop_vars("sample_length").isel(token=[1]).wb.by_sample("end")
    with pytest.raises(ValueError, match="'start' or 'end'"):
        acts.wb.by_sample("right")


def test_a_list_with_too_many_texts_is_refused_on_a_stream_and_in_select(tmp_path):
    model, span = model_of("llama"), wb.span([*NAMES, "Zed"])
    for options in ({"tokens": span}, {"hooks": steer(span)}, {"tokens": span, "to": tmp_path / "cut"}):
        with pytest.raises(ValueError, match=r"has 5 texts, one for each sample, and there are 4 samples"):
            wb.capture(model, iter(TEXTS), "post_mlp", **options)
    for acts in (wb.capture(model, TEXTS, "post_mlp", to=to) for to in (None, tmp_path / "whole")):
        first_two = acts["post_mlp"].wb.select(sample=[0, 1])
        assert first_two.wb.select(position=wb.span(NAMES))["position"].values.tolist() == PLACES[0] + PLACES[1]
        with pytest.raises(ValueError, match=r"has 5 texts, one for each sample, and there are 4 samples"):
            first_two.wb.select(position=span)
