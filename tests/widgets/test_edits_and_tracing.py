"""Edits on spans, causal tracing and unequal pairs: each equals the public call, and so does its code."""

import functools
from pathlib import Path

import pytest
import torch
import xarray as xr

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, nodes, run_code, text_of
from tests.widgets.workbenches import attach
from workbench_widgets import Workbench

PROMPT = "The Space Needle is in The Space"
RAMP, PLANE = torch.linspace(-1, 1, 64), torch.eye(64)[:2]
OTHERS = ["One two three four five six seven eight", "A b c d e f g h i"]


@functools.cache
def tiny_with(tokenizer):
    """It has a checkpoint, so that code loads it and need not copy it."""
    tiny_model("gpt2", vocab_size=len(tokenizer), n_layer=2).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    return wb.load(str(Path("tiny").absolute()))


@pytest.fixture
def model(gpt2):
    return tiny_with(gpt2.tokenizer)


@pytest.fixture
def notebook(model, monkeypatch):
    names = {"ramp": RAMP, "plane": PLANE, "others": wb.capture(model, OTHERS, "post_mlp")}
    names["row"] = names["others"]["post_mlp"].wb.select(sample=1, position=2)
    monkeypatch.setattr("workbench_widgets.hook_form.notebook_names", lambda: names)
    return names


@pytest.fixture
def panel(model, notebook):
    panel = Workbench(model, prompt=PROMPT, capture=["post_mlp"])
    panel.generating.new_tokens.value = 1
    yield panel
    panel.close()


def picked(picker):
    return [text_of([each]) for each in nodes(picker.strip) if each["attributes"].get("class") == "wb-picked"]


def mean_by_position(reference, **options):
    return wb.ablate("post_mlp", 1, method="mean", by="position", reference=reference, **options)


