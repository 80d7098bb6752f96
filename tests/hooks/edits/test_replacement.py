"""Edits that put rows in: `replace`, and ablation by position and from the paired sample."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import by_hand, close, variables_by_hand
from tests.hooks.edits.cases import PROMPTS, TWINS, normal
from tests.hooks.edits.test_every_edit import model_of
from tests.serving.served import small_model
from tests.tiny import tiny_model
from workbench.inputs.rows import Row

HEADS = "attn_weighted_values"


@functools.cache
def twins():
    return wb.capture(model_of(), TWINS, ["post_mlp", HEADS, "attn_probs"])


def under(edit, inputs=PROMPTS, variable="post_mlp", layer=2, **options):
    return wb.capture(model_of(), inputs, variable, layer, hooks=edit, **options)[variable][0]


@given(positions=st.lists(st.sampled_from([0, 1, 2, -1, -2, -3]), min_size=1, unique=True), size=st.integers(1, 40))
def test_rows_go_to_the_positions_in_the_order_listed(positions, size):
    rows = normal(len(positions), 64)
    found = under(wb.replace("post_mlp", rows, 2, positions), batch_tokens=size)
    for sample in range(len(PROMPTS)):
        close(found.wb.select(sample=sample).values[positions], rows)


def test_rows_of_a_capture_go_to_another_layer_and_by_the_order_of_their_samples():
    source = twins().post_mlp
    one = source.wb.select(sample=3, position=-1).sel(layer=[0])
    close(under(wb.replace("post_mlp", one, 2, 5)).wb.select(position=5), one[0].values.repeat(4, 0))
    two = source.isel(token=[16, 7, 17, 8])  # of the samples 2 and 1
    found = under(wb.replace("post_mlp", two, positions=[0, 1]), PROMPTS[:2], tokens=[0, 1])
    close(found, source.sel(layer=2).isel(token=[16, 17, 7, 8]))
    for by_sample in (source.wb.pool(), source.wb.select(position=[4]).wb.by_sample()):
        found = under(wb.replace("post_mlp", by_sample, positions=-1), tokens="last")
        close(found, by_sample.sel(layer=2).squeeze())


def test_rows_go_to_the_tokens_of_a_span_wherever_it_lies():
    model, texts = small_model(), ["xyz is", "so is xyz, no?", "a xyz"]
    source = wb.capture(model, "an owl", "post_mlp", 1, tokens=wb.span("owl"))
    edit = wb.replace("post_mlp", source, positions=wb.span("xyz"))
    assert wb.Edit.from_json(edit.to_json()) == edit
    generated = wb.generate(model, texts, edit, "post_mlp", 1, max_new_tokens=2).activations
    for acts in (wb.capture(model, texts, "post_mlp", 1, hooks=edit), generated):
        assert "".join(acts.token_text[acts.edited].values) == "xyz" * 3
        close(acts.post_mlp[0, acts.edited], np.tile(source.post_mlp[0], (3, 1)))


def test_a_number_sets_neurons_and_a_module_takes_rows():
    found = under(wb.replace("post_act", 5, neurons=[(2, 7)], positions=1), PROMPTS[0], "post_act")
    assert np.argwhere(found.values == 5).tolist() == [[1, 7]]
    rows = normal(4, 1, 64)
    close(under(wb.replace("model.layers.2", rows, positions=0), tokens=0), rows[:, 0])


@pytest.mark.parametrize("variable", [HEADS, "attn_probs", "post_mask_attn_weights", "pre_mask_attn_weights"])
def test_heads_and_patterns_from_the_paired_sample(family, variable):
    reference = wb.capture(family, TWINS, variable, 1)
    edits = [
        wb.ablate(variable, 1, heads=[0, 2], method="paired", reference=reference, positions="prompt"),
        wb.replace(variable, reference, heads=[0, 2], positions="prompt"),
    ]
    theirs = variables_by_hand(family, TWINS[2])[variable, 1]

    def at(name, layer, x):
        return theirs.where(torch.tensor([1, 0, 1, 0]).view(4, 1, 1) > 0, x) if (name, layer) == (variable, 1) else x

    expected = by_hand(family, torch.tensor([PROMPTS[2]]), at)[0][0].detach()
    ids = torch.tensor([[0] * (9 - len(ids)) + ids for ids in PROMPTS])
    positions = ((ids > 0).cumsum(1) - 1).clamp(min=0)
    for edit in edits:
        close(wb.capture(family, PROMPTS, "logits", hooks=edit).logits.wb.select(sample=2), expected)
        padded = family(ids, attention_mask=ids > 0, position_ids=positions, pctx=wb.PrecomputeContext(hooks=edit))
        close(padded.logits[2, 2:].detach(), expected)
        out = wb.generate(family, PROMPTS, edit, "logits", max_new_tokens=2)
        close(out.activations.logits.wb.select(sample=2)[:7], expected)


def test_references_on_disk_in_any_order_and_of_unequal_length(tmp_path):
    stored = wb.capture(model_of(), TWINS, HEADS, 2, to=tmp_path)
    shuffled = stored.isel(token=np.random.default_rng(0).permutation(stored.sizes["token"]))
    means = stored[HEADS][0].wb.by_sample().mean("sample")
    found = under(wb.ablate(HEADS, 2, method="mean", by="position", reference=shuffled), PROMPTS[1], HEADS)
    close(found, means)
    paired = wb.ablate(HEADS, 2, method="paired", reference=shuffled, positions=[1, 4])
    close(under(paired, PROMPTS[::-1], HEADS, tokens=[1, 4]), stored[HEADS][0].wb.select(position=[1, 4]))


def test_values_of_a_wider_model_are_not_cut_to_fit():
    wider = wb.capture(wb.load(tiny_model("llama", hidden_size=128)), TWINS, "post_mlp")
    edits = [wb.ablate("post_mlp", method=method, reference=wider) for method in ("mean", "resample", "paired")]
    for edit in (*edits, wb.replace("post_mlp", wider)):
        with pytest.raises(ValueError, match=r"shape \(128,\), but one of post_mlp has \(64,\)"):
            under(edit)


def by_position(reference, **options):
    return wb.ablate("post_mlp", method="mean", by="position", reference=reference, **options)


def paired(reference, **options):
    return wb.ablate("post_mlp", method="paired", reference=reference, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: wb.replace("post_mlp", normal(4, 64), positions=5),
            r"4 rows for sample \d, and `positions` chooses 1",
        ),
        (lambda: wb.replace("post_mlp", normal(3, 1, 64)), "rows for 3 samples, and there are 4"),
        (lambda: wb.replace("post_mlp", normal(5, 1, 64)), "rows for 5 samples, and there are 4"),
        (lambda: wb.replace("model.layers.1", normal(3, 1, 64)), "rows for 3 samples, but there is a sample 3"),
        (lambda: wb.replace("post_mlp", normal(1, 1, 1, 64)), "more axes"),
        (lambda: wb.replace("post_mlp", normal(8)), r"shape \(8,\)"),
        (lambda: wb.replace("post_mlp", np.nan), "holds NaN"),
        (lambda: wb.replace("post_mlp", twins().wb.by_sample()), "holds NaN"),
        (lambda: wb.replace("post_mlp", "cat"), "takes numbers"),
        (lambda: wb.replace("pre_block", twins()), "and not pre_block"),
        (lambda: wb.replace("post_mlp", twins().sel(layer=[0, 1]), 2, "prompt"), "and not layer 2"),
        (lambda: wb.replace("post_mlp", twins()), "none for the tokens after it"),
        (lambda: by_position(twins().wb.select(sample=0)), "no token at position 6. Capture it"),
        (lambda: by_position(twins()), "position 9. That is after the prompt"),
        (lambda: by_position(twins().drop_vars("position")), "lacks the coordinate 'position'"),
        (lambda: paired(twins().wb.select(sample=[0, 1, 3])), "no token of sample 2 at position 0"),
        (lambda: paired(twins().assign_coords(sample=3 - twins().sample), positions=-1), r"and its pair .* has \d"),
        (lambda: paired(twins(), by="position"), "goes with method='mean'"),
        (lambda: paired(normal(64)), "must be a capture"),
        (lambda: wb.ablate("attn_probs", method="mean", by="position", reference=twins()), "axis of keys"),
    ],
)
def test_rows_that_do_not_fit_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wb.generate(model_of(), PROMPTS, make(), max_new_tokens=3, eos_token_id=None)


def test_the_sides_of_a_pair_differ_where_they_get_different_rows():
    rows = [Row(0, np.array(ids)) for ids in (PROMPTS[1], PROMPTS[1][:-1])]
    edits = [
        wb.replace("post_mlp", normal(2, 64), positions=[-2, -1]),
        wb.ablate("post_mlp", method="resample", reference=twins()),
    ]
    for edit in edits:
        assert len({key for _, key in edit.effects(rows)}) == 2
