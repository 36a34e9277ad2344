"""Timing the compression and decompression of a sample's blocks and binned pages."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from ooc_boost.binning.bundling import BinLayout
from ooc_boost.fileio.container import EncodedRecord, allocate_aligned_buffer
from ooc_boost.fileio.record import Bytes, pack_record, unpack_record
from ooc_boost.kernels.jit import Array
from ooc_boost.pages.cache import PageWriter, create_temporary_pages
from ooc_boost.params.values import Codec
from ooc_boost.pipeline.page_file import (
    Page,
    PageFiles,
    RateLimiter,
    ShardStats,
    encode_planes,
    encode_sparse_pairs,
)
from ooc_boost.pipeline.page_loader import LoaderPlan, PageLoader
from ooc_boost.pipeline.ring import ReadPlan
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.store.derived import PageMetadata
from ooc_boost.store.reader import BlockSource

_MAX_TRIAL_ENTRIES = 1 << 22  # high levels compress slowly
_PASSES = 6


@dataclass(frozen=True)
class CodecCost:
    """The size and CPU seconds of `n_rows` rows of the sample under one codec."""

    n_rows: int
    raw_bytes: int
    stored_bytes: int
    compress_seconds: float
    decompress_seconds: float
    processing_seconds: float  # the rest of a pass over them: verifying, and decoding or computing


def _sum_costs(costs: Sequence[CodecCost]) -> CodecCost:
    return CodecCost(*map(sum, zip(*(vars(cost).values() for cost in costs), strict=True)))


def measure_block_costs(sample: BlockSource, codecs: Sequence[Codec], workers: ThreadPool) -> list[CodecCost]:
    """Return the cost of each of `codecs` on the blocks of `sample`, which must be uncompressed."""

    def measure_block(block_index: int) -> list[CodecCost]:
        block = sample.get_block(block_index)
        next(block.iter_stripes(), None)  # loads the kernels
        started = time.thread_time()
        for _ in block.iter_stripes():
            pass
        processing_seconds = time.thread_time() - started
        costs: list[list[CodecCost]] = [[] for _ in codecs]
        for record_index in range(block.n_records):
            record = block.reader.read(block.first_record + record_index)
            parts = unpack_record(record)
            for codec, codec_costs in zip(codecs, costs, strict=True):
                workers.check_stop()
                codec_costs.append(_measure_record_cost(parts, len(record), codec))
        return [
            _sum_costs([CodecCost(block.n_rows, 0, 0, 0, 0, processing_seconds), *codec_costs])
            for codec_costs in costs
        ]

    block_indices = range(0, sample.n_blocks, math.ceil(max(sample.n_entries, 1) / _MAX_TRIAL_ENTRIES))
    return [
        _sum_costs(codec_costs)
        for codec_costs in zip(*workers.map(measure_block, block_indices), strict=True)
    ]


def _measure_record_cost(parts: Sequence[Array], raw_bytes: int, codec: Codec) -> CodecCost:
    if codec.name == "none":
        return CodecCost(0, raw_bytes, raw_bytes, 0, 0, 0)
    started = time.thread_time()
    buffers = pack_record(parts, codec)
    compress_seconds = time.thread_time() - started
    record = _concatenate_buffers(buffers)
    started = time.thread_time()
    unpack_record(record)
    return CodecCost(0, raw_bytes, len(record), compress_seconds, time.thread_time() - started, 0)


def _concatenate_buffers(buffers: Sequence[Bytes]) -> Array:
    return np.concatenate([np.frombuffer(buffer, np.uint8) for buffer in buffers])


def load_page(files: PageFiles, page_index: int) -> Page:
    buffer = allocate_aligned_buffer(files.sizes[page_index])
    files.load(page_index, None, buffer, files.allocate_scratch(), RateLimiter(None))
    files.verify(page_index, None, buffer)
    return Page(buffer, files.spans[page_index])


def get_dense_planes(page: Page, group_index: int, layout: BinLayout) -> Array:
    """Return the byte planes, uint8[layout.width, rows], of one dense feature group of `page`."""
    return np.ascontiguousarray(page.get_segment(group_index).reshape(-1, layout.width).T)


def encode_sparse_group(page: Page, group_index: int, codec: Codec) -> EncodedRecord:
    return encode_sparse_pairs(page.get_segment(group_index).view(np.uint32), codec)


def measure_page_cost(
    raw: PageFiles, n_rows: int, layout: BinLayout, codec: Codec, scratch: Path, workers: ThreadPool
) -> CodecCost:
    """Write the pages of `raw` with `codec`, and time loading them as training does.

    `processing_seconds` of the result excludes the training computation.
    """
    compress_seconds = [0.0] * raw.n_pages

    def encode_page(page_index: int) -> list[EncodedRecord]:
        page = load_page(raw, page_index)
        planes = [get_dense_planes(page, group_index, layout) for group_index in range(layout.n_dense_groups)]
        started = time.thread_time()
        records = [
            encode_planes(group_planes, layout.count_16_bit_bundles(group_index), codec)
            for group_index, group_planes in enumerate(planes)
        ]
        records += [
            encode_sparse_group(page, group_index, codec)
            for group_index in range(layout.n_dense_groups, layout.n_feature_groups)
        ]
        compress_seconds[page_index] = 0.0 if codec.name == "none" else time.thread_time() - started
        return records

    def write_pages(writer: PageWriter) -> PageMetadata:
        encode_page(0)  # loads the kernels
        writer.reserve_pages(raw.n_pages)
        workers.parallel_for(
            lambda _, page_index: writer.add(page_index, encode_page(page_index)), raw.n_pages
        )
        return {}

    with closing(create_temporary_pages(scratch, write_pages)) as pages:
        files = pages.files
        loading, decoding = _time_streamed_pass(files, workers)
        raw_bytes = sum(int(spans[:, 1].sum()) for spans in files.spans)
        stored_bytes = int(files.readers[0].index["size"].sum())
        return CodecCost(
            n_rows, raw_bytes, stored_bytes, sum(compress_seconds), decoding, max(0, loading - decoding)
        )


def _time_streamed_pass(files: PageFiles, workers: ThreadPool) -> tuple[float, float]:
    """Return the median CPU seconds of a pass through a ring: (total, decompression).

    Direct I/O is used because the codec matters when pages are read from disk, and each such read also costs
    a context switch.
    """
    page_indices = range(files.n_pages)
    times = ShardStats(Path())
    passes = []
    plan = LoaderPlan(
        [ReadPlan(2 * workers.n_threads, 2 * workers.n_threads)], pinned_bytes=0, direct_io=True
    )
    with closing(PageLoader(files, page_indices, plan, workers, [times])) as loader:
        for _ in range(_PASSES):
            started, decoding = time.process_time(), times.decoding
            # Passing `pages` disables prefetching for the next pass.
            loader.for_each_page(lambda *_: None, pages=page_indices)
            passes.append((time.process_time() - started, times.decoding - decoding))
    loading, decoding = map(median, zip(*passes, strict=True))
    return loading, min(loading, decoding)
