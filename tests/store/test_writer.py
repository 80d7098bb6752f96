"""Who may write where, and what a failure leaves behind."""

import errno
import os
import threading

import pytest

from tests.store.pieces import ORIGIN, assert_same, make_pieces, write
from workbench.store import StoreError, StoreWriter, concat, hdf5, open_store
from workbench.store import writer as writer_module
from workbench.store.manifest import write_atomically


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "writer.lock"}


def write_then_interrupt(path, pieces, **options):
    with pytest.raises(KeyboardInterrupt), StoreWriter(path, ORIGIN, **options) as writer:  # noqa: PT012
        for piece in pieces:
            writer.append(piece, "interrupted")
        raise KeyboardInterrupt


@pytest.fixture
def fill_disk_at(monkeypatch):
    """Makes the disk report that it is full partway through the shard of some number, and only then."""

    def fill(number):
        def parts_until_full(file, parts):
            yield from parts
            if f"-{number:06d}-" in file.name:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(
            hdf5, "write_atomically", lambda file, parts: write_atomically(file, parts_until_full(file, parts))
        )

    return fill


def test_an_existing_store_is_refused(store):
    before = contents(store)
    with pytest.raises(FileExistsError, match=r"resume=True.*overwrite=True"):
        StoreWriter(store, ORIGIN)
    with pytest.raises(ValueError, match="only one"):
        StoreWriter(store, ORIGIN, resume=True, overwrite=True)
    assert contents(store) == before


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_what_is_no_store_is_never_touched(tmp_path, option):
    (tmp_path / "thesis.tex").write_text("three years")
    for path in (tmp_path, tmp_path / "thesis.tex"):
        with pytest.raises(FileExistsError, match="not a store"):
            write(path, make_pieces(), **{option: True})
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(StoreError, match="not a store"):
        write(tmp_path, make_pieces(), **{option: True})
    assert {file.name for file in tmp_path.iterdir()} == {"thesis.tex", "manifest.json"}


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
def test_a_new_path_or_an_empty_folder_starts_afresh(tmp_path, in_memory, options):
    for path in (tmp_path, tmp_path / "deep" / "acts"):
        assert_same(open_store(write(path, make_pieces(), **options)), in_memory)


def test_an_interrupt_commits_what_was_handed_over_and_resume_goes_on(tmp_path, in_memory):
    path, pieces = tmp_path / "acts", make_pieces()
    write_then_interrupt(path, pieces[:2])
    assert_same(open_store(path), concat(pieces[:2]))
    assert not open_store(path).attrs["complete"]
    with StoreWriter(path, ORIGIN | {"versions": "newer", "layers": (2, 5)}, resume=True) as writer:
        assert (writer.samples, writer.digest) == (3, "interrupted")
        writer.append(pieces[2], "last")
    assert (writer.samples, writer.digest) == (6, "last")
    assert_same(open_store(path), in_memory)
    assert open_store(path).attrs["complete"]


def test_a_finished_store_can_grow(tmp_path, in_memory):
    path = write(tmp_path / "acts", make_pieces()[:1])
    write_then_interrupt(path, [], resume=True)
    assert open_store(path).attrs["complete"]
    write_then_interrupt(path, make_pieces()[1:], resume=True)
    assert not open_store(path).attrs["complete"]
    assert_same(open_store(path), in_memory)


def test_resume_names_what_differs(store):
    with pytest.raises(ValueError, match="Cannot resume") as raised:
        StoreWriter(store, {"model": "large", "layers": [2, 5], "hooks": []}, dtype="float16", resume=True)
    for part in ('model was "tiny" and is now "large"', "hooks was not set", "'float32' and is now 'float16'"):
        assert part in str(raised.value)
    assert "layers" not in str(raised.value)


def test_resume_refuses_a_damaged_store_and_frees_it(store):
    next(store.glob("*.h5")).unlink()
    with pytest.raises(StoreError, match="is missing"):
        write(store, [], resume=True)
    assert open_store(write(store, make_pieces(), overwrite=True)).attrs["complete"]


