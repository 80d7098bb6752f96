"""Stored weights arrive right by every route, on every kind of system, or the call fails and names the file."""

import errno
import fcntl
import gc
import itertools
import mmap
import os
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.weights import open_files, page_cache, readers
from workbench.weights.checkpoint import File, Stored, tensors_of
from workbench.weights.page_cache import PageCache, Route
from workbench.weights.plan import ALIGNMENT, Plan
from workbench.weights.recipes import Recipe, aten
from workbench.weights.slots import size_in_slot
from workbench.weights.streamer import Streamer, Weight

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
every_route = pytest.mark.parametrize("route", Route, ids=lambda route: route.name)


def streamed(path, values, gap=2, slots=3):
    """A streamer of these tensors as float32. They lie `gap` bytes apart in a file that ends with the last."""
    offsets = []
    with path.open("wb") as stream:
        for tensor in values:
            stream.write(b"\xff" * gap)
            offsets.append(stream.tell())
            stream.write(tensor.view(torch.uint8).numpy().data)
    file = File(path)
    return streamer_of([Stored(file, at, x.to("meta")) for at, x in zip(offsets, values, strict=True)], slots)


def streamer_of(sources, slots=3):
    weights = []
    for stored in sources:
        recipe = Recipe(stored.meta.float(), None, aten._to_copy.default, (Recipe(stored.meta, stored),))
        weights.append(Weight("weight", recipe, stored.offset % ALIGNMENT * (stored.meta.dtype == torch.float), False))
    work = max(weight.recipe.meta.nbytes for weight in weights) + ALIGNMENT
    plan = Plan(frozenset(), slots, max(size_in_slot([stored]) for stored in sources), work)
    return Streamer(weights, plan, torch.device("cpu"))


def some_values(count=5, rows=50):
    return [torch.randn(rows + i, 33, generator=torch.Generator().manual_seed(i)) for i in range(count)]


def check_passes(streamer, values, passes=2, between=lambda: None):
    with streamer.running(loops=True):
        for weight, expected in list(zip(streamer.weights, values, strict=True)) * passes:
            with streamer.holding(weight) as held:
                assert torch.equal(held, expected.float())
                between()


def take(route, monkeypatch):
    monkeypatch.setattr(PageCache, "route", lambda *_: route)


def is_direct(descriptor):
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("workbench")]


@given(
    st.lists(st.tuples(st.integers(1, 5000), st.sampled_from([torch.float, torch.half, torch.bfloat16])), min_size=1),
    st.sampled_from([0, 1, 2, 7, 4095, 4096]),
    st.integers(1, 4),
    st.lists(st.sampled_from(Route), min_size=1, max_size=7),
)
def test_any_tensor_at_any_offset_by_any_mix_of_routes(kinds, gap, slots, routes):
    values, turns = [torch.randn(1, size).to(dtype) for size, dtype in kinds], itertools.cycle(routes)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patched:
        patched.setattr(PageCache, "route", lambda *_: next(turns))
        check_passes(streamed(Path(folder, "weights"), values, gap, slots), values, passes=3)


@every_route
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_a_model_is_bit_identical_by_each_route(kind, stored, route, tmp_path, monkeypatch):
    tiny_model(kind).to(stored).save_pretrained(tmp_path)
    take(route, monkeypatch)
    model, resident, ids = wb.load(tmp_path, memory=300_000, device="cpu"), wb.load(tmp_path), random_ids(2, 5)
    for mode in (torch.inference_mode, torch.enable_grad):
        with mode():
            assert torch.equal(model(ids).logits, resident(ids).logits)
    assert model.offloading.bytes_moved > 0


@linux
@pytest.mark.parametrize("call", ["open", "preadv"])
def test_a_file_system_that_refuses_direct_reads(call, tmp_path, monkeypatch):
    real, refused, values = getattr(os, call), [], some_values()

    def refusing(first, second, *rest):
        if second & os.O_DIRECT if call == "open" else is_direct(first):
            refused.append(first)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(first, second, *rest)

    streamer = streamed(tmp_path / "weights", values, slots=1)
    take(Route.AROUND, monkeypatch)
    monkeypatch.setattr(os, call, refusing)
    check_passes(streamer, values)
    assert len(refused) <= 1  # none if the temporary folder itself refuses to open it so


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a file system in memory")
@pytest.mark.parametrize("route", [None, *Route])
def test_a_file_system_in_memory(route, monkeypatch):
    if route is not None:
        take(route, monkeypatch)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        check_passes(streamed(Path(folder, "weights"), values := some_values()), values)


