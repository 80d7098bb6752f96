"""A request that cannot be served gets OpenAI's error form, which names the field."""

import json
import tracemalloc
from contextlib import closing

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params

import workbench as wb
from tests.serving.served import CHAT, client_of, complete, connect, send
from workbench.serving.edits import read_edits
from workbench.serving.protocol import Chat, Completion

GOOD = {"model": "plain", "prompt": "the cat", "max_tokens": 2}
GOOD_CHAT = {"model": "plain", "messages": CHAT, "max_tokens": 2}
STEER = {"edit": "steer", "variable": "post_mlp", "vector": [1.0] * 64}


def assert_refused(answer, status, param, words):
    assert answer[1].keys() == {"error"}
    error = answer[1]["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (answer[0], error["param"]) == (status, param), error
    assert words in error["message"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"temprature": 1}, "Did you mean `temperature`"),
        ({"unheard_of": None}, "not a known field"),
        ({"temperature": -1}, "greater than or equal to 0"),
        ({"temperature": "1"}, "valid number"),
        ({"max_tokens": 1.5}, "valid integer"),
        ({"n": True}, "valid integer"),
        ({"n": 257}, "queue holds 256"),
        ({"logprobs": 21}, "20"),
        ({"prompt": None}, "required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["a", []]}, "empty"),
        ({"prompt": [1, "a"]}, "valid string"),
        ({"prompt": [5, 267]}, "id 267, outside"),
        ({"prompt": [[5], [-1]]}, "id -1, outside"),
        ({"prompt": [2**70]}, "outside"),
        ({"prompt": [5] * 255}, "max_tokens=1 at most"),
        ({"prompt": "a" * 1_000_001}, "1,000,001 characters"),
        ({"stop": ""}, "at least 1 character"),
        ({"suffix": "end"}, "does not support"),
        ({"best_of": 3}, "can only equal"),
        ({"logit_bias": {"267": 1}}, "outside"),
        ({"logit_bias": {"cat": 1}}, "token ids"),
        ({"logit_bias": {"5": 101}}, "-100 to 100"),
        ({"stream_options": {"include_usage": True}}, "needs `stream`"),
        ({"layers": [0]}, "names no variable"),
        ({"capture": "post_mpl"}, "post_mlp"),
        ({"capture": "lm_head"}, "named variables"),
        ({"edits": [{"edit": "eval"}]}, "one of ablate, clamp"),
        ({"edits": ["{"]}, "Expecting"),
        ({"edits": [STEER | {"fn": "print"}]}, "fn"),
        ({"edits": [STEER | {"layers": 4}]}, "no layer 4"),
        ({"edits": [STEER | {"vector": [1.0] * 63}]}, "shape (63,)"),
        ({"edits": [STEER | {"vector": [None] * 64}]}, "only numbers"),
        ({"edits": [STEER | {"positions": -9}]}, "no position -9"),
        ({"edits": [STEER | {"positions": 99}]}, "change nothing"),
        ({"edits": [STEER | {"positions": list(range(3000))}] * 2}, "6,000 positions"),
        ({"edits": [STEER | {"positions": {"data": list(range(5000)), "dims": ["a"]}}]}, "5,000 positions"),
        ({"edits": [STEER | {"strength": [1, 2]}]}, "2 values"),
        ({"edits": [STEER | {"variable": "lm_head"}]}, "shape (64,)"),
        ({"edits": [{"edit": "ablate", "variable": "attn_weighted_values", "heads": 4}]}, "no head 4"),
        ({"edits": [{"edit": "ablate", "variable": "unreduced_loss"}]}, "no token"),
    ],
    ids=lambda value: str(value)[:50],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_wrong_field(server, change, words, stream):
    body = GOOD | {"stream": stream and "stream_options" not in change} | change
    assert_refused(send(server, "/v1/completions", body), 400, next(iter(change)), words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": []}, "at least 1"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": None}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "only parts"),
        ({"messages": [{"role": "user", "content": "a", "name": "Ada"}]}, "does not read"),
        ({"messages": [{"role": "user", "content": "a" * 300}]}, "context of 256"),
        ({"tools": [{"type": "function"}]}, "does not support"),
        ({"response_format": {"type": "json_object"}}, "does not support"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "differ"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_wrong_field_of_a_chat(server, change, words):
    assert_refused(send(server, "/v1/chat/completions", GOOD_CHAT | change), 400, next(iter(change)), words)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[1]", b"\xff", b'{"n": NaN}', b"[" * 100_000, b'{"prompt": "\\ud800"}'], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    assert_refused(send(server, "/v1/completions", body), 400, None, "JSON")


def test_what_does_not_exist(server, client):
    with pytest.raises(openai.NotFoundError, match="steered") as caught:
        complete(client, model="gpt-4")
    assert caught.value.code == "model_not_found"
    assert_refused(send(server, "/v1/models/gpt-4"), 404, "model", "no model")
    assert_refused(send(server, "/v1/embeddings", GOOD), 404, None, "/v1/embeddings")
    assert_refused(send(server, "/v1/completions"), 405, None, "GET")
    assert_refused(send(server, "/v1/detokenize", {"tokens": [267]}), 400, "tokens", "outside")
    assert_refused(send(server, "/v1/tokenize", {}), 400, "prompt", "either")


def test_every_field_of_the_real_client_is_known():
    for form, module in ((Completion, completion_create_params), (Chat, chat_params)):
        assert module.CompletionCreateParamsBase.__annotations__.keys() <= {*form.model_fields, *form.unsupported}


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 300)
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "5", "post_mlp"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["5", "data", "dims"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.sampled_from([*Completion.model_fields, *STEER, "strength", "positions", "reference"]), JSON)
def test_any_value_is_served_or_is_the_clients_fault(server, name, value):
    change = {name: value} if name in Completion.model_fields else {"edits": [STEER | {name: value}]}
    status, answer = send(server, "/v1/completions", GOOD | change)
    assert status in (200, 400, 404), answer
    assert ("choices" if status == 200 else "error") in answer


@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions", "/tokenize", "/docs"])
def test_every_path_needs_the_token(server, path):
    for given_as in ("", "Bearer", "Bearer é", f"Bearer {server.token[:-1]}", f"Basic {server.token}", server.token):
        assert_refused(send(server, path, GOOD, {"Authorization": given_as}), 401, None, "API key")
    assert_refused(send(server, path, headers={}), 401, None, "API key")


def test_stated_limits(model):
    limits = {"max_body_bytes": 2000, "max_tokens": 20, "max_capture_bytes": 4 * 64 * 10}
    with wb.serve(model, name="plain", **limits) as server:
        body = json.dumps(GOOD).encode().ljust(2000)
        assert send(server, "/v1/completions", body)[0] == 200
        for too_long in (body + b" ", iter([body, b" "]), body * 2000):
            assert_refused(send(server, "/v1/completions", too_long), 413, None, "2,000 bytes")
        with closing(connect(server)) as connection:  # the answer does not wait for the body
            headers = {"Authorization": f"Bearer {server.token}", "Content-Length": str(10**12)}
            connection.request("POST", "/v1/completions", headers=headers)
            assert connection.getresponse().status == 413

        client, capture = client_of(server), {"capture": "post_mlp", "layers": 0}
        assert complete(client, [5] * 12, max_tokens=8).choices
        with pytest.raises(openai.BadRequestError, match="context of 20"):
            complete(client, [5] * 13, max_tokens=8)
        assert complete(client, [5] * 8, max_tokens=2, extra_body=capture).activations
        with pytest.raises(openai.BadRequestError, match="2,816 bytes"):
            complete(client, [5] * 8, max_tokens=3, extra_body=capture)
        with pytest.raises(openai.BadRequestError, match="log-probabilities"):
            complete(client, n=4, logprobs=20)


def array(data, dims, **more):
    return {"data": data, "dims": dims, **more}


LONG, WORDS = array(list(range(3000)), ["a"]), ["a" * 10_000, *[""] * 3000]
RESAMPLE = {"edit": "ablate", "variable": "post_mlp", "method": "resample"}


@pytest.mark.parametrize(
    "edit",
    [
        STEER | {"vector": array([1.0] * 64, ["a"], dtype="U1000000")},
        STEER | {"vector": array([1.0] * 64, ["a"], dtype="(1000,1000)f8")},
        STEER | {"vector": array(0.0, ["a", "b"], coords={"a": LONG, "b": LONG | {"dims": ["b"]}})},
        STEER | {"vector": array(WORDS, ["a"])},
        STEER | {"vector": LONG | {"coords": {"a": array(WORDS, ["a"])}}},
        STEER | {"vector": array([[0.0]] * 3000, ["layer", "a"], coords={"layer": array([0] * 3000, ["layer"])})},
        STEER | {"vector": WORDS},
        STEER | {"positions": list(range(5000))},
        {"edit": "ablate", "variable": "post_act", "neurons": [WORDS]},
        RESAMPLE | {"reference": array([[0.0] * 3000], ["token", "hidden"])},
        RESAMPLE | {"reference": array([[[0.0]] * 64], ["token", "hidden", "more"])},
        RESAMPLE | {"variable": "lm_head", "reference": array([[0.0] * 3000], ["token", "hidden"])},
    ],
    ids=range(12),
)
def test_a_small_edit_cannot_ask_for_much_memory(model, edit):
    read_edits([STEER], model)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"must|may list|twice|shape|named variables"):
            read_edits([edit], model)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
