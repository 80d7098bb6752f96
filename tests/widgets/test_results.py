"""A result of the Workbench says when it is out of date, and its code and its saved run make it again."""

import copy
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, run_code, text_of
from tests.widgets.workbenches import attach
from workbench_widgets import Workbench
from workbench_widgets.inputs import digest

FUNCTION = """
import torch.nn.functional as F
from math import sqrt

scale, seen, settings = 9.0, [], {"shift": 1.0}

def shifted(x):
    return x + settings["shift"] * v

def squash(x: torch.Tensor, ctx):
    seen.append(ctx.layer)
    return F.relu(shifted(x)) * sqrt(scale)
"""


@pytest.fixture
def model(gpt2):
    return wb.load(tiny_model("llama", vocab_size=len(gpt2.tokenizer)), tokenizer=copy.copy(gpt2.tokenizer))


@pytest.fixture
def cell(model, monkeypatch):
    """Runs code in a real IPython shell that has the vector `v`."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    shell = InteractiveShell.instance()
    shell.push({"torch": torch, "wb": wb, "v": torch.randn(64) * 3})

    def run(code):
        (done := shell.run_cell(code, store_history=False)).raise_error()
        return done.result

    yield run
    InteractiveShell.clear_instance()


@pytest.fixture
def panel(model, cell):
    panel = Workbench(model, prompt="The cat", capture=[])
    panel.generating.new_tokens.value = 4
    yield panel
    panel.close()


def generated(panel):
    panel.generate()
    return panel.wait().texts


def texts_with(model, *hooks):
    return wb.generate(model, "The cat", hooks=hooks, max_new_tokens=4).texts


@pytest.mark.parametrize("change", ["v = -v", "v *= -1"])
def test_a_vector_is_used_as_it_stands_in_the_notebook(panel, model, cell, change):
    attach(panel, "steer", "post_mlp", vector="v")
    before = generated(panel)
    cell(change)
    assert "v has changed in the notebook" in panel.generating.notice.text
    assert run_code(panel.code)[0]["out"].texts == before
    assert generated(panel) == texts_with(model, wb.steer("post_mlp", cell("v"))) != before
    assert panel.generating.notice.text == ""


def test_a_vector_that_has_gone_is_named(panel, cell, shown_errors):
    attach(panel, "steer", "post_mlp", vector="v")
    cell("del v")
    with pytest.raises(ValueError, match="no vector v any more"):
        generated(panel)


@pytest.mark.parametrize(
    ("change", "name"),
    [("scale = 4.0", "scale"), ("settings['shift'] = 2.0", "settings"), ("def shifted(x): return x", "shifted")],
)
def test_what_a_function_reads_counts_and_what_it_records_does_not(panel, cell, change, name):
    cell(FUNCTION)
    attach(panel, "function", "post_mlp", function="squash")
    generated(panel)
    assert cell("seen")
    assert panel.generating.notice.text == ""
    cell(change)
    assert f"Out of date: {name}" in panel.generating.notice.text


def test_a_change_of_the_weights_marks_the_result(panel, model, cell):
    generated(panel)
    with torch.no_grad():
        model.lm_head.weight[7, 7] += 1
    cell("pass")
    assert "model has changed" in panel.generating.notice.text


def test_saved_and_shown_code_print_the_text_in_a_new_process(panel, cell):
    cell(FUNCTION)
    attach(panel, "function", "post_mlp", function="squash", layers="0")
    attach(panel, "steer", "post_mlp", vector="v", layers="2")
    panel.attach(wb.steer("post_mlp", torch.randn(64), layers=1))
    panel.attach(cell("wb.Hook('mlp_residual', lambda x, ctx: x * scale)"))
    (text,), (plain,) = generated(panel), panel.generating.baseline.texts
    cell("scale, v = 0.0, v * 0")
    shown, saved = panel.code, panel.save().load("code").item()
    assert "def squash(" in saved
    assert run_code(shown)[0]["out"].texts == [text]
    Path("panel_inputs").rename("gone")
    printed = subprocess.run([sys.executable, "-c", saved], capture_output=True, text=True, check=True, cwd="gone")
    assert printed.stdout == f"{text}\nWithout the hooks: {plain}\n"


def test_the_code_loads_a_checkpoint_unless_the_weights_were_edited(model):
    for part in (model, model.tokenizer):
        part.save_pretrained("checkpoint")
    panel = Workbench(loaded := wb.load("checkpoint"), capture=[])
    before = generated(panel)
    assert str(Path("checkpoint").absolute()) in panel.code
    assert not Path("panel_inputs").exists()
    loaded.lm_head.weight.data.neg_()  # torch does not count this edit, but the open panel sees it
    assert generated(panel) == run_code(panel.code)[0]["out"].texts != before
    panel.close()
    with torch.no_grad():
        (loaded := wb.load("checkpoint")).lm_head.weight.neg_()
    panel = Workbench(loaded, capture=[])
    assert generated(panel) == run_code(panel.code)[0]["out"].texts != before
    panel.close()


def test_two_objects_of_one_name_stay_apart_in_the_code(model, cell):
    cell(FUNCTION)
    panel = Workbench(model, capture=[], vectors={"v": torch.randn(64) * 9})
    attach(panel, "function", "post_mlp", function="squash", layers="0")
    attach(panel, "steer", "post_mlp", vector="v", layers="2")
    assert generated(panel) == run_code(panel.code)[0]["out"].texts
    panel.close()


def test_a_large_model_is_copied_only_into_a_run(model, cell):
    config = copy.deepcopy(model.config)
    config.update({"hidden_size": 192, "tie_word_embeddings": False})  # 77 MB in the two embeddings
    panel = Workbench(wb.load(type(model)(config).eval(), tokenizer=model.tokenizer), prompt="The cat", capture=[])
    panel.generating.new_tokens.value = 4
    texts = generated(panel)
    assert "define model first: it is large" in panel.code
    assert run_code(panel.save().load("code").item())[0]["out"].texts == texts
    panel.close()


def test_what_cannot_be_kept_is_named_in_the_code(panel):
    lock = threading.Lock()
    panel.attach(wb.Hook("logits", lambda x, ctx: x * (1 + lock.locked())))
    generated(panel)
    assert "define hook first: it cannot be kept in a file (cannot pickle" in panel.code


def test_results_that_differ_are_saved_under_different_configs(panel, model, cell):
    def save():
        generated(panel)
        configs.append(json.dumps(panel.save().config))

    configs = []
    for ending in ("yes", "no"):
        attach(panel, "steer", "post_mlp", vector="", toward="It is " * 30 + ending + " so" * 30)
        save()
        click(panel.hook_form.list, f"Remove {panel.hook_form.list.entries[0].label}")
    attach(panel, "steer", "post_mlp", vector="v")
    save()
    cell("v = -v")
    save()
    model.tokenizer.chat_template = "User: {{ messages[0].content }}"
    panel.generating.chat.value = True
    save()
    assert len(set(configs)) == len({path.name for path in Path("runs").iterdir() if path.is_dir()}) == 5


def test_copying_and_loading_a_model_print_no_bar(panel, capsys):
    generated(panel)
    (copied,) = (panel.save().path / "inputs").iterdir()
    other = Workbench()
    other.loader.name.value = str(copied)
    other.loader.button.click()
    other.wait()
    assert other.model.name_or_path == str(copied)
    other.close()
    assert capsys.readouterr().err == ""
    wb.load(copied)
    assert "Loading weights" in capsys.readouterr().err


def test_two_equal_edits_are_two_entries(panel, model, cell):
    first, second = (wb.steer("post_mlp", cell("v"), layers=1, strength=0.01) for _ in range(2))
    hooks = panel.hook_form.list
    for edit in (first, second):
        panel.attach(edit)
    assert first == second
    assert panel.hooks[0] is first
    assert panel.hooks[1] is second
    generated(panel)
    assert run_code(panel.code)[0]["out"].texts == panel.result.texts == texts_with(model, first, second)
    assert "hooks=[hook, hook_2]" in panel.code
    click(hooks, hooks.entries[0].label)
    assert [entry.is_on for entry in hooks.entries] == [False, True]
    assert "Out of date" in panel.generating.notice.text
    click(hooks, f"Remove {hooks.entries[0].label}")
    assert [edit is second for edit in panel.hooks] == [True]


def test_editing_one_of_two_equal_edits_leaves_the_other(panel, cell):
    attach(panel, "steer", "post_mlp", vector="v", layers="1")
    panel.attach(given := wb.steer("post_mlp", cell("v"), layers=[1], strength=1.0))
    assert panel.hooks == [given, given]
    click(panel.hook_form.list, f"Edit {panel.hook_form.list.entries[0].label}")
    panel.hook_form.strength.value = 2
    panel.hook_form.attach_button.click()
    assert panel.hooks == [wb.steer("post_mlp", cell("v"), layers=[1], strength=2.0), given]


def test_a_double_click_saves_once(panel):
    generated(panel)
    for wait in (False, True, True):
        click(panel.generating.footer, "Save to a run")
        wait and panel.wait()
    assert len(wb.list_runs("runs")) == 1
    assert "Saved in" in text_of(panel.generating.footer)
    generated(panel)
    assert "Saved in" not in text_of(panel.generating.footer)


def test_stop_during_the_unhooked_text_says_so(panel):
    tab = panel.generating
    attach(panel, "steer", "post_mlp", vector="v")
    tab.status.observe(lambda _: tab.status.text.startswith("Generating without") and panel.stop(), "spans")
    generated(panel)
    assert tab.status.text.startswith("Stopped before the text without the hooks")
    assert (len(panel.result.token_ids[0]), tab.baseline) == (4, None)


@given(st.integers(0, 499), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_digest_follows_every_value(at, dtype):
    vector = torch.ones(500, dtype=dtype)
    other = vector.clone()
    assert digest(vector) == digest(other)
    other[at] = 2
    assert digest(vector) != digest(other)
