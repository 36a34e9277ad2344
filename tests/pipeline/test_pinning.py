"""Compressed pins, and the prediction of a pass's I/O, on pages with bit-packed, zstd and raw segments."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ooc_boost.fileio import bit_packing
from ooc_boost.fileio.bit_packing import BitPacker
from ooc_boost.fileio.container import ContainerWriter
from ooc_boost.pages.cache import PageSet
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.params import Resources
from ooc_boost.params.values import Codec, Shard, parse_codec
from ooc_boost.pipeline import page_file
from ooc_boost.pipeline.page_file import CorruptPageError, PageFiles, encode_planes
from ooc_boost.pipeline.pinning import Residency, choose_residencies
from ooc_boost.runtime.thread_pool import ThreadPool
from tests.store.support import flip_bit

N_PAGES = 40
N_ROWS = 10_000
N_THREADS = 2


@cache
def make_planes(page):
    """Return the planes of three segments: skewed codes, long runs, and noise."""
    rng = np.random.default_rng(page)
    codes = rng.permutation(1024)[(1025 ** rng.random((4, N_ROWS))).astype(int) - 1]
    skewed = np.stack([codes & 255, codes >> 8], axis=1).reshape(8, N_ROWS)
    runs = np.sort(rng.integers(256, size=(3, N_ROWS)))
    return [planes.astype(np.uint8) for planes in (skewed, runs, rng.integers(256, size=(1, N_ROWS)))]


@cache
def encode_segments(page):
    return [encode_planes(planes, len(planes) // 2, Codec()) for planes in make_planes(page)]


@contextmanager
def open_reader(n_pages=N_PAGES, **resources):
    shards = [Shard(Path("a")), Shard(Path("b"))]
    writers = [ContainerWriter(Path(f"{shard.path}-{n_pages}.ooc"), for_direct_io=True) for shard in shards]
    for page in range(n_pages):
        writers[page % 2].add(page, encode_segments(page))
    files = PageFiles([writer.finish_for_reading("page") for writer in writers], n_pages)
    settings = SimpleNamespace(resources=Resources(**resources), store=SimpleNamespace(shard=[]))
    pages = PageSet({}, files, in_shards=True)
    with closing(PageReader("", pages, range(n_pages), SimpleNamespace(settings=settings), shards)) as reader:
        yield reader


def get_grants(reader, pinned_fraction):
    """Return the smallest rings, and memory for `pinned_fraction` of the decoded pages."""
    rings, pins = reader.estimate_memory(N_THREADS)
    return {"rings": rings.min_bytes, "pinned pages": int(pinned_fraction * pins.preferred_bytes)}


def check_pass(loader, segments=None, **selection):
    seen = []

    def check_page(worker, page_index, page):
        seen.append(page_index)
        for segment in segments or range(3):
            assert page.get_segment(segment).tobytes() == make_planes(page_index)[segment].T.tobytes()

    loader.for_each_page(check_page, segments, **selection)
    assert sorted(seen) == list(selection.get("pages", range(N_PAGES)))


@pytest.mark.parametrize(
    ("codec", "expected"),
    [
        ("none", ["raw", "raw", "raw"]),
        ("lz4", ["packed", "codec", "raw"]),
        ("zstd", ["packed", "codec", "raw"]),
    ],
)
def test_a_segment_is_bit_packed_unless_the_codec_does_much_better(codec, expected):
    records = [encode_planes(planes, len(planes) // 2, parse_codec(codec)) for planes in make_planes(0)]
    names = {0: "raw", 1: "codec", 2: "packed"}
    assert [names[(record.metadata >> 32 > 0) + (record.metadata >> 41)] for record in records] == expected


def test_a_higher_level_takes_the_smaller_encoding():
    planes = (128 ** np.random.default_rng(0).random((4, N_ROWS))).astype(np.uint8)
    default, higher = (encode_planes(planes, 0, parse_codec(codec)) for codec in ("zstd", "zstd:19"))
    assert default.size * 7 / 8 < higher.size < default.size == BitPacker(planes, 0).size


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (0, (100, 0, 0)),
        (250, (98, 0, 2)),  # The buffers of the decoders would leave less for pins.
        (2200, (50, 50, 0)),
        (4200, (0, 100, 0)),
        (7200, (0, 50, 50)),
        (10_000, (0, 0, 100)),
    ],
)
def test_memory_first_saves_reads_and_then_decoding(budget, expected):
    counts = Counter(choose_residencies([100] * 100, [40] * 100, budget, decoder_bytes=200))
    assert tuple(counts[residency] for residency in Residency) == expected


def test_pins_of_any_sizes_fit_in_the_budget():
    rng = np.random.default_rng(0)
    for _ in range(300):
        decoded = rng.integers(1, 100, 20)
        compressed = np.minimum(decoded, rng.integers(1, 100, 20))
        budget = int(rng.integers(1.1 * decoded.sum()))
        residencies = np.array(choose_residencies(decoded.tolist(), compressed.tolist(), budget, 100))
        is_compressed = residencies == Residency.COMPRESSED
        pinned_bytes = decoded[residencies == Residency.DECODED].sum() + compressed[is_compressed].sum()
        assert pinned_bytes + 100 * is_compressed.any() <= budget


@pytest.mark.parametrize("direct_io", [False, True])
@pytest.mark.parametrize("pinned_fraction", [0, 0.3, 0.5, 0.8, 1])
def test_a_pass_reads_and_decodes_the_predicted_bytes(monkeypatch, pinned_fraction, direct_io):
    decode = page_file._decode_segment
    decoded_sizes = []

    def record_decoding(record, metadata, out, plane_buffer):
        decoded_sizes.append(len(out) if metadata >> 32 else 0)
        decode(record, metadata, out, plane_buffer)

    monkeypatch.setattr(page_file, "_decode_segment", record_decoding)
    with open_reader(direct_io=direct_io) as reader, ThreadPool(N_THREADS) as workers:
        grants = get_grants(reader, pinned_fraction)
        expected = reader.estimate_pass_io(grants, N_THREADS)
        loader = reader.open(grants, workers)
        check_pass(loader, [1, 2])  # Passes with `segments` or `pages` do not prefetch for the next one.
        initial_bytes = np.array([shard.bytes_read for shard in reader.times])
        decoded_sizes.clear()
        check_pass(loader, pages=range(N_PAGES))
        assert ([shard.bytes_read for shard in reader.times] - initial_bytes).tolist() == expected.read_bytes
        assert sum(decoded_sizes) == expected.decoded_bytes
        assert (loader.resident_pages is not None) == (not loader.is_streaming) == (pinned_fraction == 1)
        assert (sum(expected.read_bytes) == 0) == (pinned_fraction >= 0.8)
        for segments in (None, [0], None):
            check_pass(loader, segments)


@pytest.mark.parametrize("pinned_fraction", [0.3, 0.8])
def test_a_sample_predicts_the_io_of_all_pages(pinned_fraction):
    with open_reader() as reader, open_reader(N_PAGES // 10) as sample:
        grants = get_grants(reader, pinned_fraction)
        expected = reader.estimate_pass_io(grants, N_THREADS)
        actual = sample.estimate_pass_io(grants, N_THREADS, scale=10)
        assert actual.read_bytes == pytest.approx(expected.read_bytes, abs=reader.sizes[0])
        assert actual.decoded_bytes == pytest.approx(expected.decoded_bytes, abs=2 * reader.sizes[0])


@pytest.mark.parametrize("pin_pages", [False, True])
def test_pins_take_the_memory_of_the_rings_if_no_page_then_streams(pin_pages):
    with open_reader(pin_pages=pin_pages) as reader, ThreadPool(N_THREADS) as workers:
        grants = get_grants(reader, 0.3)
        assert sum(reader.estimate_pass_io(grants, N_THREADS).read_bytes) > 0
        grants["rings"] = reader.estimate_memory(N_THREADS)[0].preferred_bytes
        check_pass(reader.open(grants, workers))
        assert (sum(shard.streamed_bytes for shard in reader.times) == 0) == pin_pages


@pytest.mark.parametrize("pinned_fraction", [0.3, 0.8])
def test_a_background_thread_makes_a_pass_in_parts(pinned_fraction):
    parts = [range(start, start + 10) for start in range(0, N_PAGES, 10)]
    with open_reader() as reader, ThreadPool(N_THREADS) as workers, ThreadPoolExecutor(1) as background:
        loader = reader.open(get_grants(reader, pinned_fraction), workers)
        check_pass(loader)
        for index in range(2 * len(parts)):
            selection = {"pages": parts[index % 4], "next_pages": parts[(index + 1) % 4]}
            background.submit(check_pass, loader, **selection).result()
        assert loader.n_passes == 3


def test_passes_need_no_other_signature_of_the_decoder_than_the_preloaded_one():
    with open_reader() as reader, ThreadPool(N_THREADS) as workers:
        check_pass(reader.open(get_grants(reader, 0.5), workers))
    assert len(bit_packing._unpack_tiles.signatures) == 1


@pytest.mark.parametrize("segment", range(3))
def test_corruption_of_a_compressed_pin_is_detected(segment):
    with open_reader() as reader, ThreadPool(N_THREADS) as workers:
        container = reader.pages.files.readers[1]
        flip_bit(container.path, int(container.index["offset"][container.index["item"] == 1][segment]))
        with pytest.raises(CorruptPageError, match="Page 1 in"):
            check_pass(reader.open(get_grants(reader, 0.8), workers))
