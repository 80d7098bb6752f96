"""The tabs that read a file, through their controls."""

import copy
import inspect
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from tests.tiny import tiny_model
from tests.widgets.trees import click, eventually, run_code, text_of
from tests.widgets.workbenches import attach
from workbench import progress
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
    xr.testing.assert_allclose(run_code(panel.code, model=model)[0]["acts"], expected)


def test_the_code_of_a_hooked_capture_runs_while_its_store_exists(panel):
    attach(panel, "steer", "post_mlp", vector="", layers="0")
    panel.attach(wb.ablate("mlp_residual", layers=1))
    panel.from_file.store.value = "acts"
    panel.run_file("it's.csv", capture=True)
    acts = panel.wait().compute()
    xr.testing.assert_allclose(run_code(panel.save().load("code").item())[0]["acts"], acts)
    xr.testing.assert_identical(wb.open_store("acts"), acts)


def test_saved_code_keeps_its_file_and_a_changed_file_marks_the_result(panel):
    panel.run_file("it's.csv")
    texts, first = panel.wait().texts, panel.save()
    Path("it's.csv").write_text("text\nAnother\n")
    panel.from_file.compare()
    assert "Out of date: the file has changed." in panel.from_file.notice.text
    assert "has changed since this result was made" in panel.code.splitlines()[0]
    assert run_code(first.load("code").item())[0]["out"].texts == texts
    panel.run_file()
    assert panel.save().config != first.config
    assert panel.from_file.notice.text == ""


def test_prompts_go_as_a_users_messages_if_asked(panel, model):
    model.tokenizer.chat_template = "{{ messages[0].role }} says {{ messages[0].content }}"
    panel.from_file.chat.value = True
    panel.run_file("it's.csv")
    expected = [f"user says {text}" for text in TEXTS]
    assert panel.wait().prompts == run_code(panel.code, model=model)[0]["out"].prompts == expected


def offered(tab):
    return [name for name, control in tab.options.controls.items() if control.layout.display is None]


def refused(panel, message, *controls):
    """The error is on show, with just these controls, and it names each by its label."""
    with pytest.raises(Exception, match=message):
        panel.wait()
    assert offered(panel.tab) == list(controls)
    assert not controls or panel.tab.options.controls[controls[-1]].description in panel.tab.errors.text


def test_controls_appear_as_messages_ask_for_them_and_go_with_the_file(panel, shown_errors):
    tab, controls = panel.from_file, panel.from_file.options.controls
    tab.start_button.click()
    refused(panel, "no file yet")
    Path("odd.csv").write_bytes('question:n\n"Café" au lait:1'.encode("cp1252"))
    tab.path.value = "odd.csv"
    refused(panel, "encoding='cp1252'", "encoding")
    for switch in ("All options", "Fewer options"):
        click(tab.options.switch, switch)
    refused(panel, "encoding='cp1252'", "encoding")
    controls["encoding"].value = "cp1252"
    refused(panel, "No column is named", "column", "format", "encoding", "separator")
    controls["separator"].value = ":"
    refused(panel, "No column is named", "column", "format", "encoding", "separator")
    assert tab.errors.text.startswith("Cannot read odd.csv")
    assert controls["column"].options == ("question", "n")
    controls["column"].value = "question"
    refused(panel, "quotes=False", "column", "format", "encoding", "separator", "quotes")
    controls["quotes"].value = "are plain text"
    tab.start_button.click()
    assert panel.wait().prompts == ['"Café" au lait']
    tab.path.value = "it's.csv"
    panel.wait()
    assert (offered(tab), tab.options.values, tab.previewed["text"].tolist()) == ([], {}, TEXTS)
    click(tab.options.switch, "All options")
    assert offered(tab) == list(controls)


def test_each_option_of_read_prompts_has_a_control(panel):
    assert set(list(inspect.signature(wb.read_prompts).parameters)[1:]) <= panel.from_file.options.controls.keys()


@pytest.mark.parametrize(("captures", "chat"), [(True, False), (False, False), (False, True)])
def test_a_prompt_that_is_too_long_can_be_cut(panel, model, shown_errors, captures, chat):
    tab, long = panel.from_file, "one two " * model.config.max_position_embeddings
    model.tokenizer.chat_template, tab.chat.value = "{{ messages[0].content }}", chat
    Path("long.txt").write_text("short\n" * 9 + long)
    panel.run_file("long.txt", captures)
    refused(panel, "max_length=", "max_length")
    assert long in text_of(tab.table)  # the table has turned to its page
    tab.options.controls["max_length"].value = 3
    panel.run_file(capture=captures)
    for result in (panel.wait(), run_code(panel.code, model=model)[0]["acts" if captures else "out"]):
        assert ("".join(result["token_text"].values[9:]) if captures else result.prompts[9]) == "one two one"


