"""One selection means the same in an edit, a capture and a patch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.by_hand import close
from workbench.variables.selection import Positions


@given(
    chosen=st.none() | st.sampled_from(["prompt", "response"]) | st.lists(st.integers(-6, 8), min_size=1),
    length=st.integers(6, 9),
    reply=st.integers(1, 6),
)
def test_positions_are_those_of_pythons_indexing_for_arrays_and_tensors(chosen, length, reply):
    every = list(range(length))
    parts = {"None": every, "prompt": every[:reply], "response": every[reply - 1 :]}
    expected = parts[str(chosen)] if str(chosen) in parts else sorted({every[at] for at in chosen if at < length})
    for make in (np.array, torch.tensor):
        assert np.flatnonzero(Positions.of(chosen).mask(make(every), make(length), make(reply))).tolist() == expected


def test_the_response_can_be_captured_and_patched(smollm):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in ("Hot?", "Cold?")
    ]
    edited = wb.capture(smollm, chats[0], "pre_block", 0, hooks=wb.ablate("pre_block", 0, positions="response"))
    response = np.flatnonzero((edited["pre_block"] == 0).all("hidden")).tolist()
    assert wb.capture(smollm, chats[0], "pre_block", 0, tokens="response")["position"].values.tolist() == response
    options = {"variable": "post_mlp", "layers": 28, "metric": wb.logit(5)}
    close(*(wb.patch(smollm, *chats, over=[], positions=at, **options) for at in ("response", response)))
    by_position = wb.patch(smollm, *chats, over="position", positions="response", **options)
    assert by_position.dropna("position")["position"].values.tolist() == response


def test_pairs_of_layer_and_head_are_refused_in_a_grid(llama):
    with pytest.raises(ValueError, match="not pairs"):
        wb.patch(llama, [3, 4], [3, 5], "query_states", "head", heads=[(1, 2)], metric=wb.logit(1))
