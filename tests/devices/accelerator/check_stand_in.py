"""The stand-in catches what it is there to catch."""

from unittest import mock

import pytest
import torch

from tests.devices import stand_in


def ones(device, **options):
    return torch.ones(3, device=device, **options)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones("gpu") + ones("cpu"),
        lambda: ones("gpu:0") @ ones("gpu:1"),
        lambda: torch.cat([ones("cpu"), ones("gpu")]),
        lambda: ones("cpu")[ones("gpu", dtype=torch.long)],
        lambda: ones("gpu").gather(0, ones("cpu", dtype=torch.long)),
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()


@pytest.mark.parametrize(
    ("operation", "count"),
    [
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: x.new_tensor([1]), 1),
        (lambda x: torch.equal(x, x), 1),
        (lambda x: (x * torch.tensor(2.0)).to("gpu:1").softmax(0), 0),
        (lambda x: ones("cpu").to("gpu", non_blocking=True), 0),
    ],
)
def test_waits_are_counted(operation, count):
    x = ones("gpu")
    with stand_in.host_waits() as waits:
        operation(x)
    assert waits.total() == count


def test_waits_inside_a_module_are_told_from_others():
    module = torch.nn.ReLU()
    module.register_forward_hook(lambda _, __, x: x.cpu())
    with stand_in.host_waits(inside=torch.nn.ReLU) as waits:
        module(ones("gpu"))
        ones("gpu").cpu()
    assert waits.total() == 1


def test_float64_can_be_refused():
    with stand_in.without_float64(), pytest.raises(TypeError, match="float64"):
        ones("gpu").double()


def test_memory_runs_out_and_comes_back():
    memory = stand_in.memory[1]
    with mock.patch.object(memory, "capacity", memory.used + 60_000_000):
        held = torch.empty(10_000_000, device="gpu:1")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty_like(held)
        del held
        assert torch.empty(10_000_000, device="gpu:1").device.index == 1