EDITS = {
    "noise": (
        {"std": 0.5, "seed": 3, "tokens": "a span", "span": "Needle"},
        lambda model, names: wb.noise("post_mlp", 0.5, 1, [2, 3], seed=3),
    ),
    "project_out": (
        {"vector": "plane", "tokens": "positions", "positions": "0, -2"},
        lambda model, names: wb.project_out("post_mlp", PLANE, 1, [0, -2]),
    ),
    "clamp": (
        {"vector": "ramp", "value": 4.0, "tokens": "a span's last token", "span": "The Space", "occurrence": 1},
        lambda model, names: wb.clamp("post_mlp", RAMP, 4.0, 1, [1]),
    ),
    "replace with a capture": (
        {"source": "row", "tokens": "the prompt's last"},
        lambda model, names: wb.replace("post_mlp", names["row"], 1, -1),
    ),
    "replace with a text": (
        {"source": "", "text": "A b c"},
        lambda model, names: wb.replace("post_mlp", names["row"], 1),
    ),
    "ablate with a capture": (
        {"method": "the mean by position", "source": "others", "tokens": "the prompt"},
        lambda model, names: mean_by_position(names["others"], positions="prompt"),
    ),
    "ablate with texts": (
        {"method": "the mean by position", "source": "", "texts": "\n".join(OTHERS), "tokens": "the prompt"},
        lambda model, names: mean_by_position(names["others"], positions="prompt"),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_from_the_form_equals_the_public_call_and_its_code(panel, model, notebook, name):
    fields, make = EDITS[name]
    attach(panel, name.split()[0], "post_mlp", layers="1", **fields)
    calls = repr(panel.hook_form.list.edits)
    click(panel.hook_form.list, f"Edit {panel.hook_form.list.entries[1].label}")
    panel.hook_form.attach_button.click()
    assert repr(panel.hook_form.list.edits) == calls
    panel.generate()
    expected = wb.generate(model, PROMPT, make(model, notebook), capture="post_mlp", max_new_tokens=1).activations
    for result in (panel.wait(), run_code(panel.code)[0]["out"]):
        xr.testing.assert_allclose(result.activations, expected, atol=1e-4)


def test_a_drag_picks_just_those_tokens_even_of_a_text_that_repeats(panel, model):
    form, prompt = panel.hook_form, "日 a a a\n\n  The é Space"
    form.edit()
    form.action.value, picker = "noise", form.edited.picker
    for (first, last), code in {(1, 3): "wb.span('Space Needle')", (7, 7): "wb.span(' Space', occurrence=1)"}.items():
        picker.strip.act("pick", first, last)
        assert repr(form.edited.positions()[0]) == code
    assert picked(picker) == ["␣Space"]
    picker.text.value = "The"
    assert "occurs more than once" in text_of(picker.strip)
    panel.generating.prompt.value = prompt
    count = len(model.tokenizer.encode(prompt))
    for first in range(2, count):  # the first two are the bytes of one character
        for last in range(first, min(first + 2, count)):
            picker.strip.act("pick", first, last)
            acts = wb.capture(model, prompt, "post_tok_embeddings", tokens=form.edited.positions()[0].value)
            assert acts["position"].values.tolist() == list(range(first, last + 1))
            assert len(picked(picker)) == last + 1 - first
    panel.show_tab("Patching")
    assert "When␣John" in text_of(picker.strip)
    assert "does not hold it" in text_of(picker.strip)


def test_a_span_of_a_chat_is_picked_among_the_templates_tokens(model, monkeypatch):
    template = "I am an assistant.{% for turn in messages %}\n{{ turn.content }}{% endfor %} So:"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    panel = Workbench(model, prompt="Are you an assistant?", capture=[])
    panel.hook_form.edit()
    panel.hook_form.action.value, edited = "ablate", panel.hook_form.edited
    chat = [{"role": "user", "content": "Are you an assistant?"}]
    at = len(model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)) - 4
    edited.picker.strip.act("pick", at, at)
    acts = wb.capture(model, [chat], "post_tok_embeddings", tokens=edited.positions()[0].value)
    assert (acts["position"].item(), acts["token_text"].item()) == (at, " assistant")
    panel.close()


@pytest.mark.parametrize(
    ("action", "fields", "message"),
    [
        ("noise", {"tokens": "a span"}, "There is no span yet"),
        ("noise", {"tokens": "positions", "positions": "1-3"}, "such as 0, 3, -1"),
        ("noise", {"std": -1}, "std"),
        ("ablate", {"method": "the mean", "source": ""}, "Write the reference texts"),
        ("replace", {"source": ""}, "Write the text"),
    ],
)
def test_an_unfinished_form_says_what_it_lacks(panel, shown_errors, action, fields, message):
    attach(panel, action, "post_mlp", **fields)
    assert message in panel.hook_form.errors.text
    assert (panel.hooks, len(shown_errors())) == ([], 1)


def test_a_result_is_out_of_date_once_its_reference_has_changed(panel, model, notebook):
    attach(panel, "ablate", "post_mlp", method="the mean", source="others")
    panel.generate()
    panel.wait()
    notebook["others"] = wb.capture(model, OTHERS[:1], "post_mlp")
    panel._cell_has_run()
    assert "others has changed" in panel.generating.notice.text


def assert_patches(panel, expected):
    panel.patch()
    for effect in (panel.wait(), run_code(panel.code)[0]["effect"]):
        xr.testing.assert_allclose(effect, expected, atol=1e-9, rtol=1e-4)


def noise_on(model, prompts, subject):
    std = 3 * wb.capture(model, prompts, "post_tok_embeddings", tokens=subject)["post_tok_embeddings"].std().item()
    return wb.noise("post_tok_embeddings", float(f"{std:.3g}"), positions=subject)


def test_causal_tracing_of_a_typed_prompt(panel, model):
    tab = panel.patching
    tab.experiment.value, tab.tracing.draws.value, tab.window.value = "Causal tracing", 2, 3
    assert picked(tab.tracing.subject) == ["T", "iger", "␣Woods"]
    tab.tracing.subject.strip.act("pick", 2, 3)
    prompts = [tab.clean.value] * 2
    options = {"metric": wb.prob(" golf"), "corrupt_hooks": noise_on(model, prompts, wb.span("Woods plays"))}
    assert_patches(panel, wb.patch(model, prompts, prompts, "pre_block", window=3, **options))
    tab.tracing.scale.value = 5
    assert "noise was 3" in tab.notice.text
    tab.clean.value, tab.experiment.value = "My own", "Two prompts"
    assert tab.clean.value == "My own"


def test_causal_tracing_of_a_file_averages_by_meaning(panel, model, shown_errors):
    Path("facts.csv").write_text(
        'text,who,correct\nBig Ben is in,Big Ben," London"\nWe saw the Louvre in,Louvre," Paris"\n'
    )
    tab = panel.patching
    tab.experiment.value, tab.tracing.draws.value, tab.path.value = "Causal tracing", 2, "facts.csv"
    panel.show_tab("Patching")
    with pytest.raises(ValueError, match="no column subject"):
        panel.wait()
    tab.options.controls["subject"].value = "who"
    prompts, subject = ["Big Ben is in", "We saw the Louvre in"] * 2, wb.span(["Big Ben", "Louvre"] * 2)
    options = {"metric": wb.prob([" London", " Paris"] * 2), "corrupt_hooks": noise_on(model, prompts, subject)}
    positions = {"subject start": subject[0], "subject end": subject[-1], "last": -1}
    table = wb.read_prompts("facts.csv").iloc[[0, 1, 0, 1]]
    assert_patches(panel, wb.patch(model, table, prompts, "pre_block", positions=positions, **options))


def test_answers_of_several_tokens_are_compared_by_their_log_probabilities(panel, model):
    tab, metric = panel.patching, wb.log_prob(" Kuala Lumpur") - wb.log_prob(" John")
    tab.correct.value, tab.sweep.value = " Kuala Lumpur", "MLP outputs"
    assert_patches(panel, wb.patch(model, tab.clean.value, tab.corrupt.value, "mlp_residual", metric=metric))


def test_unequal_pairs_are_aligned_at_their_ends(panel, model, shown_errors):
    tab, pair, metric = panel.patching, ("So the old cat sat", "A dog sat"), wb.logit_diff(" Mary", " John")
    (tab.clean.value, tab.corrupt.value), tab.sweep.value = pair, "Residual stream"
    assert "␣oldA␣cat␣dog␣sat␣sat" in text_of(tab.aligned)
    expected = wb.patch(model, *pair, "pre_block", metric=metric, align="end")
    assert_patches(panel, expected)
    Path("pairs.csv").write_text(f'clean,corrupt,correct,wrong\n{",".join(pair)}," Mary"," John"\n')
    tab.path.value = "pairs.csv"
    panel.patch()
    with pytest.raises(ValueError, match="Unequal pairs"):
        panel.wait()
    tab.options.controls["align"].value = "align at the end"
    panel.patch()
    assert panel.wait().values == pytest.approx(expected.values, abs=1e-5, nan_ok=True)
