"""A stand-in for CUDA's graphs, on any device."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from workbench.decoding import graphs


class Tape(TorchDispatchMode):
    """Like a graph, it does the same operations on the same memory again, and runs no other Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs or {}, result := op(*args, **(kwargs or {}))))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            if not op.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def taped(work, device=None):
    with Tape() as tape:
        result = work()
    for op, args, _, made in tape.calls:
        places = {x.is_cpu for x in tree_leaves((args, made)) if isinstance(x, torch.Tensor) and x.ndim}
        assert len(places) < 2, f"A graph cannot use the host's memory, as {op} does."
    return result, tape.replay


def reads_a_value(work):
    with Tape() as tape:
        work()
    return any(
        op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default) for op, *_ in tape.calls
    )


def use_tapes(monkeypatch):
    monkeypatch.setattr(graphs, "make", taped)
    monkeypatch.setattr(graphs, "makes_the_host_wait", reads_a_value)
    monkeypatch.setattr(graphs, "are_available", lambda _: threading.current_thread() is threading.main_thread())
