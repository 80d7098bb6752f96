"""However a file of pairs is headed or spaced, it gives the same table, or says what is unclear."""

import json

import pytest

import workbench as wb

ROW = ["So, the key", "So, the keys", " is", " are"]
EXPECTED = {name: [cell] for name, cell in zip(("text", "corrupt", "correct", "wrong"), ROW, strict=True)}
SPACED = "clean, corrupt, correct, wrong\n"


@pytest.mark.parametrize(
    "header",
    [
        "clean,corrupted,correct,wrong",
        "Clean,Corrupted,Correct,Wrong",
        "CLEAN,CORRUPT,CORRECT,WRONG",
        "Clean prompt,corrupted_prompt,correct,Wrong",
        "text,corrupt,correct,Wrong",
        "Text,Corrupted,Correct,Wrong",
        "prompt,Corrupt,Correct,Wrong",
    ],
)
def test_the_header_may_be_spelled_in_many_ways(read, header):
    assert read(f'{header}\n"So, the key","So, the keys", is, are\n') == EXPECTED
    assert read(json.dumps([dict(zip(header.split(","), ROW, strict=True))]), "p.json") == EXPECTED


@pytest.mark.parametrize(
    "row",
    [
        '"So, the key","So, the keys",  is,  are',
        '"So, the key","So, the keys"," is"," are"',
        '"So, the key", "So, the keys",  is,  are',
        '"So, the key", "So, the keys", " is", " are"',
    ],
)
def test_answers_keep_their_space_under_a_spaced_header(read, row):
    assert read(SPACED + row) == EXPECTED
    assert read(SPACED + "a,b, is, are")["wrong"] == [" are"]


def test_a_space_that_could_be_the_answers_is_refused(read):
    content = SPACED + 'The "is" key, The keys, is, are\n'
    with pytest.raises(ValueError, match=r"'correct' could be ' is' or 'is'.*line 2.*quotes.*separator=', '"):
        read(content)
    assert read(content, separator=", ")["correct"] == read(SPACED + 'a, b, "is", "are"')["correct"] == ["is"]
    with pytest.raises(ValueError, match="could be ' Paris' or 'Paris'"):
        read("text; Answer\nIt is in; Paris")
    assert read("text, target, topic\na, 1, sea") == {"text": ["a"], "target": [1], "topic": ["sea"]}


@pytest.mark.parametrize(
    ("rows", "line"),
    [('a, b, " is", are', 2), ('a, b, " is", " are"\nc, d, runs, run', 3), ('a, b, "is", "are"\nc, d,  is, are', 3)],
)
def test_one_clear_answer_does_not_settle_the_others(read, rows, line):
    with pytest.raises(ValueError, match=f"different tokens. From line {line} on"):
        read(SPACED + rows)


def test_a_space_before_only_one_side_of_each_pair_is_refused(read):
    with pytest.raises(ValueError, match=r"line 2 on.*' The keys'.*in quotes"):
        read("clean,corrupt,correct\nThe key, The keys, is")
    with pytest.raises(ValueError, match=r"line 3 on.*' d'"):
        read('text,corrupt\na," b"\nc, d')
    assert read('clean,corrupt\nThe key," The keys"')["corrupt"] == [" The keys"]


def test_two_spellings_of_one_column(read):
    with pytest.raises(ValueError, match=r"'wrong' could be any of \['Wrong', 'WRONG'\]"):
        read("clean,corrupt,Wrong,WRONG\na,b,c,d")
    assert read("clean,corrupted,corrupt\na,b,c") == {"text": ["a"], "corrupt": ["c"], "corrupted": ["b"]}


@pytest.mark.parametrize(
    ("name", "content", "absent"),
    [("a.csv", "Clean,correct\nThe key, is\n", "corrupt"), ("a.jsonl", '{"corrupted": "a", "correct": "b"}', "clean")],
)
def test_a_file_with_one_side_of_its_pairs_is_told_which_is_missing(tmp_path, name, content, absent):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"pairs needs the column {absent} beside") as caught:
        wb.read_prompts(tmp_path / name)
    assert caught.value.columns[1] == "correct"
