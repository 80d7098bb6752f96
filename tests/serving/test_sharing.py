"""Requests share the model with one another and with a notebook, and none can tell."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest
import torch

import workbench as wb
from tests.serving.served import HOOKS, Gate, client_of, complete, connect, direction, greedy, send, small_model

IDS = {"return_token_ids": True}
LONG = {"model": "held", "prompt": "the cat", "max_tokens": 240, "ignore_eos": True}


@contextmanager
def held(model, hooks=HOOKS, **options):
    """A server with a model "held", whose passes wait for the gate."""
    gate = Gate()
    with (
        wb.serve(model, {"held": gate.hook, **hooks}, name="plain", **options) as server,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            yield server, gate, pool
        finally:
            gate.opened.set()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def open_requests(server):
    return len(server._listener._admission._open)


def together(server, gate, pool, bodies):
    """The answers to requests that all start in the same step."""
    first = pool.submit(send, server, "/v1/completions", LONG | {"max_tokens": 1})
    assert gate.entered.wait(60)
    answers = [pool.submit(send, server, "/v1/completions", body) for body in bodies]
    until(lambda: open_requests(server) + sum(answer.done() for answer in answers) == 1 + len(bodies))
    gate.opened.set()
    assert first.result()[0] == 200
    return [answer.result() for answer in answers]


def asking(prompt, edits=(), **more):
    edits = [edit.to_json() for edit in edits]
    return {"model": "plain", "prompt": prompt, "max_tokens": 10, "temperature": 0, "edits": edits} | IDS | more


def test_requests_with_different_edits_share_each_pass(model, monkeypatch):
    edits = [[wb.steer("post_mlp", direction(n), layers=n % 4, strength=2.0)] for n in range(4)]
    edits += [[wb.ablate("attn_weighted_values", heads=[(1, 2)])], []]
    prompts = [f"the cat {'x' * n}" for n in range(6)]
    expected = [greedy(model, prompt, 10, own) for prompt, own in zip(prompts, edits, strict=True)]
    embed, passes = torch.nn.functional.embedding, []
    with held(model) as (server, gate, pool):
        complete(client_of(server), prompts)  # the checks of the model make passes too
        monkeypatch.setattr(
            torch.nn.functional, "embedding", lambda *args, **more: passes.append(1) or embed(*args, **more)
        )
        answers = together(server, gate, pool, list(map(asking, prompts, edits, strict=True)))
    assert [status for status, _ in answers] == [200] * 6, answers
    assert [answer["choices"][0]["token_ids"] for _, answer in answers] == expected
    assert 10 <= len(passes) <= 30  # one after another, they would take 60


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
def test_requests_that_fail_or_see_every_key_harm_no_other(kind):
    model = small_model(kind)
    overflow = wb.steer("post_mlp", direction(0) * 1e30, layers=0, strength=1e30)
    unmasked = wb.ablate("post_mlp" if kind == "mamba" else "post_mask_attn_weights", layers=1)
    bodies = [
        asking("the cat"),
        asking("the overflowing one", [overflow]),
        asking("the cat", model="broken"),
        asking("unmasked", [unmasked]),
        asking("a", [wb.steer("lm_head", direction(0))]),
        asking("é", capture="post_mlp"),
    ]
    with held(model, {"broken": wb.Hook("post_mlp", lambda x, ctx: {}["key"], layers=1)}) as (server, gate, pool):
        statuses, answers = zip(*together(server, gate, pool, bodies), strict=True)
        assert send(server, "/v1/completions", bodies[0])[1]["choices"] == answers[0]["choices"]
    assert statuses == (200, 400, 500, 200, 400, 200)
    assert "KeyError" in answers[2]["error"]["message"]
    for index, hooks in ((0, []), (3, [unmasked]), (5, [])):
        assert answers[index]["choices"][0]["token_ids"] == greedy(model, bodies[index]["prompt"], 10, hooks)


def test_a_failure_in_a_stream_is_its_last_event(model):
    def fail_late(x, ctx):
        if ctx.positions.max() > 8:
            raise SystemExit("enough")

    with wb.serve(model, {"late": wb.Hook("post_mlp", fail_late, layers=0)}, name="plain") as server:
        stream = complete(client_of(server), model="late", stream=True)
        with pytest.raises(openai.APIError, match="SystemExit: enough"):
            list(stream)
        assert complete(client_of(server), extra_body=IDS).choices[0].token_ids == greedy(model, "the cat", 8)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_row_or_its_place_in_the_queue(model, stream):
    with held(model, rows=1, max_queue=2) as (server, gate, _):
        with closing(connect(server)) as running, closing(connect(server)) as waiting:
            for connection in (running, waiting):
                headers = {"Authorization": f"Bearer {server.token}"}
                connection.request("POST", "/v1/completions", json.dumps(LONG | {"stream": stream}), headers)
            until(lambda: gate.entered.is_set() and open_requests(server) == 2)
            with pytest.raises(openai.RateLimitError, match="holds 2"):
                complete(client_of(server))
        until(lambda: not open_requests(server))
        gate.opened.set()
        assert complete(client_of(server), extra_body=IDS).choices[0].token_ids == greedy(model, "the cat", 8)
        assert gate.passes == 1


def test_a_capture_holds_nothing_of_its_company(model):
    with held(model) as (server, gate, pool):
        first = pool.submit(send, server, "/v1/completions", LONG | {"max_tokens": 1})
        assert gate.entered.wait(60)
        bodies = [asking([5, 6], capture="logits"), asking("a" * 200, n=4)]
        answers = [pool.submit(send, server, "/v1/completions", body) for body in bodies]
        until(lambda: open_requests(server) == 3)
        (text,) = next(job for job in server._listener._admission._open if job.request.capture).texts
        gate.opened.set()
        assert [answer.result()[0] for answer in (first, *answers)] == [200] * 3
    recordings = {recording for recording, _, _ in text.records}
    assert sum(x.numel() for each in recordings for x in each.values.values()) == len(text.ids) * len(model.tokenizer)


def test_open_captures_are_bounded_together(model):
    body = LONG | {"prompt": [5], "max_tokens": 1, "capture": "post_mlp", "layers": 0}
    with held(model, max_capture_bytes=512) as (server, gate, pool):
        answers = [pool.submit(send, server, "/v1/completions", body) for _ in range(8)]
        until(lambda: open_requests(server) == 8)
        assert send(server, "/v1/completions", body)[0] == 429
        gate.opened.set()
        assert [answer.result()[0] for answer in answers] == [200] * 8


def test_hooks_cross_neither_from_a_cell_nor_to_one(model):
    plain, steered = greedy(model, "the cat", 8), greedy(model, "the cat", 8, HOOKS["steered"])
    edits = {"edits": [HOOKS["steered"][0].to_json()]}
    with held(model) as (server, gate, pool):
        reply = pool.submit(complete, client_of(server), model="held", extra_body=IDS | edits)
        assert gate.entered.wait(60)  # the server is in the middle of a pass
        assert greedy(model, "the cat", 8) == wb.generate(model, "the cat", max_new_tokens=8).token_ids[0] == plain
        assert gate.passes == 1
        with wb.PrecomputeContext(hooks=wb.ablate("mlp_residual")).attach(model):
            gate.opened.set()
            assert reply.result().choices[0].token_ids == steered
            assert complete(client_of(server), extra_body=IDS).choices[0].token_ids == plain


def test_a_cell_and_the_server_do_not_share_the_tokenizers_settings(client, model):
    expected = model.tokenizer("the long prompt").input_ids
    model.tokenizer("the long prompt", truncation=True, max_length=2)
    reply = complete(client, "the long prompt", extra_body=IDS | {"capture": "post_mlp"})
    assert reply.choices[0].prompt_token_ids == expected
    assert model.tokenizer.backend_tokenizer.truncation["max_length"] == 2


def test_stopping_ends_the_open_requests(model):
    with held(model) as (server, gate, pool):
        answer = pool.submit(send, server, "/v1/completions", LONG)
        assert gate.entered.wait(60)
        stopped = pool.submit(server.stop)
        assert answer.result()[0] == 503
        gate.opened.set()
        stopped.result()
    assert gate.passes == 1
