import json

from hypothesis import given
from hypothesis import strategies as st

from workbench.store.checksums import encode_line
from workbench.store.journal import commit_line


@given(st.lists(st.dictionaries(st.text(), st.integers(), max_size=2), max_size=3), st.integers(0, 25))
def test_a_new_line_takes_the_place_of_one_that_a_killed_writer_left_unfinished(tmp_path_factory, values, cut):
    file = tmp_path_factory.getbasetemp() / "journal.jsonl"
    file.write_bytes(b"".join(map(encode_line, values)) + encode_line({"never": "ended"})[:cut])
    commit_line(file, encode_line({"new": 1}))
    assert [json.loads(line)[1] for line in file.read_bytes().splitlines()] == [*values, {"new": 1}]
