"""Ctrl-C at any moment leaves a store whole and free, by the time that the KeyboardInterrupt arrives."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest

from tests.store.pieces import ORIGIN, assert_same, make_pieces, write
from workbench.store import StoreWriter, concat, open_store
from workbench.store import writer as writer_module

PIECES = [piece[["post_mlp"]].drop_vars(["token_text", "topic", "odd", "score"]) for piece in make_pieces([[1], [2]])]


@pytest.fixture(autouse=True)
def usual_handler():
    """Tests that run in the background start with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def ctrl_c_at(step, times):
    """A trace function that presses Ctrl-C at one call or line of the writer, and at the next `times - 1`."""
    steps = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (writer_module.__file__, contextlib.__file__):
            return None
        if event in ("call", "line") and step <= next(steps) < step + times:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)
        return trace

    return trace, steps


def assert_free_and_whole(path):
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("workbench-store")]
    with StoreWriter(path, ORIGIN, resume=True) as writer:
        for piece in PIECES[writer.samples :]:
            writer.append(piece, "")
    assert_same(open_store(path), concat(PIECES))


@pytest.mark.parametrize("resume", [False, True])
def test_ctrl_c_twice_at_every_step(tmp_path, monkeypatch, resume):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for step in itertools.count():
        path, (trace, steps) = tmp_path / str(step), ctrl_c_at(step, times=2)
        if resume:
            write(path, PIECES[:1])
        writer, before, interrupted = StoreWriter(path, ORIGIN, resume=resume), sys.gettrace(), False
        sys.settrace(trace)
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(writer).append(PIECES[resume], "")
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(before)
        if next(steps) <= step:
            break
        assert interrupted
        assert_free_and_whole(path)
    assert step > 60


def test_ctrl_c_while_the_writer_waits_for_the_disk(tmp_path, monkeypatch):
    write_shard, closing = writer_module.write_shard, threading.Event()

    def write_slowly(*arguments):
        closing.wait()
        for _ in range(3):
            threading.Event().wait(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        threading.Event().wait(0.05)
        return write_shard(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(writer_module, "write_shard", write_slowly)
        with StoreWriter(tmp_path, ORIGIN) as writer:
            writer.append(PIECES[0], "")
            closing.set()
    assert writer.samples == 1
    assert_free_and_whole(tmp_path)


def test_ctrl_c_between_pieces_is_not_put_off(tmp_path):
    with StoreWriter(tmp_path, ORIGIN), pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_writers_may_close_in_any_order_and_on_any_thread(tmp_path):
    first, second = (StoreWriter(tmp_path / name, ORIGIN).__enter__() for name in "ab")
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    (thread := threading.Thread(target=write, args=(tmp_path / "c", PIECES))).start()
    thread.join()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_same(open_store(tmp_path / "c"), concat(PIECES))
