"""The prefetchers and rings, checked by the order of events and never by the clock."""

import errno
import os
import resource
import threading
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ooc_boost.fileio.container import ContainerWriter
from ooc_boost.params.values import Codec
from ooc_boost.pipeline import page_file
from ooc_boost.pipeline.page_file import CorruptPageError, PageFiles, ShardStats, encode_array
from ooc_boost.pipeline.page_loader import LoaderPlan, PageLoader
from ooc_boost.pipeline.ring import ReadPlan
from ooc_boost.runtime.thread_pool import ThreadPool
from tests.store.support import flip_bit, make_small_store

N_PAGES = 24
TIMEOUT_SECONDS = 30  # Only a failing test waits that long


def make_segments(page):
    """Return a compressible segment, an incompressible one, and an empty one."""
    noise = np.random.default_rng(page).integers(0, 2**32, 1000, np.uint32)
    return [np.arange(4000, dtype=np.uint32) // 50 + page, noise, noise[:0]]


@contextmanager
def open_loader(n_shards=2, n_threads=2, readers=2, depth=3, pinned=0, codec="zstd", **plan):
    writers = [ContainerWriter(Path(f"{shard}.ooc"), for_direct_io=True) for shard in range(n_shards)]
    for page in range(N_PAGES):
        writers[page % n_shards].add(
            page, [encode_array(segment, Codec(codec)) for segment in make_segments(page)]
        )
    with closing(PageFiles([writer.finish_for_reading("page") for writer in writers], N_PAGES)) as files:
        plan = LoaderPlan([ReadPlan(readers, depth)] * n_shards, pinned * files.sizes[0], **plan)
        times = [ShardStats(Path()) for _ in writers]
        with (
            ThreadPool(n_threads) as workers,
            closing(PageLoader(files, range(N_PAGES), plan, workers, times)) as loader,
        ):
            yield loader, files


def list_package_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("ooc-")]


class LoadRecorder:
    """Records the pages whose loads have started and finished, and the addresses of their buffers."""

    def __init__(self, monkeypatch):
        self.started = []
        self.finished = []
        self.buffers = set()
        self._condition = threading.Condition()
        load = PageFiles.load

        def record_load(files, page, segments, out, *arguments):
            self.started.append(page)
            self.buffers.add(out.ctypes.data)
            result = load(files, page, segments, out, *arguments)
            with self._condition:
                self.finished.append(page)
                self._condition.notify_all()
            return result

        monkeypatch.setattr(PageFiles, "load", record_load)

    def wait_for(self, count):
        with self._condition:
            assert self._condition.wait_for(lambda: len(self.finished) >= count, TIMEOUT_SECONDS)


@pytest.fixture
def loads(monkeypatch):
    return LoadRecorder(monkeypatch)


@pytest.mark.parametrize("codec", ["none", "lz4", "zstd"])
@pytest.mark.parametrize(
    "settings",
    [
        {"n_shards": 1, "n_threads": 1, "readers": 1, "depth": 1},
        {"n_shards": 3, "n_threads": 8, "readers": 3, "depth": 1},
        {"pinned": 10},
        {"pinned": N_PAGES},
        {"direct_io": True},
        {"has_idle_cores": False},
        {"has_idle_cores": False, "pinned": 10},
        {"has_idle_cores": False, "n_threads": 8, "depth": 1},
    ],
    ids=str,
)
def test_every_pass_sees_every_page_once(codec, settings):
    with open_loader(codec=codec, **settings) as (loader, _):
        for segments in (None, None, [1], [0, 2], None):
            seen = []

            def check_page(worker, page_index, page, segments=segments, seen=seen):
                seen.append(page_index)
                for segment in segments or range(3):
                    assert page.get_segment(segment).tobytes() == make_segments(page_index)[segment].tobytes()

            loader.for_each_page(check_page, segments)
            assert sorted(seen) == list(range(N_PAGES))
    assert list_package_threads() == []


def test_reading_and_decompressing_go_on_while_a_page_is_computed_on(loads, monkeypatch):
    unpack = page_file.unpack_record_into
    decoders = set()

    def record_decoder(*arguments):
        decoders.add(threading.current_thread().name)
        return unpack(*arguments)

    monkeypatch.setattr(page_file, "unpack_record_into", record_decoder)
    with open_loader(n_shards=1, n_threads=1, readers=1, depth=3) as (loader, _):
        # No callback returns until the next two pages are ready, those of the next pass included.
        loader.for_each_page(lambda worker, page_index, page: loads.wait_for(page_index + 3))
        assert loads.finished[: N_PAGES + 2] == [*range(N_PAGES), 0, 1]
    assert decoders == {"ooc-prefetch"}


