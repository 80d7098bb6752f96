"""What the real `openai` client gets, against transformers on the same model."""

import json

import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.serving.served import CHAT, END, HOOKS, TURN, client_of, complete, direction, greedy, send, text_of

IDS = {"return_token_ids": True}


def log_probs(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def chat(client, messages=CHAT, **options):
    return client.chat.completions.create(model="plain", messages=messages, **{"temperature": 0} | options)


def test_each_set_of_hooks_is_a_model(client, model):
    assert [each.id for each in client.models.list()] == ["plain", *HOOKS]
    assert client.models.retrieve("team/halved").max_model_len == 256
    texts = set()
    for name, hooks in {"plain": [], **HOOKS}.items():
        reply, expected = complete(client, model=name, max_tokens=12), greedy(model, "the cat", 12, hooks)
        assert (reply.model, reply.choices[0].text) == (name, text_of(model, expected))
        assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 12)
        texts.add(reply.choices[0].text)
    assert len(texts) == 3


@pytest.mark.parametrize("prompt", [["the cat", "é"], [[1, 50, 60], [70]], [1, 50, 60]])
def test_forms_of_a_prompt_and_several_texts_for_each(client, model, prompt):
    prompts = [prompt] if isinstance(prompt[0], int) else prompt
    reply = complete(client, prompt, n=2, best_of=2, extra_body=IDS)
    assert [choice.index for choice in reply.choices] == list(range(2 * len(prompts)))
    assert [choice.token_ids for choice in reply.choices] == [greedy(model, p, 8) for p in prompts for _ in range(2)]
    assert reply.usage.prompt_tokens == sum(len(choice.prompt_token_ids) for choice in reply.choices[::2])


def test_echo_scores_the_prompt_and_the_reply(client, model):
    prompt = "the café"
    (choice,) = complete(client, prompt, max_tokens=3, echo=True, logprobs=2).choices
    new = greedy(model, prompt, 3)
    ids, scores = model.tokenizer(prompt).input_ids + new, choice.logprobs
    expected = log_probs(model, ids)[:-1]
    assert choice.text == prompt + text_of(model, new)
    assert scores.tokens[:-3] == ["<s>", "t", "he", " ", "c", "a", "f", "é"]
    assert scores.text_offset[:-2] == [0, 0, 1, 3, 4, 5, 6, 7, 8]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(scores.token_logprobs[1:], expected[range(len(ids) - 1), ids[1:]], atol=1e-4)
    best = [list(top.values())[:2] for top in scores.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.topk(2).values, atol=1e-4)
    assert all(token in top for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True))


@pytest.mark.parametrize("ids", [[50], [1, 50, 60]])
def test_a_prompt_is_scored_with_no_new_token(client, model, ids):
    reply = complete(client, ids, max_tokens=0, echo=True, logprobs=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (model.tokenizer.decode(ids), 0)
    expected = log_probs(model, ids)[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], expected, atol=1e-4)


