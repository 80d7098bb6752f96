"""What holds for every kind of edit: it is right in every call, it is data, and it tells the engine the truth."""

import functools
import pickle

import numpy as np
import pytest
import torch
import xarray as xr

import workbench as wb
from tests.by_hand import close
from tests.decoding.test_replaying import Bench
from tests.hooks.edits.cases import LAYER, PROMPTS, TWINS, cases_for, expected_logits, normal, put
from tests.tiny import tiny_model
from tests.weights.test_offload import offloaded
from workbench.inputs.rows import Row

FAMILIES = ["llama", "gpt2", "opt", "gpt_neox", "gemma2", "bloom", "qwen3_moe", "mamba"]
NAMES = [
    *(f"replace: {way}" for way in ("one row", "rows in turn", "rows by sample", "a capture")),
    *("noise", "project_out", "clamp", "ablate: by position", "ablate: paired"),
]


@functools.cache
def model_of(kind="llama"):
    return wb.load(tiny_model(kind))


@pytest.fixture(params=NAMES)
def case(request):
    return cases_for(model_of())[request.param]


@pytest.mark.parametrize("kind", FAMILIES)
def test_capture_and_generation_give_what_plain_torch_gives_each_sample_alone(kind):
    model = model_of(kind)
    for edit, change in cases_for(model).values():
        captured = wb.capture(model, PROMPTS, "logits", hooks=edit)
        out = wb.generate(model, PROMPTS, edit, "logits", max_new_tokens=2, eos_token_id=None)
        for sample, ids in enumerate(PROMPTS):
            expected = expected_logits(model, change, sample, ids + out.token_ids[sample])
            close(captured.logits.wb.select(sample=sample), expected[: len(ids)])
            close(out.activations.logits.wb.select(sample=sample), expected)


def test_in_a_padded_call_of_the_model_itself(case):
    (edit, change), model = case, model_of()
    ids = torch.tensor([[0] * (9 - len(ids)) + ids for ids in PROMPTS])
    logits = model(ids, attention_mask=ids > 0, pctx=wb.PrecomputeContext(hooks=edit)).logits
    for sample, own in enumerate(PROMPTS):
        close(logits[sample, -len(own) :].detach(), expected_logits(model, change, sample, own))


def test_in_every_cell_of_a_sweep(case):
    (edit, change), model = case, model_of()
    clean = [[*ids[:3], 7, *ids[4:]] for ids in PROMPTS]
    found = wb.patch(model, clean, PROMPTS, "pre_block", layers=0, metric=wb.logit(5), hooks=edit)
    for sample, ids in enumerate(PROMPTS):
        unpatched, patched = (expected_logits(model, change, sample, own)[-1, 5] for own in (ids, clean[sample]))
        cells = found.sel(sample=sample, layer=0)
        close(cells.sel(position=[2, 3, 4]), torch.stack([unpatched, patched, unpatched]))


def test_with_long_answers(case):
    (edit, change), model, answers = case, model_of(), ([5, 6, 7], [8, 9])
    metric = wb.log_prob([answers[0]] * 4) - wb.log_prob([answers[1]] * 4)
    found = wb.score(model, PROMPTS, metric, hooks=edit)
    for sample, ids in enumerate(PROMPTS):
        first, second = (
            expected_logits(model, change, sample, ids + own)
            .log_softmax(-1)[len(ids) - 1 :][range(len(own)), own]
            .sum()
            for own in answers
        )
        close(found[sample], first - second)


def test_in_the_corrupt_runs_alone(case):
    (edit, change), model = case, model_of()
    found = wb.patch(model, PROMPTS, PROMPTS, "post_mlp", layers=LAYER, metric=wb.logit(5), corrupt_hooks=edit)
    for sample, ids in enumerate(PROMPTS):
        for at in (1, 2, len(ids) - 1):

            def restored(sample, length, x, at=at):
                return put(change(sample, length, x.clone()), at, x[at])

            close(
                found.sel(sample=sample, layer=LAYER, position=at), expected_logits(model, restored, sample, ids)[-1, 5]
            )


def test_it_is_data(case):
    (edit, _), model = case, model_of()
    for twin in (pickle.loads(pickle.dumps(edit)), wb.Edit.from_json(edit.to_json())):
        assert (twin, hash(twin), twin.fingerprint()) == (edit, hash(edit), edit.fingerprint())
        xr.testing.assert_equal(*(wb.capture(model, PROMPTS, "post_mlp", hooks=each) for each in (twin, edit)))


