"""The panel's behaviour, through its controls. tests/browser checks that a browser shows it."""

import ast
import gc
import threading
import weakref
from pathlib import Path

import ipywidgets
import numpy as np
import pytest
import torch
import xarray as xr

import workbench as wb
import workbench_widgets
from tests.tiny import tiny_model
from tests.widgets.trees import click, find, run_code, text_of
from tests.widgets.workbenches import attach
from workbench_widgets import Workbench

PROMPT = "The cat sat on the"


@pytest.fixture
def model(gpt2):
    return gpt2


@pytest.fixture
def panel(model):
    panel = Workbench(model, prompt=PROMPT, capture=[], vectors={"ramp": torch.linspace(-1, 1, 768)})
    panel.generating.new_tokens.value = 3
    yield panel
    panel.close()


def run(panel):
    panel.generating.start_button.click()
    return panel.wait()


def test_hooks_from_the_form_equal_the_public_calls(panel, model):
    attach(panel, "steer", "post_mlp", layers="6", vector="ramp", strength=3.0)
    attach(panel, "ablate", "attn_weighted_values", layers="2-3", heads="0, 5")
    attach(panel, "ablate", "post_act", layers="4", neurons="0-99")
    attach(panel, "capture", "post_mlp", layers="11")
    hooks = [
        wb.steer("post_mlp", torch.linspace(-1, 1, 768), layers=[6], strength=3.0),
        wb.ablate("attn_weighted_values", layers=[2, 3], heads=[0, 5]),
        wb.ablate("post_act", layers=[4], neurons=range(100)),
    ]
    expected = wb.generate(model, PROMPT, hooks=hooks, capture=["post_mlp"], layers=[11], max_new_tokens=3)
    xr.testing.assert_allclose(run(panel).activations, expected.activations)
    assert PROMPT + expected.texts[0] in text_of(panel.generating.texts)


def test_a_hook_can_be_switched_off_edited_and_removed(panel):
    plain = run(panel).texts
    panel.hook_form.edit()
    panel.hook_form.action.value = "ablate"
    for label in ("mlp_residual, layer 0", "mlp_residual, layer 1", "mlp_residual, layer 2", "mlp_residual, layer 1"):
        click(panel.hook_form.map, label)
    panel.hook_form.attach_button.click()
    assert "it ran with no edits" in panel.generating.notice.text
    assert run(panel).texts != plain == panel.generating.baseline.texts
    click(panel.hook_form.list, "Edit ablate mlp_residual, layers 0, 2")
    panel.hook_form.layers.value = "0"
    panel.hook_form.attach_button.click()
    assert list(map(repr, panel.hooks)) == ["ablate('mlp_residual', layers=[0])"]
    click(panel.hook_form.list, "ablate mlp_residual, layer 0")
    assert (run(panel).texts, panel.generating.baseline) == (plain, None)
    click(panel.hook_form.list, "Remove ablate mlp_residual, layer 0")
    assert panel.hook_form.list.entries == []


def test_the_code_on_show_reproduces_the_result_and_the_figure(panel, model):
    hook = wb.Hook("post_mlp", lambda x, ctx: x * 0.5, layers=[1])
    panel.attach(hook)
    panel.attach(hook)
    attach(panel, "steer", "post_mlp", layers="6", vector="", toward="it's \"fine\"\n'''", strength=0.5)
    attach(panel, "steer", "post_mlp", layers="2", vector="ramp")
    attach(panel, "capture", "attn_probs", layers="4-5")
    attach(panel, "capture", "post_mlp")
    panel.generating.temperature.value = 1
    result = run(panel)
    assert len(panel.hooks) == 3
    for choice in (("attn_probs", "attention_pattern"), ("post_mlp", "top_tokens"), ("logit lens", None)):
        panel.viewer.choose(*choice, layer=5, head=3, hidden=7)
        names, figure = run_code(panel.code, model=model)
        assert wb.views.to_png(figure) == wb.views.to_png(panel.viewer.figure)
    xr.testing.assert_identical(names["out"].activations, result.activations)


