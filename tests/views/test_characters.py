"""Any text, cut into tokens at any bytes. The text itself is the oracle."""

from itertools import pairwise

import numpy as np
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb


def tokens(pieces, **coords):
    coords["token_text"] = np.array([piece.decode(errors="backslashreplace") for piece in pieces], object)
    return xr.DataArray(np.zeros(len(pieces)), {name: ("token", x) for name, x in coords.items()}, "token")


@given(st.text("a é日🦜\n", min_size=1, max_size=8), st.sets(st.integers(1, 30)))
def test_tokens_join_up_to_the_text_and_each_names_its_characters(text, cuts):
    content = text.encode()
    edges = sorted({0, len(content), *(cut for cut in cuts if cut < len(content))})
    spans = list(pairwise(edges))
    array = tokens([content[start:stop] for start, stop in spans])
    assert "".join(wb.views.readable_tokens(array, running=True)) == text
    owner = [at for at, character in enumerate(text) for _ in character.encode()]
    names = [name.partition("(")[0] for name in wb.views.readable_tokens(array)]
    assert names == [text[owner[start] : owner[stop - 1] + 1] for start, stop in spans]


def test_bytes_that_are_no_neighbours_are_not_joined():
    pieces = [b"\xc3", b"\xa9"]
    assert wb.views.readable_tokens(tokens(pieces, position=[4, 5])) == ["é(1/2)", "é(2/2)"]
    for apart in ({"position": [4, 6]}, {"position": [4, 5], "sample": [0, 1]}):
        assert wb.views.readable_tokens(tokens(pieces, **apart)) == [r"\xc3", r"\xa9"]


def test_figures_label_a_split_character_as_itself():
    axes = wb.views.activation_heatmap(tokens([b"\xc3", b"\xa9"]).expand_dims(hidden=2)).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["é(1/2)", "é(2/2)"]
