"""A replayed step takes nothing from the host but its tokens, and a model on two devices is not replayed."""

import pytest

from tests.decoding.test_replaying import Bench, ragged
from tests.devices.accelerator.calls import every_edit
from tests.devices.accelerator.placements import placed


@pytest.mark.parametrize(("kind", "prefix"), [("llama", 0), ("mistral", 20)])
def test_with_edits_a_window_and_a_prefix(kind, prefix, monkeypatch):
    bench = Bench("gpu", monkeypatch)
    edits = [edit for edit in every_edit(3) if edit.is_replayable() and not (prefix and edit.differs_by_sample())]
    bench.compare(bench.model(kind), ragged(3, prefix), edits, capture="post_mlp", max_new_tokens=8)
    assert bench.counts == [7]


def test_not_on_two_devices(monkeypatch):
    bench = Bench("gpu", monkeypatch)
    bench.compare(placed("two devices"), ragged(1), max_new_tokens=8)
    assert not bench.counts
