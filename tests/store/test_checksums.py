"""Checksummed JSON stays JSON, and no flipped bit in it goes unnoticed."""

import json

import pytest

from workbench.store.checksums import (
    decode_document,
    decode_line,
    decode_lines,
    encode_document,
    encode_line,
    encode_object_line,
)

VALUES = [[3, 0.5, {"loss": 1.5}], {"name": "a\nb\0é\ud800"}]


def flips(content):
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        yield bytes(damaged)


def test_lines_are_json_and_come_back():
    lines = list(map(encode_line, VALUES))
    assert [json.loads(line)[1] for line in lines] == list(map(decode_line, lines)) == VALUES
    assert decode_lines(b"".join(lines)) == (VALUES, sum(map(len, lines)))


def test_an_unfinished_line_is_ignored():
    first, last = map(encode_line, VALUES)
    for rest in [last[:size] for size in range(len(last))] + [last[:-1] + b"\0"]:
        assert decode_lines(first + rest) == (VALUES[:1], len(first))


def test_lines_without_a_checksum_count_only_in_format_1():
    content = b'[3, 0.5, {"loss": 1.5}]\n' + encode_line(VALUES[1])
    assert decode_lines(content, format1=True)[0] == VALUES
    for read in (lambda: decode_lines(content), lambda: decode_lines(content.replace(b"name", b"same"), format1=True)):
        with pytest.raises(ValueError, match="checksum"):
            read()


def test_an_object_stays_one():
    line = encode_object_line(VALUES[1])
    assert json.loads(line)["name"] == VALUES[1]["name"]
    assert decode_line(line) == VALUES[1]


@pytest.mark.parametrize("encode", [encode_line, encode_object_line])
def test_every_flipped_bit_in_lines_is_refused(encode):
    for damaged in flips(encode(VALUES[1]) * 2):
        with pytest.raises(ValueError, match=r"checksum|newline"):
            decode_lines(damaged)


def test_a_document_is_json_and_no_flipped_bit_changes_it():
    fields = {"format_version": 2, "origin": {"layers": [1, 2], "name": "é"}}
    content = encode_document(fields)
    assert json.loads(content).items() > fields.items()
    assert decode_document(content) == fields
    assert decode_document(b'{"format_version": 1}') == {"format_version": 1}
    for damaged in flips(content):
        with pytest.raises(ValueError):  # noqa: PT011  (from the checksum, or from the JSON parser)
            decode_document(damaged)