def test_a_label_that_clashes_can_be_renamed(panel, model, shown_errors):
    Path("clash.csv").write_text("text,position\nHello,left\n")
    panel.run_file("clash.csv", capture=True)
    refused(panel, "of its own", "rename")
    panel.from_file.options.controls["rename"].value = "position"
    panel.run_file(capture=True)
    assert panel.wait()["my_position"].item() == run_code(panel.code, model=model)[0]["acts"]["my_position"] == "left"


@pytest.fixture
def held(panel):
    """A hook that holds each pass until `go` is set. `reached` is set when one waits."""
    reached, go = threading.Event(), threading.Event()
    panel.attach(wb.Hook("post_mlp", lambda x, ctx: (reached.set(), go.wait(30), x)[-1], layers=0))
    yield reached, go
    go.set()


def test_another_file_neither_stops_a_capture_nor_disables_a_button(panel, held):
    tab, (reached, go), disabled = panel.from_file, held, []
    tab.start_button.observe(disabled.append, "disabled")
    tab.path.value = "it's.csv"
    panel.wait()
    assert not disabled
    tab.capture_button.click()
    assert reached.wait(30)
    tab.upload.receive({"name": "new.txt", "size": 5})
    tab.upload.receive({"start": 0}, b"fresh")
    eventually(lambda: "fresh" in text_of(tab.table))
    go.set()
    assert set(panel.wait()["code"].values) == set(tab.prompts["code"])
    assert 'file was "it\'s.csv"' in tab.notice.text
    assert "fresh" in text_of(tab.table)
    assert TEXTS[0] in text_of(tab.earlier)
    tab.path.value = "it's.csv"
    panel.wait()
    assert (tab.notice.text, text_of(tab.earlier)) == ("", "")


def test_a_stopped_capture_goes_on_and_only_its_own_store_is_overwritten(panel, held, shown_errors):
    tab, (reached, go) = panel.from_file, held
    tab.store.value = "acts"
    panel.run_file("it's.csv", capture=True)
    assert reached.wait(30)
    tab.stop_button.click()
    go.set()
    assert (panel.wait(), tab.options.values) == (None, {"existing": "resume"})
    tab.capture_button.click()
    assert set(panel.wait()["sample"].values) == set(range(10))
    tab.tokens.value = "last"
    tab.capture_button.click()
    refused(panel, "overwrite=True", "existing")
    tab.options.controls["existing"].value = "overwrite"
    tab.capture_button.click()
    assert panel.wait().sizes["token"] == 10
    tab.store.value = "other"
    assert tab.options.values == {}


def test_ablating_after_a_capture_into_a_store_makes_another_store(panel, model):
    tab = panel.from_file
    tab.store.value = "acts"
    panel.run_file("it's.csv", capture=True)
    before = panel.wait().load()
    for head, name in enumerate(("acts-ablated", "acts-ablated-2")):
        tab.viewer.toolbar.act("ablate", [[0, head]])
        hook = wb.ablate("attn_weighted_values", layers=0, heads=range(head + 1))
        xr.testing.assert_allclose(
            panel.wait()["post_mlp"], wb.capture(model, tab.prompts, "post_mlp", hooks=hook)["post_mlp"]
        )
        assert (tab.store.value, tab.notice.text) == (name, "")
    xr.testing.assert_equal(wb.open_store("acts"), before)


def test_many_labels_are_folded_and_none_is_lost(panel):
    Path("wide.csv").write_text("text," + ",".join(f"l{at}" for at in range(20)) + "\nHi" + ",x" * 19 + ",last")
    panel.from_file.path.value = "wide.csv"
    panel.wait()
    assert text_of(panel.from_file.table).endswith("lastHi15 more columns")


def test_a_file_of_pairs_is_told_what_it_lacks_and_its_columns_can_be_named(panel, model, shown_errors):
    tab, controls = panel.patching, panel.patching.options.controls
    Path("pairs.csv").write_text("clean,other,answer\nThe key,The keys, is\n")
    panel.show_tab("Patching")
    assert "pairs.csv" in tab.path.options
    tab.path.value = "pairs.csv"
    refused(panel, "needs the column corrupt beside 'clean'", "column", "corrupt")
    controls["column"].value = "clean"
    refused(panel, "has no column corrupt", "column", "corrupt")
    controls["corrupt"].value = "other"
    refused(panel, "has no column correct", "column", "corrupt", "correct")
    controls["correct"].value = "answer"
    panel.patch()
    np.testing.assert_allclose(panel.wait()["corrupt"], wb.score(model, "The keys", wb.log_prob(" is")), 1e-5)
    assert text_of(tab.table).endswith("The keyThe keys␣is")


