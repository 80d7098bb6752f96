"""The pieces of a reply against the tokenizer's decoding of all of it."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tests.serving.served import small_model, small_tokenizer
from workbench.serving.transcript import Transcript
from workbench.serving.vocabulary import Vocabulary

BYTES = small_tokenizer()
TEXTS = st.text("ab .\né€😀", max_size=16)


def pieces_of(transcript, ids):
    taken = itertools.takewhile(lambda _: not transcript.is_stopped, ids)
    return [*map(transcript.add, taken), transcript.finish()]


def encoded(text):
    return BYTES(text, add_special_tokens=False).input_ids


@settings(max_examples=300)
@given(TEXTS, TEXTS, st.lists(st.text("ab \n€", min_size=1, max_size=3), max_size=1))
def test_pieces_join_to_the_text_before_the_stop_string(prompt, text, stops):
    transcript = Transcript(BYTES.decode, encoded(prompt), stops)
    pieces = pieces_of(transcript, encoded(text))
    expected = text.split(stops[0])[0] if stops else text
    assert "".join(pieces) == expected
    assert transcript.is_stopped == (expected != text)
    assert transcript.settled == sum(offset < len(expected) for offset in transcript.offsets)


@settings(max_examples=200)
@given(st.lists(st.integers(0, len(BYTES) - 1), max_size=24))
def test_any_tokens_give_what_the_tokenizer_decodes(ids):
    transcript = Transcript(BYTES.decode, encoded("a"), hidden=range(4))
    assert "".join(pieces_of(transcript, ids)) == BYTES.decode(ids, skip_special_tokens=True)
    assert transcript.settled == len(ids)


def test_text_is_held_back_only_while_it_might_become_a_stop_string():
    transcript = Transcript(BYTES.decode, stops=["abc", "x"])
    assert pieces_of(transcript, encoded("1ab2€abc3")) == ["1", "", "", "ab2", "", "€", "", "", "", ""]


@pytest.mark.parametrize("prompt", [["▁a"], ["▁a", "<s>"], ["▁a", "<0xC3>", "<0xA9>"]])
def test_a_tokenizer_that_drops_a_first_space_and_falls_back_to_bytes(prompt):
    names = ["<s>", "▁a", "▁b", "<0xC3>", "<0xA9>"]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    for ids, expected in (([2, 0, 1, 3, 4, 3, 4, 2], " b aéé b"), ([3, 4, 1], "é a"), ([3, 4, 3], "é\ufffd")):
        transcript = Transcript(tokenizer.decode, list(map(names.index, prompt)), hidden={0})
        assert "".join(pieces_of(transcript, ids)) == expected


def test_the_bytes_of_tokens_join_to_the_text():
    vocabulary, text = Vocabulary(small_model(), 100), "the café\0 \\xe9 ␀ €😀\ufffd"
    assert b"".join(map(vocabulary.bytes_of, encoded(text))) == text.encode()