def test_patching_shows_the_pattern_of_the_head_that_is_clicked(panel, model, tmp_path):
    tab = panel.patching
    tab.method.value = "attribution"
    panel.patch()
    effect = panel.wait()
    xr.testing.assert_identical(run_code(panel.code, model=model)[0]["effect"], effect)
    tab.viewer.view.act(*find(tab.viewer.view, role="img")["action"], 9, 6)
    expected = wb.capture(model, tab.clean.value, "attn_probs", layers=9)["attn_probs"]
    np.testing.assert_allclose(tab.pattern.array, expected[0, :, 6], atol=1e-6)
    saved = panel.save(tmp_path)
    xr.testing.assert_identical(saved.load("effect"), effect)
    assert (saved.load("code").item(), saved.status) == (panel.code, "finished")
    click(tab.pattern.toolbar, "Ablate head 9.6")
    assert panel.wait()["clean"] != effect["clean"]
    tab.corrupt.value = "Too short"
    assert "has 14 tokens and the corrupt one 2" in text_of(tab.aligned)


def test_patching_a_16_bit_model_in_either_precision(model):
    half = wb.load(tiny_model("gpt2", vocab_size=len(model.tokenizer), n_layer=1).bfloat16())
    half.tokenizer = model.tokenizer
    panel = Workbench(half)
    for precision, dtype in (("float32", "float32"), ("model", "bfloat16")):
        panel.patching.precision.value = precision
        panel.patch()
        effect = panel.wait()
        assert effect.attrs["precision"] == dtype
        xr.testing.assert_identical(run_code(panel.code, model=half, half=half)[0]["effect"], effect)
    panel.close()


def test_patching_over_a_file_of_pairs(panel, model, tmp_path):
    clean, corrupt, tab = ["The key", "The old keys"], ["The keys", "The old key"], panel.patching
    (file := tmp_path / "pairs.csv").write_text(
        "clean,corrupt,correct\nThe key,The keys, is\nThe old keys,The old key, are"
    )
    tab.path.value, tab.method.value = str(file), "attribution"
    panel.patch()
    effect, metric = panel.wait(), wb.log_prob([" is", " are"])
    np.testing.assert_allclose(effect["clean"], wb.score(model, clean, metric), atol=1e-4)
    np.testing.assert_allclose(effect["corrupt"], wb.score(model, corrupt, metric), atol=1e-4)
    xr.testing.assert_identical(run_code(panel.code, model=model)[0]["effect"], effect)
    tab.viewer.view.act(*find(tab.viewer.view, role="img")["action"], 9, 6)
    tab.pattern.choose(sample=1)
    assert "".join(tab.pattern.array["token_text"].values) == clean[1]


def test_a_column_of_wrong_answers_is_used_or_refused(panel, model, tmp_path, shown_errors):
    (file := tmp_path / "pairs.csv").write_text("Clean,Corrupted,Correct,Wrong\nThe key,The keys, is, are")
    panel.patching.path.value, panel.patching.method.value = str(file), "attribution"
    panel.patch()
    np.testing.assert_allclose(panel.wait()["clean"], wb.score(model, "The key", wb.logit_diff(" is", " are")), 1e-3)
    file.write_text("clean,corrupt,correct,incorrect\nThe key,The keys, is, are")
    panel.patch()
    with pytest.raises(ValueError, match=r"'incorrect'.*call it wrong"):
        panel.wait()


