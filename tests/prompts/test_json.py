"""Files that are one JSON value. What went into `json.dumps` or pandas is the oracle."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

texts = st.text(st.sampled_from('a ,[]{}"\n\\é\u2028'), min_size=1, max_size=6)
chats = st.lists(st.fixed_dictionaries({"role": st.just("user"), "content": texts}), min_size=1, max_size=2)
prompts = st.lists(texts | chats | st.lists(st.integers(0, 9), min_size=1, max_size=3), min_size=1, max_size=4)


@given(prompts, st.sampled_from([None, 0, 2]))
def test_every_layout_gives_the_prompts(read, prompts, indent):
    table = {"text": prompts, "role": [f"r{n}" for n in range(len(prompts))]}
    records = pd.DataFrame(table).to_dict("records")
    for layout in (prompts, {"prompts": prompts}):
        assert read(json.dumps(layout, indent=indent, ensure_ascii=False), "p.json") == {"text": prompts}
    for layout in (records, {"data": records}, table, pd.DataFrame(table).to_dict()):
        assert read(json.dumps(layout, indent=indent), "p.json") == table
    assert read("\n".join(map(json.dumps, records)), "p.json") == table


@given(chats | st.just([1, 2]), st.sampled_from([None, 2]))
def test_one_chat_or_one_list_of_ids_is_one_prompt(read, prompt, indent):
    for layout in (prompt, {"messages": prompt}):
        assert read(json.dumps(layout, indent=indent), "p.json") == {"text": [prompt]}


def test_what_stands_beside_the_prompts_labels_them_all(read):
    expected = {"text": ["a", "b"], "name": ["ioi", "ioi"]}
    assert read('{"name": "ioi", "prompts": ["a", "b"]}', "p.json") == expected
    assert read('{"name": "ioi", "data": [{"text": "a"}, {"text": "b"}]}', "p.json") == expected
    assert read('{"n": 1, "data": [{"text": "a", "n": 2}]}', "p.json") == {"text": ["a"], "n": [2], "file_n": [1]}
    assert read('{"text": "a", "tags": [{"x": 1}]}', "p.json") == {"text": ["a"], "tags": ['[{"x": 1}]']}
    with pytest.raises(ValueError, match="No column is named 'text'"):
        read('{"question": "a", "choices": ["x", "y"]}', "p.json")


def test_column_takes_what_looks_like_a_chat_as_records(read):
    assert read('[{"role": "cook", "content": "Hi"}]', "p.json", column="content") == {"text": ["Hi"], "role": ["cook"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\n[\n "a",\n "b"\n "c"\n]', r"Line 5 is not JSON \(Expecting ',' delimiter, at character 2\)"),
        ('[\n "a",\n "b"', "Line 3 is not JSON"),
        ('["a", 7]', "prompt of item 2 is 7"),
        ('[{"text": "a"},\n{"n": 1}]', "no prompt in item 2"),
        ('[\n{"text": "a", "text": "b"}]', "'text' stands twice"),
        ('{"text": ["a", "b"], "n": [1]}', r"prompt of line 1 is \['a', 'b'\]"),
        ("[]", "no prompts"),
    ],
)
def test_what_is_broken_names_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, "p.json")