def test_busy_cores_bypass_the_rings_only_while_the_page_cache_serves_them(monkeypatch):
    load = PageFiles.load
    n_sectors = 0
    thread_names = []

    def record_load(*arguments):
        nonlocal n_sectors
        n_sectors += 100 if is_from_disk else 0
        thread_names.append(threading.current_thread().name)
        return load(*arguments)

    monkeypatch.setattr(PageFiles, "load", record_load)
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_inblock=n_sectors))
    prefetched = []
    with open_loader(has_idle_cores=False) as (loader, _):
        for is_from_disk in (True, False, False, True, True):  # noqa: B007
            thread_names.clear()
            loader.for_each_page(lambda *_: None, [0, 1])
            prefetched.append(thread_names.count("ooc-prefetch"))
    assert prefetched == [N_PAGES, N_PAGES, 0, 0, N_PAGES]


@pytest.mark.parametrize("segment", [0, 1])
@pytest.mark.parametrize("has_idle_cores", [False, True])
def test_corruption_in_a_later_pass_is_detected(segment, has_idle_cores):
    seen = []
    with open_loader(has_idle_cores=has_idle_cores) as (loader, files):
        loader.for_each_page(lambda *_: None, [0, 1])
        index = files.readers[1].index
        flip_bit("1.ooc", int(index["offset"][index["item"] == 13][segment]))
        with pytest.raises(CorruptPageError, match="Page 13"):
            loader.for_each_page(lambda worker, page_index, page: seen.append(page_index))
    assert 13 not in seen


def test_shards_are_read_at_the_same_time(monkeypatch):
    load = PageFiles.load
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def load_after_barrier(files, page, *arguments):
        if page < 3:
            barrier.wait()
        return load(files, page, *arguments)

    monkeypatch.setattr(PageFiles, "load", load_after_barrier)
    with open_loader(n_shards=3, n_threads=1, readers=1) as (loader, _):
        loader.for_each_page(lambda *_: None, [0])
    assert not barrier.broken


@pytest.mark.parametrize("depth", [1, 4])
def test_rings_stay_bounded_behind_a_slow_consumer(loads, depth):
    n_processed = 0
    capacity = 2 * depth

    def check_page(worker, page_index, page):
        nonlocal n_processed
        loads.wait_for(n_processed + capacity)
        assert len(loads.started) == n_processed + capacity
        n_processed += 1

    with open_loader(n_shards=2, n_threads=1, readers=3, depth=depth) as (loader, _):
        for _ in range(3):
            loader.for_each_page(check_page)
    assert len(loads.buffers) == capacity


def test_pinned_pages_are_read_once(loads):
    with open_loader(pinned=10, codec="none") as (loader, _):
        for _ in range(3):
            loader.for_each_page(lambda *_: None)
    once = [page for page, count in Counter(loads.started).items() if count == 1]
    assert Counter(page % 2 for page in once) == {0: 5, 1: 5}


@pytest.mark.parametrize("pinned", [0, N_PAGES])
def test_a_corrupt_page_reaches_the_caller_and_leaves_no_thread(pinned):
    seen = []
    with (
        pytest.raises(CorruptPageError, match=r"Page 13 in file 1\.ooc"),
        open_loader(n_threads=4, depth=2, pinned=pinned) as (loader, files),
    ):
        index = files.readers[1].index
        flip_bit("1.ooc", int(index["offset"][index["item"] == 13][0]))
        loader.for_each_page(lambda worker, page_index, page: seen.append(page_index))
    assert 13 not in seen
    assert list_package_threads() == []


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failed_pass_wakes_all_threads_and_the_next_one_is_complete(error):
    def fail(worker, page_index, page):
        if page_index == 5:
            raise error

    with open_loader(n_threads=6, depth=1) as (loader, _):
        with pytest.raises(error):
            loader.for_each_page(fail)
        seen = []
        loader.for_each_page(lambda worker, page_index, page: seen.append(page_index))
    assert sorted(seen) == list(range(N_PAGES))
    assert list_package_threads() == []


def test_a_failing_disk_ends_training_with_its_name_and_leaves_no_thread(cli, monkeypatch):
    make_small_store(shard=["disk"])
    read = os.preadv

    def fail_in_prefetchers(*arguments):
        if threading.current_thread().name == "ooc-prefetch":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(*arguments)

    monkeypatch.setattr(os, "preadv", fail_in_prefetchers)
    result = cli("train", "store", "--model", "m.json", "--no-pin-pages")
    assert result.status == 1
    assert f"shard {Path('disk').resolve()}" in result.err.splitlines()[-1]
    assert "Input/output error" in result.err.splitlines()[-1]
    assert list_package_threads() == []
    assert not Path("m.json").exists()