def test_without_a_model_it_offers_to_load_one(tmp_path, model, shown_errors):
    small = tiny_model("gpt2", vocab_size=len(model.tokenizer))
    small.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    panel = Workbench()
    panel.loader.name.value, panel.loader.memory.value = str(tmp_path), "1kB"
    panel.loader.device.value = "cpu"
    panel.loader.button.click()
    with pytest.raises(ValueError, match="too small"):
        panel.wait()
    panel.loader.memory.value = "13.5MB"
    panel.loader.button.click()
    panel.wait()
    assert panel.model.offloading.budget == 13_500_000
    panel.generate("Hello", 2)
    assert panel.wait().token_ids == run_code(panel.code)[0]["out"].token_ids
    panel.close()


def test_each_capture_shows_its_own_layers_without_another_run(panel):
    calls = []
    panel.attach(wb.Hook("logits", lambda x, ctx: calls.append(1)))
    attach(panel, "capture", "attn_probs", layers="5")
    attach(panel, "capture", "post_mlp", layers="1")
    attach(panel, "capture", "post_mlp", layers="2, 8")
    attach(panel, "capture", "post_final_layer_norm")
    run(panel)
    calls.clear()
    for variable, title in [
        ("attn_probs", " · layer 5 · head 0"),
        ("post_mlp", " · layer 2"),
        ("post_final_layer_norm", ""),
    ]:
        panel.viewer.choose(variable, "attention_pattern" if variable == "attn_probs" else None)
        assert panel.viewer.figure.axes[0].get_title("left") == variable + title
    assert calls == []


def test_text_streams_off_the_main_thread_and_stops(panel):
    seen = []

    def watch(change):
        seen.append((panel.generating.output.text, threading.current_thread()))
        if panel.generating.output.text.count(" ") == PROMPT.count(" ") + 1:
            panel.generating.stop_button.click()

    attach(panel, "capture", "post_mlp", layers="0")
    panel.generating.output.observe(watch, "spans")
    panel.generating.new_tokens.value = 500
    result = run(panel)
    assert len(result.token_ids[0]) <= 2
    assert result.activations.generated.sum() == len(result.token_ids[0])
    assert seen[0][0] == PROMPT + " floor"
    assert threading.main_thread() not in [thread for _, thread in seen]
    assert panel.generating.status.text.startswith("Stopped")


def test_the_panel_and_a_cell_do_not_see_each_others_hooks(panel, model):
    paused, resume = threading.Event(), threading.Event()
    panel_threads, cell_threads = set(), set()

    def pause(x, ctx):
        panel_threads.add(threading.current_thread())
        paused.set()
        resume.wait(60)

    panel.attach(wb.Hook("post_mlp", pause, layers=[0]))
    in_cell = wb.Hook("post_mlp", lambda x, ctx: cell_threads.add(threading.current_thread()))
    with wb.PrecomputeContext(model.config, hooks=[in_cell]).attach(model):
        panel.generate()
        assert paused.wait(60)
        model(torch.tensor([[1, 2]]))
        resume.set()
        panel.wait()
    assert cell_threads == {threading.main_thread()}
    assert threading.main_thread() not in panel_threads


def test_sampling_follows_the_seed(panel):
    panel.generating.temperature.value = 2.0
    first = run(panel).texts
    assert run(panel).texts == first
    panel.generating.seed.value = 1
    assert run(panel).texts != first


def test_a_chat_model_gets_its_template(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "chat_template", "User: {{ messages[0].content }} Reply:")
    panel = Workbench(model, prompt="Hi", capture="post_tok_embeddings")
    panel.generating.new_tokens.value = 1
    assert "".join(run(panel).activations.token_text.values).startswith("User: Hi Reply:")
    panel.close()


