"""A real second process writes, and is read from, refused and killed."""

import multiprocessing
import os
import resource
import signal
import time

import numpy as np
import pytest

from tests.store.pieces import ORIGIN, assert_same, make_piece, write
from workbench.store import StoreError, StoreWriter, concat, open_store

# A fork server imports once, and has none of this process's threads.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])


def piece(sample, seed=0):
    return make_piece([1 + sample % 4], sample, {"note": [f"sample\0{sample}"]}, seed)


def write_forever(path, options, started):
    with StoreWriter(path, ORIGIN, **options) as writer:
        started.send(None)
        for sample in range(writer.samples, 10_000):
            writer.append(piece(sample), str(sample))


def write_and_die_at_sync(path, options, number):
    """Writes two samples, unless it is killed just before the sync of that number."""
    syncs = iter(range(number))

    def sync_or_die(_):
        if next(syncs, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = sync_or_die
    write(path, [piece(0), piece(1)], **options)


def write_past_a_size_limit(path, result):
    with StoreWriter(path, ORIGIN) as writer:
        writer.append(piece(0), "")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        write(path, [make_piece([200], 1, {"note": ["too large"]})], resume=True)
    except OSError as error:
        result.send(str(error))


def run(function, *arguments):
    process = processes.Process(target=function, args=arguments, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode


@pytest.fixture
def start_writer():
    started = []

    def start(path, **options):
        receiver, sender = processes.Pipe(duplex=False)
        started.append(processes.Process(target=write_forever, args=(path, options, sender), daemon=True))
        started[-1].start()
        assert receiver.poll(60)
        return started[-1]

    yield start
    for process in started:
        process.kill()


def checked_samples(path):
    """How many samples the store has, once they are known to be 0, 1, 2, ... and whole."""
    acts = open_store(path)
    count = len(np.unique(acts["sample"])) if acts.variables else 0
    if count:
        assert_same(acts, concat([piece(sample) for sample in range(count)]))
    return count


def test_a_store_is_read_while_another_process_writes_it(tmp_path, start_writer):
    path, counts = tmp_path / "acts", set()
    process = start_writer(path)
    while len(counts - {0}) < 3:
        assert process.is_alive()
        counts.add(checked_samples(path))
    assert not open_store(path).attrs["complete"]
    with pytest.raises(StoreError, match="Another capture is writing"):
        write(path, [], resume=True)


def test_kills_at_random_moments_neither_repeat_nor_skip_a_sample(tmp_path, start_writer):
    path, committed = tmp_path / "acts", 0
    for delay in np.random.default_rng(0).uniform(0, 0.08, 10):
        process = start_writer(path, resume=True)
        time.sleep(delay)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        earlier, committed = committed, checked_samples(path)
        assert committed >= earlier
    with StoreWriter(path, ORIGIN, resume=True) as writer:
        assert (writer.samples, writer.digest) == (committed, str(committed - 1) if committed else "")
        writer.append(piece(committed), "")
    assert checked_samples(path) == len(list(path.glob("*.h5*"))) == committed + 1


def test_a_new_store_resumes_after_a_kill_at_every_step(tmp_path):
    number = 0
    while run(write_and_die_at_sync, path := tmp_path / str(number), {}, number) == -signal.SIGKILL:
        with StoreWriter(path, ORIGIN, resume=True) as writer:
            for sample in range(checked_samples(path), 2):
                writer.append(piece(sample), "")
        assert checked_samples(path) == 2
        number += 1
    assert number > 6


def test_an_overwrite_killed_at_any_step_leaves_the_old_store_or_the_new(tmp_path):
    old = piece(0, seed=1)
    path, number = write(tmp_path / "acts", [old]), 0
    while True:
        assert run(write_and_die_at_sync, path, {"overwrite": True}, number) == -signal.SIGKILL
        if open_store(path).sizes["token"] != old.sizes["token"]:
            break
        assert_same(open_store(path), old)
        number += 1
    assert number > 6
    assert checked_samples(path) == 2
    assert len(list(write(path, [], resume=True).glob("*.h5*"))) == 2


def test_a_write_that_the_system_refuses_is_explained(tmp_path):
    receiver, sender = processes.Pipe(duplex=False)
    assert run(write_past_a_size_limit, tmp_path / "acts", sender) == 0
    assert receiver.poll()
    assert "resume=True" in receiver.recv()
    assert checked_samples(tmp_path / "acts") == 1
