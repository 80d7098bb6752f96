"""Values arrive whole, with no more waits than are promised."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.devices import stand_in
from workbench.transfers import to_device, to_host

DTYPES = st.sampled_from([torch.bool, torch.bfloat16, torch.float32, torch.int64])
VIEWS = st.sampled_from(
    [lambda x: x, lambda x: x.T, lambda x: x[:, 1], lambda x: x[1, 1], lambda x: x[:0], lambda x: x[:1, 1]]
)


@given(st.lists(st.tuples(DTYPES, VIEWS, st.sampled_from(["cpu", "gpu:0", "gpu:1"])), max_size=6))
def test_tensors_of_any_kind_reach_the_host_with_one_wait_a_device(kinds):
    wholes = [(torch.randn(3, 5) * 3).round().to(dtype) for dtype, _, _ in kinds]
    tensors = {at: view(wholes[at].to(device)) for at, (_, view, device) in enumerate(kinds)}
    with stand_in.host_waits() as waits:
        moved = to_host(tensors)
    assert waits.total() <= len({device for *_, device in kinds} - {"cpu"})
    torch.testing.assert_close(moved, {at: view(wholes[at]) for at, (_, view, _) in enumerate(kinds)}, rtol=0, atol=0)


def test_float64_is_narrowed_before_it_is_sent():
    with stand_in.without_float64(), stand_in.host_waits() as waits:
        sent = to_device(np.array([0.5, 2]), torch.device("gpu:1"), torch.float32)
    assert not waits
    assert (str(sent.device), sent.tolist()) == ("gpu:1", [0.5, 2])