def test_a_failing_hook_is_shown_and_leaves_no_stale_result(panel, shown_errors):
    attach(panel, "capture", "post_mlp", layers="0")
    run(panel)
    panel.attach(wb.Hook("post_mlp", lambda x, ctx: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        run(panel)
    assert panel.generating.errors.text.startswith("ZeroDivisionError: division by zero")
    assert len(shown_errors()) == 1
    assert (panel.result, panel.viewer.figure, panel.generating.start_button.disabled) == (None, None, False)


@pytest.mark.parametrize(
    ("action", "variable", "fields", "message"),
    [
        ("capture", "post_mlp", {"layers": "12"}, "There is no layer 12 here. Choose from 0-11."),
        ("ablate", "attn_probs", {"heads": "x"}, "Write heads as numbers"),
        ("steer", "post_act", {"vector": "ramp"}, "has shape (768,), but post_act has neuron (3072)"),
    ],
)
def test_the_form_refuses_a_hook_that_cannot_work(panel, shown_errors, action, variable, fields, message):
    attach(panel, action, variable, **fields)
    assert message in panel.hook_form.errors.text
    assert (panel.hooks, panel.hook_form.list.captures, len(shown_errors())) == ([], [], 1)


def test_bad_arguments_are_refused_at_once(model):
    with pytest.raises(ValueError, match="tokenizer"):
        Workbench("gpt2")
    with pytest.raises(TypeError, match="Expected a Hook"):
        Workbench(model, hooks=[print])
    with pytest.raises(TypeError, match="maps names to vectors"):
        Workbench(model, vectors=torch.ones(768))


def test_closing_frees_the_widgets_and_the_result(model):
    before = set(ipywidgets.widgets.widget._instances)
    panel = Workbench(model, prompt=PROMPT)
    panel.generating.new_tokens.value = 1
    result = weakref.ref(run(panel))
    panel.close()
    gc.collect()
    assert "workbench-panel" not in [thread.name for thread in threading.enumerate()]
    assert result() is None
    assert set(ipywidgets.widgets.widget._instances) <= before


def test_panels_use_only_public_names():
    for file in Path(workbench_widgets.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not (node.module or "").startswith("workbench."), file
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("wb", "wb.views"):
                assert node.attr in (wb if ast.unparse(node.value) == "wb" else wb.views).__all__, file


def test_stop_also_drops_a_press_that_has_not_started(panel):
    paused, resume, passes = threading.Event(), threading.Event(), []

    def pause(x, ctx):
        passes.append(1)
        paused.set()
        resume.wait(60)

    panel.attach(wb.Hook("logits", pause))
    panel.generate()
    assert paused.wait(60)
    panel.generate()
    panel.stop()
    resume.set()
    panel.wait()
    assert (len(passes), panel.generating.status.text) == (1, "Stopped after 1 token")


def test_a_result_is_out_of_date_just_while_the_controls_differ(panel):
    tab = panel.generating
    attach(panel, "ablate", "mlp_residual", layers="0")
    tab.output.observe(lambda _: panel.hooks and click(panel.hook_form.list, "ablate mlp_residual, layer 0"), "spans")
    run(panel)
    assert tab.notice.text == "Out of date: it ran with ablate mlp_residual, layer 0. Press Generate again."
    click(panel.hook_form.list, "ablate mlp_residual, layer 0")
    tab.seed.value = 5  # it has no effect without sampling
    assert tab.notice.text == ""
    tab.prompt.value = "Another"
    assert f"prompt was {PROMPT!r}" in tab.notice.text
    panel.patching.method.value = "attribution"
    panel.patch()
    panel.wait()
    panel.patching.method.value = "exact"
    assert "method was 'attribution'" in panel.patching.notice.text


def test_cancel_clears_the_error_of_the_form(panel, shown_errors):
    attach(panel, "capture", "post_mlp", layers="99")
    panel.hook_form.cancel_button.click()
    assert run(panel).texts


def test_a_hook_can_be_edited_after_its_vector_is_overwritten(panel, monkeypatch):
    names = {"v": torch.ones(768)}
    monkeypatch.setattr("workbench_widgets.hook_form.notebook_names", lambda: names)
    attach(panel, "steer", "post_mlp", vector="v", strength=2.0)
    names["v"] = "no vector"
    panel.hook_form.edit(panel.hook_form.list.entries[0])
    assert panel.hook_form.attach_button.description == "Apply"