def test_naming_the_corrupt_column_is_enough(panel, model, shown_errors):
    Path("pairs.csv").write_text("Clean,other,correct\nThe key,The keys, is\n")
    panel.show_tab("Patching")
    panel.patching.path.value = "pairs.csv"
    refused(panel, "needs the column corrupt beside 'Clean'", "column", "corrupt")
    panel.patching.options.controls["corrupt"].value = "other"
    panel.patch()
    np.testing.assert_allclose(panel.wait()["clean"], wb.score(model, "The key", wb.log_prob(" is")), 1e-5)


def test_progress_is_shown_in_the_tab_and_no_tab_prints_a_bar(panel, monkeypatch):
    def bar(**options):
        printed.extend([options["desc"]] * (not options["disable"]))
        return real(**options)

    printed, statuses, real, tab = [], [], progress.tqdm, panel.from_file
    monkeypatch.setattr(progress, "tqdm", bar)
    tab.status.observe(lambda _: statuses.append(tab.status.text), "spans")
    Path("many.txt").write_text("A cat\n" * 40)
    attach(panel, "steer", "post_mlp", vector="", layers="0")
    for press in (
        lambda: panel.run_file("many.txt"),
        lambda: panel.run_file(capture=True),
        panel.generate,
        panel.patch,
    ):
        press()
        panel.wait()
    assert printed == []
    for what in ("Generating", "Generating without the hooks"):
        assert {f"{what}… 33%", f"{what}… 100%"} <= set(statuses)


@pytest.mark.parametrize(
    ("how", "answer", "shown"), [("words", "7", "7"), ("words after a space", " 7", "␣7"), ("token ids", 7, "(")]
)
def test_answers_that_are_numbers_are_words_or_ids(panel, model, shown_errors, how, answer, shown):
    Path("pairs.csv").write_text("clean,corrupt,correct\n3 + 4 =,3 + 5 =,7\n")
    panel.show_tab("Patching")
    panel.patching.path.value = "pairs.csv"
    refused(panel, "words or token ids", "answers")
    panel.patching.options.controls["answers"].value = how
    panel.patch()
    np.testing.assert_allclose(panel.wait()["clean"], wb.score(model, "3 + 4 =", wb.log_prob(answer)), 1e-5)
    assert text_of(panel.patching.table).endswith(f"3 + 5 ={shown}")
    xr.testing.assert_allclose(run_code(panel.code, model=model)[0]["effect"], panel.effect)


@pytest.mark.parametrize(("bad", "message"), [(99999, "cannot be scored.*vocabulary"), ("", "has no answer")])
def test_a_bad_answer_names_its_row(panel, shown_errors, bad, message):
    Path("pairs.csv").write_text("clean,corrupt,correct,wrong\n" + "a b,a c,7,8\n" * 9 + f"a d,a e,7,{bad}\n")
    panel.patching.path.value = "pairs.csv"
    panel.patching.options.controls["answers"].value = "token ids"
    panel.patch()
    with pytest.raises(ValueError, match=rf"Row 10 of pairs.csv \(sample 9\) {message}"):
        panel.wait()
    assert "a da e" in text_of(panel.patching.table)


def test_a_cell_of_one_pair_opens_that_pairs_head_and_the_map_has_a_title(panel, model):
    tab = panel.patching
    Path("pairs.csv").write_text("clean,corrupt,correct\n" + "".join(f"a {at},b {at}, is\n" for at in range(10)))
    tab.path.value, tab.options.controls["layers"].value = "pairs.csv", "1"
    panel.patch()
    assert panel.wait()["layer"].values.tolist() == [1]
    assert "attn_weighted_values · mean of 10 samples" in text_of(tab.viewer.toolbar)
    tab.viewer.choose(visualizer="array_heatmap")
    tab.viewer.view.act("cell", 1, 9)
    expected = wb.capture(model, "a 9", "attn_probs")["attn_probs"].sel(layer=1, head=1)
    np.testing.assert_allclose(tab.pattern.array, expected, atol=1e-6)
    assert "Ablate head 1.1" in text_of(tab.pattern.toolbar)
    assert run_code(f"{panel.code}{tab.pattern.code}", model=model)[1].axes
    tab.first.value = 2
    assert "first was" in tab.notice.text


def test_typed_prompts_and_answers_show_split_characters_whole(panel):
    panel.patching.clean.value = panel.patching.corrupt.value = "a日"
    assert text_of(panel.patching.aligned) == "aa日(1/2)日(1/2)日(2/2)日(2/2)correct ␣Marywrong ␣John"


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
