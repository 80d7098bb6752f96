"""The tab for a file of prompts, through its controls."""

import copy
from pathlib import Path

import pytest
import xarray as xr

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, run_code, text_of
from workbench_widgets import Workbench

TEXTS = [f"<b>{number}</b> cats" for number in range(10)]
CONTENT = "Text;code\n" + "".join(f"{text};00{number}\n" for number, text in enumerate(TEXTS))


@pytest.fixture
def model(gpt2):
    model = tiny_model("llama")
    model.resize_token_embeddings(len(gpt2.tokenizer), mean_resizing=False)
    return wb.load(model, tokenizer=copy.copy(gpt2.tokenizer))


@pytest.fixture
def panel(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("it's.csv").write_text(CONTENT)
    panel = Workbench(model, capture="post_mlp")
    panel.show_tab("Prompts file")
    panel.from_file.new_tokens.value = 2
    yield panel
    panel.close()


def test_generating_shows_each_prompt_with_its_labels_and_both_texts(panel, model):
    tab, hook = panel.from_file, wb.ablate("mlp_residual")
    assert tab.path.options == ("it's.csv",)
    tab.path.value = "it's.csv"
    assert panel.wait() is None
    assert f"007{TEXTS[7]}" in text_of(tab.table)
    panel.attach(hook)
    tab.start_button.click()
    hooked, plain = (wb.generate(model, TEXTS, hooks=hooks, max_new_tokens=2).texts for hooks in ([hook], None))
    assert panel.wait().texts == hooked != plain
    click(tab.table, "Next →")
    assert f"009{TEXTS[9]}{hooked[9]}{plain[9]}" in text_of(tab.table)
    assert run_code(panel.code, model=model)[1]["generated"].tolist() == hooked
    assert panel.save().load("labels")["code"].values.tolist()[7] == "007"


@pytest.mark.parametrize(("tokens", "folder"), [("all", ""), ("last", "acts"), ("mean", "")])
def test_capturing_keeps_the_labels_and_its_code_runs(panel, model, tokens, folder):
    tab = panel.from_file
    tab.tokens.value, tab.store.value, tab.first.value = tokens, folder, 3
    panel.run_file("it's.csv", capture=True)
    expected = wb.capture(model, TEXTS[:3], "post_mlp", tokens=tokens, labels={"code": ["000", "001", "002"]})
    xr.testing.assert_allclose(panel.wait(), expected)
    click(tab.table, "2")
    if tokens == "all":
        assert set(panel.viewer.array["code"].values) == {"002"}
    assert panel.save().load("activations")["code"].values[-1] == "002"
    xr.testing.assert_allclose(run_code(panel.code.replace("'acts'", "'again'"), model=model)[0]["acts"], expected)


def test_prompts_go_as_a_users_messages_if_asked(panel, model):
    model.tokenizer.chat_template = "{{ messages[0].role }} says {{ messages[0].content }}"
    panel.from_file.chat.value = True
    panel.run_file("it's.csv")
    expected = [f"user says {text}" for text in TEXTS]
    assert panel.wait().prompts == run_code(panel.code, model=model)[0]["out"].prompts == expected


def test_errors_show_in_the_panel_and_options_are_the_way_out(panel, shown_errors):
    tab = panel.from_file
    tab.start_button.click()
    assert "no file yet" in tab.errors.text
    Path("odd.csv").write_bytes("question,n\nCafé,1".encode("cp1252"))
    tab.path.value = "odd.csv"
    steps = {"": "encoding='cp1252'", "cp1252": "Write the options", "column=exit()": "Write the options"}
    for options, message in (steps | {"encoding='cp1252'": "column="}).items():
        tab.options.value = options
        with pytest.raises(ValueError, match=message):
            panel.wait()
        assert message in tab.errors.text
    tab.options.value = "encoding='cp1252', column='question'"
    panel.wait()
    assert "Café" in text_of(tab.table)


def test_an_upload_replaces_no_file(panel, shown_errors):
    tab = panel.from_file
    for content, kept in ((b"one\n", "a.txt"), (b"two\n", "a-2.txt"), (b"one\n", "a.txt")):
        tab.upload.receive({"name": "../a.txt", "size": 4})
        for start in (0, 2):
            tab.upload.receive({"start": start}, content[start : start + 2])
        panel.wait()
        assert Path(tab.path.value) == Path("uploads", kept)
        assert tab.prompts["text"].tolist() == [content.decode().strip()]
    tab.upload.receive({"name": "big.txt", "size": 10**9})
    assert "up to 200 MB" in tab.errors.text