def test_other_values_make_another_edit():
    makers = [
        lambda x: wb.replace("post_mlp", x),
        lambda x: wb.project_out("post_mlp", x),
        lambda x: wb.clamp("post_mlp", x, 1),
        lambda x: wb.clamp("post_mlp", torch.ones(64), x[0]),
        lambda x: wb.noise("post_mlp", x[0].abs()),
    ]
    edits = [make(normal(64, seed=seed)) for make in makers for seed in (0, 1)]
    assert len(set(edits)) == len({edit.fingerprint() for edit in edits}) == len(edits)


def test_effects_are_equal_only_where_the_edit_does_the_same(case):
    (edit, change), x = case, normal(9, 64, seed=5)
    effects = edit.effects([Row(sample, np.array(ids)) for sample, ids in enumerate(PROMPTS)])
    results = [change(sample, len(ids), x[: len(ids)].clone()) for sample, ids in enumerate(PROMPTS)]
    for (chosen, key), result in zip(effects, results, strict=True):
        assert chosen.tolist() == (result != x[: len(result)]).any(1).tolist()
        for (others, other_key), other in zip(effects, results, strict=True):
            if key == other_key or not edit.differs_by_sample():
                both = np.flatnonzero(chosen[:6] & others[:6]) if edit.differs_by_sample() else slice(6)
                close(result[both], other[both])


def test_a_step_is_replayed_only_with_edits_that_allow_it(case, monkeypatch):
    (edit, _), bench = case, Bench("cpu", monkeypatch)
    bench.compare(bench.model(), PROMPTS, edit, capture="post_mlp")
    assert bool(bench.counts) == edit.is_replayable()


def test_offloaded(tmp_path):
    model = model_of()
    model.save_pretrained(tmp_path)
    streamed = offloaded(tmp_path)
    for edit, _ in cases_for(model).values():
        close(*(wb.score(each, PROMPTS, wb.logit(5), hooks=edit) for each in (streamed, model)))


def test_in_16_bits_an_edit_is_rounded_once():
    model, narrow = model_of(), wb.load(tiny_model("llama"), dtype=torch.bfloat16)
    kept = []
    keep = wb.Hook("post_mlp", lambda x, _: kept.append(x[0].detach().float()), LAYER)
    for edit, change in cases_for(model).values():
        narrow(torch.tensor(PROMPTS[:1]), pctx=wb.PrecomputeContext(hooks=[keep, edit, keep]))
        before, after = kept[-2:]
        torch.testing.assert_close(after, change(0, len(before), before), rtol=2**-8, atol=1e-4)


def test_a_result_marks_the_tokens_that_were_edited(tmp_path):
    model, prompts = model_of(), [PROMPTS[0], PROMPTS[2]]
    edits = [wb.noise("post_mlp", 0.1, positions=1), wb.project_out("post_mlp", normal(64), positions="response")]
    for to in (None, tmp_path / "acts"):
        acts = wb.capture(model, prompts, "post_mlp", 0, hooks=edits, to=to)
        assert acts.position[acts.edited].values.tolist() == [1, 5, 1, 6]
    assert wb.capture(model, prompts, "post_mlp", 0, hooks=edits, tokens=[1, 2]).edited.values.tolist() == [1, 0, 1, 0]
    assert acts.wb.select(position=1).wb.pool()["edited"].values.tolist() == [True, True]  # like any constant label
    for beams in (1, 2):
        options = {"max_new_tokens": 2, "eos_token_id": None, "num_beams": beams}
        acts = wb.generate(model, prompts, edits, "post_mlp", 0, **options).activations
        assert acts.position[acts.edited].values.tolist() == [1, 5, 6, 7, 1, 6, 7, 8]
    with wb.PrecomputeContext(hooks=wb.ablate("post_act", positions=-1)).attach(model):
        acts = wb.generate(model, prompts, None, "post_mlp", 0, max_new_tokens=2, eos_token_id=None).activations
    assert acts.position[acts.edited].values.tolist() == [5, 6]


def test_no_mark_without_edits_and_none_over_a_label():
    model, function = model_of(), wb.Hook("post_mlp", lambda x, ctx: x / 2)
    assert "edited" not in wb.capture(model, TWINS, "post_mlp", 0, hooks=function).coords
    acts = wb.capture(model, TWINS, "post_mlp", 0, tokens=0, hooks=wb.ablate("post_act"), labels={"edited": [*"abcd"]})
    assert acts.edited.values.tolist() == [*"abcd"]


def test_a_store_without_the_mark_resumes_without_it(tmp_path, monkeypatch):
    capture = functools.partial(wb.capture, model_of(), variables="post_mlp", hooks=wb.ablate("post_act"), to=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("workbench.results.layout.Layout.mark_edits", lambda *_, **__: None)
        capture(PROMPTS[:2])
    acts = capture(PROMPTS, resume=True)
    assert (acts.sample.max(), "edited" in acts.coords) == (3, False)