@pytest.mark.parametrize("route", [None, Route.AROUND])
def test_a_system_without_linuxs_flags(route, tmp_path, monkeypatch):
    for name in ("O_DIRECT", "RWF_NOWAIT", "posix_fadvise"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    if route is not None:
        take(route, monkeypatch)
    streamer = streamed(tmp_path / "weights", values := some_values())
    check_passes(streamer, values)
    rows = torch.tensor([1, 40])
    assert torch.equal(streamer.read_rows(streamer.weights[1], rows.numpy()), values[1][rows])


def test_a_system_that_knows_no_advice_on_mapping(tmp_path, monkeypatch):
    for name in ("_POPULATE_READ", "_COLLAPSE"):
        monkeypatch.setattr(open_files, name, 9999)
    take(Route.CACHED, monkeypatch)
    check_passes(streamed(tmp_path / "weights", values := some_values()), values, passes=35)


def test_windows_is_refused_and_the_model_left_as_it_was(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    model = wb.load(tmp_path)
    monkeypatch.delattr(os, "preadv")
    for call in (
        lambda: wb.load(tmp_path, memory=200_000, device="cpu"),
        lambda: wb.offload(model, 200_000, device="cpu"),
    ):
        with pytest.raises(OSError, match="needs Linux or macOS"):
            call()
    assert all(type(weight) is torch.nn.Parameter for weight in model.parameters())


@pytest.mark.parametrize("most", [1000, 4096])
def test_reads_that_give_less_than_was_asked_for(most, tmp_path, monkeypatch):
    real, values = os.preadv, some_values()
    take(Route.AROUND, monkeypatch)
    monkeypatch.setattr(os, "preadv", lambda *arguments: min(most, real(*arguments)))
    check_passes(streamed(tmp_path / "weights", values), values)


@pytest.mark.parametrize(("outcome", "message"), [(0, "weights was changed or cut short"), (errno.EIO, "Input/output")])
def test_a_read_that_fails_is_an_error_and_the_next_call_works(outcome, message, tmp_path, monkeypatch):
    def failing(*_):
        if outcome:
            raise OSError(outcome, "Input/output error")
        return 0

    streamer = streamed(tmp_path / "weights", values := some_values())
    take(Route.AROUND, monkeypatch)
    with monkeypatch.context() as patched:
        patched.setattr(os, "preadv", failing)
        with pytest.raises(OSError, match=message):
            check_passes(streamer, values)
    assert not our_threads()
    check_passes(streamer, values)


def replace(path):
    path.with_suffix(".new").write_bytes(path.read_bytes())
    path.with_suffix(".new").replace(path)


def overwrite(path):
    with path.open("r+b") as stream:
        stream.write(bytes(path.stat().st_size))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # the clock may not have moved since it was written


@every_route
@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 10), overwrite, replace, os.unlink])
def test_a_checkpoint_that_is_harmed_in_mid_pass_is_named(harm, route, tmp_path, monkeypatch):
    streamer = streamed(path := tmp_path / "weights", values := some_values())
    take(route, monkeypatch)
    with streamer.running(loops=True):
        check_passes(streamer, values, passes=1)
        for transfer in streamer._transfers:
            if transfer.job is not None:
                transfer.job.wait()
        harm(path)
        with pytest.raises(OSError, match=r"weights (was changed|is gone)"):
            check_passes(streamer, values)
    assert not our_threads()


@every_route
def test_an_interrupt_at_any_line_leaves_the_weights_right(route, tmp_path, monkeypatch):
    streamer = streamed(tmp_path / "weights", values := some_values(3), slots=2)
    take(route, monkeypatch)
    folder = str(Path(readers.__file__).parent)

    def trace(frame, event, _):
        code = frame.f_code
        # Python delivers no signal between the body of a `with` on a lock and its release.
        if not code.co_filename.startswith(folder) or code.co_name in ("running", "in_turn", "wait"):
            return None
        if event == "line" and not next(countdown):
            raise KeyboardInterrupt
        return trace

    for line in itertools.count(0, 3):
        countdown, before = itertools.count(line, -1), sys.gettrace()
        with streamer.running():  # as when another thread is running the model, so that nothing is reset
            sys.settrace(trace)
            try:
                check_passes(streamer, values, passes=1)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(before)
            check_passes(streamer, values, passes=1)
        assert not our_threads()
    assert line > 100


