"""The panel's behaviour, through its controls. tests/browser checks that a browser shows it."""

import ast
import gc
import threading
import weakref
from pathlib import Path

import ipywidgets
import pytest
import torch
import xarray as xr

import workbench as wb
import workbench_widgets
from workbench_widgets import Workbench

PROMPT = "The cat sat on the"


@pytest.fixture(scope="module")
def model():
    return wb.load("openai-community/gpt2")


@pytest.fixture
def panel(model):
    panel = Workbench(model, prompt=PROMPT, capture=[], vectors={"ramp": torch.linspace(-1, 1, 768)})
    panel.new_tokens.value = 3
    yield panel
    panel.close()


def attach(panel, action, variable, **fields):
    for name, value in {"action": action, "variable": variable, **fields}.items():
        getattr(panel.hook_form, name).value = value
    panel.hook_form.attach_button.click()


def run(panel):
    panel.generate_button.click()
    return panel.wait()


def test_hooks_from_the_form_equal_the_public_calls(panel, model):
    attach(panel, "steer", "post_mlp", layers="6", strength=3.0)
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
    assert panel.output.text == PROMPT + expected.texts[0]


def test_a_removed_hook_no_longer_runs(panel):
    plain = run(panel).texts
    hook = wb.Hook("post_mlp", lambda x, ctx: x * 0, layers=[11])
    panel.attach(hook)
    panel.attach(hook)
    assert panel.hooks == [hook]
    assert run(panel).texts != plain
    _, remove_button = panel.hook_list.children[-1].children
    remove_button.click()
    assert run(panel).texts == plain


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
        panel.viewer.variable.value = variable
        assert panel.viewer.figure.axes[0].get_title("left") == variable + title
    assert calls == []


def test_text_streams_off_the_main_thread_and_stops(panel):
    seen = []

    def watch(change):
        seen.append((panel.output.text, threading.current_thread()))
        if panel.output.text.count(" ") == PROMPT.count(" ") + 1:
            panel.stop_button.click()

    attach(panel, "capture", "post_mlp", layers="0")
    panel.output.observe(watch, "spans")
    panel.new_tokens.value = 500
    result = run(panel)
    assert len(result.token_ids[0]) <= 2
    assert result.activations.generated.sum() == len(result.token_ids[0])
    assert [text for text, _ in seen[:2]] == [PROMPT, PROMPT + " floor"]
    assert threading.main_thread() not in [thread for _, thread in seen]
    assert panel.status.text.startswith("Stopped")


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
    panel.temperature.value = 2.0
    first = run(panel).texts
    assert run(panel).texts == first
    panel.seed.value = 1
    assert run(panel).texts != first


def test_a_chat_model_gets_its_template(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "chat_template", "User: {{ messages[0].content }} Reply:")
    panel = Workbench(model, prompt="Hi", capture="post_tok_embeddings")
    panel.new_tokens.value = 1
    assert "".join(run(panel).activations.token_text.values).startswith("User: Hi Reply:")
    panel.close()


def test_a_failing_hook_is_shown_and_leaves_no_stale_result(panel, shown_errors):
    attach(panel, "capture", "post_mlp", layers="0")
    run(panel)
    panel.attach(wb.Hook("post_mlp", lambda x, ctx: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        run(panel)
    assert panel.errors.text.startswith("ZeroDivisionError: division by zero")
    assert len(shown_errors()) == 1
    assert (panel.result, panel.viewer.figure, panel.generate_button.disabled) == (None, None, False)


@pytest.mark.parametrize(
    ("action", "variable", "fields", "message"),
    [
        ("capture", "post_mlp", {"layers": "12"}, "There is no layer 12 here. Choose from 0-11."),
        ("ablate", "attn_probs", {"heads": "x"}, "Write heads as numbers"),
        ("steer", "post_act", {}, "has shape (768,), but post_act has neuron (3072)"),
    ],
)
def test_the_form_refuses_a_hook_that_cannot_work(panel, shown_errors, action, variable, fields, message):
    attach(panel, action, variable, **fields)
    assert message in panel.hook_form.errors.text
    assert (panel.hooks, panel.hook_list.captures, len(shown_errors())) == ([], [], 1)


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
    panel.new_tokens.value = 1
    result = weakref.ref(run(panel))
    panel.close()
    gc.collect()
    assert result() is None
    assert set(ipywidgets.widgets.widget._instances) <= before


def test_panels_use_only_public_names():
    for file in Path(workbench_widgets.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert not (node.module or "").startswith("workbench."), file
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("wb", "wb.views"):
                assert node.attr in (wb if ast.unparse(node.value) == "wb" else wb.views).__all__, file
