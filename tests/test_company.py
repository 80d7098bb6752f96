"""A sample's result does not depend on the other samples, requests or answers that run beside it."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.serving.served import Gate, direction, send, small_model

TEXTS = ["a cat", "b big dog", "c other cat"]


@pytest.fixture(scope="module")
def model():
    return wb.load(small_model())


def test_a_divergence_under_an_attached_function(model):
    def divergence(texts):
        return wb.score(model, texts, wb.kl_divergence(), hooks=wb.ablate("mlp_residual", 3)).values

    vector = direction(0)
    with wb.PrecomputeContext(hooks=wb.Hook("post_mlp", lambda x, ctx: x + vector, layers=0)).attach(model):
        np.testing.assert_allclose(divergence(TEXTS), [divergence([text])[0] for text in TEXTS], rtol=1e-3)


def test_requests_to_one_resampling_model(model):
    gate, reference = Gate(), wb.capture(model, TEXTS, "post_mlp")
    edit = wb.ablate("post_mlp", 0, method="resample", reference=reference, positions="prompt")
    with wb.serve(model, {"gate": gate.hook, "edited": edit}) as server, ThreadPoolExecutor(3) as pool:

        def ask(prompt, name="edited"):
            request = {"model": name, "prompt": prompt, "max_tokens": 2, "temperature": 0, "logprobs": 1}
            return send(server, "/v1/completions", request)[1]["choices"][0]["logprobs"]["token_logprobs"]

        alone = list(map(ask, TEXTS[:2]))
        gate.entered.clear()
        gate.opened.clear()
        pool.submit(ask, "x", "gate")
        assert gate.entered.wait(30)
        waiting = [pool.submit(ask, text) for text in TEXTS[:2]]
        time.sleep(0.5)
        gate.opened.set()
        np.testing.assert_allclose([each.result() for each in waiting], alone, atol=1e-4)


def test_an_edit_that_would_show_the_prompt_its_answer_is_refused(model):
    with pytest.raises(ValueError, match="see the later tokens"):
        wb.score(model, "a cat", wb.log_prob("xyz"), hooks=wb.ablate("post_mask_attn_weights", 1))


def test_a_span_is_found_in_each_text_of_its_prompt(model):
    options = {"capture": "post_mlp", "max_new_tokens": 1, "do_sample": True, "num_return_sequences": 2, "seed": 0}
    acts = wb.generate(model, ["a XY", "QZ b"], **options).activations
    assert acts.wb.select(position=wb.span(["XY", "QZ"]))["token_text"].values.tolist() == list("XYXYQZQZ")


def test_a_label_may_be_called_edited(model):
    acts = wb.capture(model, TEXTS, "post_mlp", 1, labels={"edited": [True, False, True]})
    assert acts.wb.pool()["edited"].values.tolist() == [True, False, True]


@pytest.mark.parametrize("make", [wb.steer, wb.project_out, wb.replace])
def test_the_values_of_one_head_do_not_go_to_the_others(model, make):
    values = wb.capture(model, TEXTS, "attn_weighted_values", 1)["attn_weighted_values"].isel(token=1)
    make("attn_weighted_values", values)
    for heads in (0, [3, 2, 1, 0]):
        with pytest.raises(ValueError, match="for every head, in order"):
            make("attn_weighted_values", values.sel(head=heads))