@linux
@every_route
def test_no_more_is_in_memory_than_the_slots_hold_and_no_file_stays_open(route, tmp_path, monkeypatch):
    values = [torch.full((1024, 1024), float(i)) for i in range(10)]
    streamer, process, held = streamed(tmp_path / "weights", values, gap=4, slots=2), psutil.Process(), []
    take(route, monkeypatch)

    def mapped():
        return sum(each.rss for each in process.memory_maps() if each.path.startswith(str(tmp_path)))

    check_passes(streamer, values, passes=1, between=lambda: held.append(mapped()))
    assert max(held) <= streamer.plan.slots * (streamer.plan.slot_size + open_files.HUGE_PAGE)
    assert (min(held) >= values[0].nbytes) == (route is not Route.AROUND)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert not [file for file in process.open_files() if file.path.startswith(str(tmp_path))]


@every_route
def test_a_checkpoint_of_many_files_keeps_few_open(route, tmp_path, monkeypatch):
    values, process, counts = some_values(40, rows=1), psutil.Process(), []
    for number, tensor in enumerate(values):
        save_file({"weight": tensor}, tmp_path / str(number))
    streamer = streamer_of([tensors_of(tmp_path / str(number))["weight"] for number in range(len(values))])
    take(route, monkeypatch)
    monkeypatch.setattr(page_cache, "_MANY_FILES", 4)
    gc.collect()
    before = process.num_fds()
    check_passes(streamer, values, between=lambda: counts.append(process.num_fds() - before))
    assert max(counts) <= 3 * (4 + 1 + streamer.plan.slots)


@linux
def test_cached_weights_need_no_read_and_no_thread(tmp_path, monkeypatch):
    streamer, threads = streamed(tmp_path / "weights", values := some_values()), []
    monkeypatch.setattr(page_cache, "in_page_cache", lambda *_: True)
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "1")  # what is cached is used, whether or not more would fit
    monkeypatch.setattr(os, "preadv", None)
    check_passes(streamer, values, passes=35, between=lambda: threads.extend(our_threads()))
    assert not threads


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(page_cache, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    return now


@pytest.mark.parametrize(
    ("free", "passes"),
    [
        ("18kB", ["0 .... TTAA", "2 cc.. CCAA", "4 .... AAAA", "99 .... AAAA"]),  # there is room for two
        ("18kB", ["0 c... CTAA", "2 ..cc AACC"]),  # what is cached already takes room too
        ("1MB", ["0 .... TTTT", "2 cccc CCCC", "4 c..c CAAC", "6 cc.c CCAC", "99 cc.c CCTC"]),
        ("1", ["0 ???? TTTT", "2 ???? TTTT"]),  # the file system cannot tell
    ],
)
def test_the_cache_takes_in_what_fits_and_is_not_flushed_by_the_rest(free, passes, clock, tmp_path, monkeypatch):
    """Each pass is its time, whether each tensor is cached, and the first letters of the routes."""
    sources = [weight.sources[0] for weight in streamed(tmp_path / "weights", some_values(4)).weights]
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", free)
    cache = PageCache()
    for seconds, states, routes in map(str.split, passes):
        clock[0], answers = float(seconds), map({"c": True, ".": False, "?": None}.get, states)
        monkeypatch.setattr(page_cache, "in_page_cache", lambda *_, answers=answers: next(answers))
        assert "".join(cache.route(stored).name[0] for stored in sources) == routes


def test_pages_that_were_only_asked_about_do_not_pass_for_a_cached_tensor(clock, tmp_path, monkeypatch):
    stored, cached = streamed(tmp_path / "weights", [torch.zeros(1024, 1024)]).weights[0].sources[0], set()

    def asking_brings_in(_, offsets):
        return all(offset // 4096 in cached or cached.add(offset // 4096) for offset in offsets)

    monkeypatch.setattr(page_cache, "in_page_cache", asking_brings_in)
    monkeypatch.setenv("WORKBENCH_FREE_MEMORY", "1")
    cache = PageCache()
    for clock[0] in range(0, 100, 2):
        assert cache.route(stored) is Route.AROUND