def test_a_commit_cut_short_is_ignored_and_repaired(tmp_path, in_memory):
    path, pieces = tmp_path / "acts", make_pieces()
    write_then_interrupt(path, pieces[:2])
    [index] = path.glob("*.jsonl")
    index.write_bytes(index.read_bytes()[:-20])
    assert_same(open_store(path), pieces[0])
    assert_same(open_store(write(path, pieces[1:], resume=True)), in_memory)
    assert len(list(path.glob("*.h5"))) == 3


def test_a_second_writer_is_refused(store, in_memory):
    with StoreWriter(store, ORIGIN, resume=True):
        for option in ("resume", "overwrite"):
            with pytest.raises(StoreError, match="Another capture is writing"):
                write(store, [], **{option: True})
    assert_same(open_store(store), in_memory)


def test_an_overwrite_shows_only_when_it_has_finished(store, in_memory):
    (store / "notes.txt").write_text("mine")
    before, new = open_store(store), make_pieces(seed=1)
    with StoreWriter(store, {"model": "other"}, overwrite=True) as writer:
        for piece in new:  # the third append returns only once the first piece is written
            writer.append(piece, "")
        assert writer.samples > 0
        assert_same(open_store(store), in_memory)
    assert_same(open_store(store), concat(new))
    with pytest.raises(StoreError, match=r"overwritten.*Open it again"):
        before.load()
    assert len(list(store.glob("*.h5"))) == 3
    assert (store / "notes.txt").exists()


def test_a_failed_overwrite_keeps_the_old_bytes(store, fill_disk_at):
    before = contents(store)
    write_then_interrupt(store, make_pieces(seed=1), overwrite=True)
    assert contents(store) == before
    fill_disk_at(1)
    with pytest.raises(OSError, match=r"disk is full.*old store is unchanged"):
        write(store, make_pieces(seed=1), overwrite=True)
    assert contents(store) == before


def test_a_full_disk_is_explained_and_loses_nothing(tmp_path, fill_disk_at):
    fill_disk_at(1)
    with pytest.raises(OSError, match=r"disk is full.*2 samples committed are safe.*resume=True") as raised:
        write(tmp_path / "acts", make_pieces())
    assert raised.value.errno == errno.ENOSPC
    assert_same(open_store(tmp_path / "acts"), make_pieces()[0])
    assert len(list((tmp_path / "acts").glob("*.h5*"))) == 1


def test_a_failure_stops_an_endless_capture(tmp_path, fill_disk_at):
    fill_disk_at(0)
    with pytest.raises(OSError, match="disk is full"), StoreWriter(tmp_path / "acts", ORIGIN) as writer:  # noqa: PT012
        while True:
            writer.append(make_pieces()[0], "")


def test_a_store_that_failed_before_its_first_sample_does_not_block_the_next_try(tmp_path):
    write_then_interrupt(tmp_path / "acts", [])
    assert not (tmp_path / "acts").exists()


def test_a_store_with_no_samples_opens_empty(tmp_path):
    acts = open_store(write(tmp_path / "acts", []))
    assert not acts.variables
    assert acts.attrs["model"] == "tiny"


def test_append_waits_for_a_slow_disk(tmp_path, monkeypatch):
    write_shard, most_held = writer_module.write_shard, 0

    def write_slowly(*arguments):
        threading.Event().wait(0.02)
        return write_shard(*arguments)

    monkeypatch.setattr(writer_module, "write_shard", write_slowly)
    with StoreWriter(tmp_path / "acts", ORIGIN) as writer:
        for handed_over, piece in enumerate(make_pieces([[1]] * 6), start=1):
            writer.append(piece, "")
            most_held = max(most_held, handed_over - writer.samples)
    assert most_held <= 2
    with pytest.raises(RuntimeError, match="inside its `with` block"):
        writer.append(piece, "")