def test_the_end_of_text_has_a_score_and_no_text(client):
    (choice,) = complete(client, logit_bias={END: 100}, logprobs=0).choices
    assert (choice.text, choice.finish_reason, choice.logprobs.tokens) == ("", "stop", ["</s>"])
    assert complete(client, logit_bias={END: 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 8
    assert complete(client, logit_bias={TURN: 100}, stop="<turn>").usage.completion_tokens == 1


@given(st.integers(0, 1000), st.integers(0, 20), st.integers(1, 3), st.booleans())
def test_a_stream_joins_to_the_whole_reply_and_ends_before_a_stop_string(client, model, seed, start, length, echo):
    options = {"max_tokens": 16, "temperature": 1.5, "seed": seed, "n": 2, "logprobs": 1, "echo": echo}
    free = [text_of(model, each.token_ids) for each in complete(client, **options, extra_body=IDS).choices]
    stop = free[0][start : start + length] or "never"
    whole = complete(client, **options, stop=stop)
    *chunks, last = complete(client, **options, stop=stop, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice, text in zip(whole.choices, free, strict=True):
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text == "the cat" * echo + text.split(stop)[0]
        assert [piece.finish_reason for piece in pieces] == [*[None] * (len(pieces) - 1), choice.finish_reason]
        assert choice.finish_reason == "stop" or stop not in text
        for name in ("tokens", "text_offset"):
            assert [x for piece in pieces for x in getattr(piece.logprobs, name)] == getattr(choice.logprobs, name)


def test_a_seed_repeats_a_text_whatever_its_company(client, model):
    def texts(prompt, **options):
        return [each.token_ids for each in complete(client, prompt, temperature=1, extra_body=IDS, **options).choices]

    alone = texts("the cat", seed=1, n=2)
    assert alone[0] != alone[1]
    assert texts(["a", "the cat"], seed=1, n=2)[2:] == alone != texts("the cat", seed=2, n=2)
    assert len(set(map(tuple, texts(["the cat"] * 2) + texts("the cat")))) == 3
    own = wb.generate(model, "the cat", seed=1, do_sample=True, top_k=0, max_new_tokens=8, num_return_sequences=2)
    assert own.token_ids == alone


def test_sampling_follows_the_tempered_probabilities(client, model):
    reply = complete(client, max_tokens=1, n=256, temperature=0.25, seed=0, extra_body=IDS | {"top_k": 3})
    best = log_probs(model, model.tokenizer("the cat").input_ids)[-1].topk(3)
    drawn = [choice.token_ids[0] for choice in reply.choices]
    shares = [drawn.count(token) / 256 for token in best.indices.tolist()]
    assert sum(shares) == 1
    np.testing.assert_allclose(shares, (best.values / 0.25).softmax(0), atol=0.09)


@pytest.mark.parametrize("option", [{"top_p": 0}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-300}])
def test_options_that_leave_one_token_are_greedy(client, model, option):
    assert complete(client, temperature=2, extra_body=IDS | option).choices[0].token_ids == greedy(model, "the cat", 8)


def test_penalties_and_biases_follow_their_formulas(client, model):
    biases, prompt, new = {40: 4.0, 41: 3.5, 71: 3.0}, model.tokenizer("the cat").input_ids, []
    for _ in range(12):
        scores = log_probs(model, prompt + new)[-1]
        for token in {*biases, *new}:
            scores[token] += biases.get(token, 0) - 0.4 * new.count(token) - 0.7 * (token in new)
        new.append(int(scores.argmax()))
    options = {"logit_bias": biases, "frequency_penalty": 0.4, "presence_penalty": 0.7}
    assert complete(client, max_tokens=12, extra_body=IDS, **options).choices[0].token_ids == new
    assert len(set(new)) < len(new)
    rewarded = complete(client, extra_body=IDS | {"repetition_penalty": 0.2}).choices[0].token_ids
    assert rewarded == greedy(model, "the cat", 8, repetition_penalty=0.2) != greedy(model, "the cat", 8)


def test_a_chat_with_log_probabilities(client, model):
    prompt = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    new, options = greedy(model, prompt, 10), {"max_completion_tokens": 10, "logprobs": True, "top_logprobs": 3}
    (choice,) = chat(client, **options).choices
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(model, new))
    entries, expected = choice.logprobs.content, log_probs(model, prompt + new)[len(prompt) - 1 : -1].topk(3).values
    np.testing.assert_allclose([[top.logprob for top in each.top_logprobs] for each in entries], expected, atol=1e-4)
    assert b"".join(bytes(each.bytes) for each in entries).decode(errors="replace") == model.tokenizer.decode(new)

    with client.chat.completions.stream(model="plain", messages=CHAT, temperature=0, **options | {"n": 2}) as stream:
        list(stream)
        for streamed in stream.current_completion_snapshot.choices:
            assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
            assert [each.token for each in streamed.logprobs.content] == [each.token for each in entries]


def test_what_chat_pages_send(client, caplog):
    parts = [{"type": "text", "text": "Où est "}, {"type": "text", "text": "the cat?"}]
    earlier = chat(client, max_tokens=2).choices[0].message
    sent = [{"role": "developer", "content": "Be brief.", "name": None}, {"role": "user", "content": parts}]
    meant = [*CHAT, {"role": "assistant", "content": earlier.content}, CHAT[1]]
    nulls = dict.fromkeys(("seed", "stop", "n", "logit_bias", "top_p", "stream_options", "audio", "max_tokens"))
    neutral = {"tools": [], "tool_choice": "auto", "store": False, "response_format": {"type": "text"}, "user": "ada"}
    with caplog.at_level("INFO", "workbench.serving"):
        reply = chat(client, [*sent, earlier.model_dump(), CHAT[1]], max_completion_tokens=4, **nulls, **neutral)
    assert reply.choices == chat(client, meant, max_tokens=4).choices
    assert "'ada'" in caplog.text


def test_a_chat_goes_on_to_the_end_of_the_context_and_from_the_assistants_words(client, model):
    reply = chat(client, [{"role": "assistant", "content": "a" * 235}], extra_body=IDS | {"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (256, "length")
    assert model.tokenizer.decode(reply.choices[0].prompt_token_ids).endswith("aaa")


def test_edits_of_a_request_come_after_those_of_its_model(client, model):
    reference = wb.capture(model, ["one", "the other"], "post_act", layers=[1, 2])
    edits = [
        wb.ablate("post_mlp", layers=1, neurons=range(20)),
        wb.ablate("post_act", layers=2, method="mean", reference=reference),
        wb.ablate("post_act", layers=1, method="resample", reference=reference, positions="prompt"),
        wb.steer("model.norm", direction(1), positions=[-1, 9]),
    ]
    sent = [edits[0].to_json(), *(json.loads(edit.to_json()) for edit in edits[1:])]
    reply = complete(client, model="steered", extra_body=IDS | {"edits": sent})
    assert reply.choices[0].token_ids == greedy(model, "the cat", 8, HOOKS["steered"] + edits)


@pytest.mark.parametrize("variables", [["post_mlp", "unreduced_loss"], ["post_mask_attn_weights"], ["unreduced_loss"]])
@pytest.mark.parametrize("stream", [False, True])
def test_activations_are_those_of_a_capture(client, model, variables, stream):
    layers = None if variables == ["unreduced_loss"] else [1, 3]
    prompts, asked = ["the cat", "é"], IDS | {"capture": variables, "layers": layers}
    stop = complete(client, model="steered").choices[0].text[2]
    reply = complete(client, prompts, "steered", stop=stop, stream=stream, extra_body=asked)
    chunks = list(reply) if stream else [reply]
    choices = sorted((each for chunk in chunks for each in chunk.choices if each.finish_reason), key=lambda c: c.index)
    assert choices[0].finish_reason == "stop"
    ids = [choice.prompt_token_ids + choice.token_ids for choice in choices]
    expected = wb.capture(model, ids, variables, layers=layers, hooks=HOOKS["steered"])
    found = xr.Dataset.from_dict(chunks[-1].activations).astype("float32")
    assert found.token_text.values.tolist() == expected.token_text.values.tolist()
    for name in variables:
        assert found[name].dims == expected[name].dims
        np.testing.assert_allclose(found[name], np.nan_to_num(expected[name], nan=np.nan), atol=1e-4)


@pytest.mark.parametrize("root", ["/v1", ""])
def test_tokenize_and_detokenize(server, model, root):
    ids = model.tokenizer("the café").input_ids
    assert send(server, f"{root}/tokenize", {"prompt": "the café"})[1]["tokens"] == ids
    assert send(server, f"{root}/tokenize", {"prompt": "the café", "add_special_tokens": False})[1]["tokens"] == ids[1:]
    assert send(server, f"{root}/detokenize", {"model": "steered", "tokens": ids}) == (200, {"prompt": "<s>the café"})
    templated = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert send(server, f"{root}/tokenize", {"messages": CHAT})[1]["tokens"] == templated
    assert send(server, f"{root}/tokenizer_info")[1]["eos_token"] == "</s>"


def test_an_offloaded_model(model, tmp_path):
    model.save_pretrained(tmp_path)
    offloaded = wb.load(tmp_path, tokenizer=model.tokenizer, memory=400_000, device="cpu")
    with wb.serve(offloaded, HOOKS) as server:
        reply = complete(client_of(server), ["the cat", "é"], "steered", extra_body=IDS)
    assert [each.token_ids for each in reply.choices] == [
        greedy(model, p, 8, HOOKS["steered"]) for p in ("the cat", "é")
    ]
