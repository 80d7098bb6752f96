"""Each kind of edit can be sent in a request, within bounds."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr

import workbench as wb
from tests.features.modules import Plain
from tests.hooks.edits.cases import normal
from tests.serving.served import client_of, complete, greedy, send, text_of
from tests.serving.test_refusals import GOOD, array, assert_refused

PROMPTS = ["a cat sat", "my cat"]
PROJECT = {"edit": "project_out", "variable": "post_mlp", "directions": [[1.0] * 64]}
NOISE = {"edit": "noise", "variable": "post_mlp", "std": 1}


def test_a_request_gives_what_generate_gives(server, model):
    twins = wb.capture(model, ["a rat ran", "no rat"], ["post_act", "attn_weighted_values"], 2)
    paired = wb.ablate("attn_weighted_values", 2, 1, method="paired", reference=twins, positions=[1, 2])
    edits = [
        wb.noise("post_tok_embeddings", [0.1, 0.2], positions=wb.span(["sat", "my"])),
        wb.replace("post_mlp", normal(2, 64), 0, wb.span("cat")),
        wb.project_out("post_mlp", normal(2, 64), positions="response"),
        wb.clamp("mlp_residual", normal(64), 2.0, positions=1),
        wb.ablate("post_act", 2, method="mean", by="position", reference=twins, positions=2),
        paired,
    ]
    body = {"prompt": PROMPTS, "temperature": 0, "capture": ["post_mlp"], "edits": [edit.to_json() for edit in edits]}
    status, answer = send(server, "/v1/completions", GOOD | body)
    assert status == 200, answer
    found = xr.Dataset.from_dict(answer["activations"]).astype("float32")
    expected = wb.generate(model, PROMPTS, edits, "post_mlp", max_new_tokens=2).activations
    xr.testing.assert_allclose(found, expected, atol=1e-4)
    assert 0 < found.edited.mean() < 1


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ([PROJECT | {"directions": [[1.0]] * 600}] * 2, "1,200 directions"),
        ([PROJECT | {"directions": array([[1.0] * 2000], ["hidden", "a"])}], "2,000 directions"),
        ([PROJECT | {"directions": [[1.0] * 8]}], "shape (1, 8)"),
        ([{"edit": "clamp", "variable": "post_mlp", "direction": [[1.0]] * 2000, "value": 1}], "2,000 directions"),
        ([{"edit": "replace", "variable": "post_mlp", "values": [[[1.0] * 64]] * 2}], "2 values"),
        ([{"edit": "replace", "variable": "post_mlp", "values": [[1.0] * 64] * 9, "positions": -1}], "9 rows"),
        ([NOISE | {"std": [1, 2]}], "2 values"),
        ([NOISE | {"positions": {"span": "dog"}}], "dog"),
        ([NOISE | {"positions": {"span": "cat", "index": [[None, None, None]] * 5000}}], "5,000 positions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_that_does_not_fit_is_refused(server, edits, words):
    assert_refused(send(server, "/v1/completions", GOOD | {"edits": edits}), 400, "edits", words)


def test_named_edits_of_features_hold_for_their_own_requests_alone(model):
    sae, transcoder = wb.Features(Plain(), "attn_weighted_values", 1), wb.Features(Plain(), "pre_mlp", 2, "post_mlp")
    hooks = {
        "steered": [wb.steer(sae, features=7, strength=30), wb.clamp(transcoder, features=3, value=40)],
        "spliced": [wb.splice(transcoder)],
        "plain": [],
    }
    expected = [text_of(model, greedy(model, "the cat", 24, each)) for each in hooks.values()]
    assert len(set(expected)) == 3
    wrong = {"wrong": wb.ablate(sae, features=999)}
    with (
        wb.serve(model, hooks | wrong, name="base") as server,
        client_of(server) as client,
        ThreadPoolExecutor() as pool,
    ):
        replies = pool.map(lambda name: complete(client, model=name, max_tokens=24), hooks)
        assert [reply.choices[0].text for reply in replies] == expected
        assert_refused(send(server, "/v1/completions", GOOD | {"model": "wrong"}), 400, "model", "no feature 999")
        body = GOOD | {"edits": [hooks["spliced"][0].to_json()]}
        assert_refused(send(server, "/v1/completions", body), 400, "edits", "dictionary")
