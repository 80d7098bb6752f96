"""Chats, the hook form and the loader of the Workbench, through their controls."""

import copy

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, nodes, run_code, text_of
from tests.widgets.workbenches import attach
from workbench_widgets import Workbench

TEMPLATE = (
    "SYSTEM: You are here\n"
    "{% for turn in messages %}{{ turn.role }}:\n{{ turn.content }}<|endoftext|>{% endfor %}bot:\n"
)
RAMP = torch.linspace(-3, 3, 64)


@pytest.fixture
def model(gpt2):
    return wb.load(tiny_model("llama", vocab_size=len(gpt2.tokenizer)), tokenizer=copy.copy(gpt2.tokenizer))


@pytest.fixture
def panel(model):
    model.tokenizer.chat_template = TEMPLATE
    panel = Workbench(model, prompt="You", capture=[], vectors={"ramp": RAMP})
    panel.generating.new_tokens.value = 3
    yield panel
    panel.close()


def boxes(panel):
    return [each for each in nodes(panel.generating.texts) if "wb-output" in each["attributes"].get("class", "")]


def texts(panel):
    return [text_of([box]).replace("↵", "") for box in boxes(panel)]


@pytest.mark.parametrize("captures", [False, True])
def test_a_chat_is_shown_as_turns_and_goes_on_with_a_reply(panel, model, captures):
    tab, hook = panel.generating, wb.steer("post_mlp", RAMP)
    if captures:
        attach(panel, "capture", "pre_block")
    attach(panel, "steer", "post_mlp", vector="ramp")
    panel.generate()
    (first,) = panel.wait().texts
    tab.reply_box.value = "Why so?"
    tab.send_button.click()
    tab.send_button.click()
    chat = [{"role": role, "content": x} for role, x in (("user", "You"), ("assistant", first), ("user", "Why so?"))]
    hooked, plain = (wb.generate(model, chat, hooks=hooks, max_new_tokens=3).texts for hooks in ([hook], None))
    assert panel.wait().texts == run_code(panel.code)[0]["out"].texts == hooked
    assert texts(panel) == ["You", first, "Why so?", *hooked, *plain]
    assert tab.notice.text == ""
    if captures:  # the user's "You", and not the template's
        tab.texts.act(*boxes(panel)[0]["children"][0]["action"])
        assert "".join(panel.result.activations["token_text"].values[: panel.viewer.token + 1]).endswith("user:\nYou")
    click(tab.texts, "Show the template")
    assert texts(panel)[0] == model.tokenizer.apply_chat_template(chat, tokenize=False)
    tab.new_chat_button.click()
    assert "earlier turns" in tab.notice.text
    panel.generate()
    assert panel.wait().texts == wb.generate(model, chat[2:], hooks=[hook], max_new_tokens=3).texts


@pytest.mark.parametrize("captures", [False, True])
def test_both_sides_show_the_same_end_of_a_long_prompt(panel, captures):
    prompt = "".join(f"Line {number}\n" for number in range(30))
    panel.generating.chat.value = False
    if captures:
        attach(panel, "capture", "pre_block")
    attach(panel, "steer", "post_mlp", vector="ramp")
    panel.generate(prompt)
    new = [*panel.wait().texts, *panel.generating.baseline.texts]
    assert texts(panel) == [f"…\nLine 27\nLine 28\nLine 29\n{text}" for text in new]
    click(panel.generating.texts, "Show the whole prompt")
    assert texts(panel) == [prompt + text for text in new]


def test_the_slider_of_an_attached_hook_sets_its_strength(panel, model):
    panel.generating.chat.value = False
    attach(panel, "steer", "post_mlp", vector="ramp", strength=250.0)
    (strength,) = panel.hook_form.sliders.values()
    assert (strength.slider.value, strength.slider.max) == (250, 1000)
    panel.generate()
    panel.wait()
    strength.number.value = 2
    strength.slider.value = -0.1 * 3
    assert "-0.3 \u00d7 ramp" in text_of(panel.hook_form.list)
    assert "250 \u00d7 ramp" in panel.generating.notice.text
    panel.generate()
    hook = wb.steer("post_mlp", RAMP, strength=-0.3)
    assert panel.wait().texts == wb.generate(model, "You", hooks=[hook], max_new_tokens=3).texts


def test_the_form_starts_blank_and_changes_only_what_was_asked(panel):
    form = panel.hook_form
    attach(panel, "ablate", "attn_weighted_values", layers="1", heads="2")
    form.attach_button.click()
    attach(panel, "ablate", "attn_weighted_values")
    first, second = form.list.entries
    assert second.label == "ablate attn_weighted_values"
    click(form.list, first.label)
    click(form.list, f"Edit {first.label}")
    form.layers.value = "3"
    form.attach_button.click()
    assert [(each.layers, each.is_on) for each in form.list.entries] == [((3,), False), (None, True)]
    click(form.list, f"Edit {second.label}")
    click(form.list, f"Remove {second.label}")
    form.attach_button.click()
    assert len(form.list.entries) == 1


@pytest.mark.parametrize(("words", "remedy"), [(300, "Shorten the prompt."), (254, "set New tokens to 2 at most")])
def test_a_message_names_the_panels_controls(panel, shown_errors, words, remedy):
    panel.generating.chat.value = False
    panel.generate(" a" * words)
    with pytest.raises(ValueError, match=remedy):
        panel.wait()
    assert "=" not in panel.generating.errors.text


@pytest.mark.parametrize(("gpus", "devices"), [(0, ["cpu"]), (2, ["cuda:0", "cuda:1", "cpu"])])
def test_the_loader_takes_a_gpu_where_there_is_one(model, monkeypatch, gpus, devices):
    asked = []
    with monkeypatch.context() as machine:
        machine.setattr(torch.accelerator, "is_available", lambda: gpus > 0)
        machine.setattr(torch.accelerator, "device_count", lambda: gpus)
        machine.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        panel = Workbench()
    monkeypatch.setattr(wb, "load", lambda name, device, **_: asked.append(device) or model)
    assert [name for _, name in panel.loader.device.options] == devices
    panel.loader.button.click()
    panel.loader.button.click()
    panel.wait()
    assert (asked, panel.model) == (devices[:1], model)
    panel.close()
