"""How far a tree on dense data is from what this machine can do.

python -m tools.experiments.limits --data data
"""

import argparse
import os
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numba
import numpy as np

import ooc_boost
from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.runtime.thread_pool import ThreadPool
from tools.experiments.disk_bench import Workspace, format_markdown, time_training

_COLUMNS = 28
_DEPTH = 8
_CHUNK_BYTES = 1 << 21


@numba.njit(nogil=True)
def _add_in_cache(codes: Array, sums: Array, n_repeats: int) -> None:
    for _ in range(n_repeats):
        for word_index in range(np.uint64(len(codes))):
            word = codes[word_index]
            for lane in range(4):
                sums[lane, word >> 8 * lane & 255] += 1


def _measure_min_seconds(
    thread_pool: ThreadPool, callback: Callable[[int, int], object], n_items: int
) -> float:
    return min(timeit.repeat(lambda: thread_pool.parallel_for(callback, n_items), number=1, repeat=7))  # type: ignore[arg-type]


def _count_accumulated_rows(store: ooc_boost.Store, n_rows: int) -> float:
    """Count the rows of the root and of each smaller child in the first tree, where hessians are equal."""
    tree = ooc_boost.train(store, rounds=1, max_depth=_DEPTH - 1).ensemble.trees[0]
    lefts = tree.left[tree.left >= 0]
    return n_rows * float(1 + np.minimum(tree.cover[lefts], tree.cover[lefts + 1]).sum() / tree.cover[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    data = options.data.resolve()
    n_threads = count_usable_cores()
    data.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data) as work_directory, ThreadPool(n_threads) as thread_pool:
        store = Workspace(data, Path(work_directory), 1).create_store("dense", options.rows)
        pinned, streamed = (
            time_training(store, 8, _DEPTH, pin_pages=pin_pages).seconds for pin_pages in (True, False)
        )
        n_updates = _count_accumulated_rows(store, options.rows) * _COLUMNS

        codes = np.random.default_rng(0).integers(0, 2**32, 2048, np.uint32)
        sums = np.zeros((n_threads, 8, 264), int)
        add_seconds = _measure_min_seconds(
            thread_pool, lambda worker, _: _add_in_cache(codes, sums[worker], 1000), 16 * n_threads
        )
        add_seconds *= n_updates / (16 * n_threads * 1000 * 4 * len(codes))

        n_chunks = options.rows * _COLUMNS // _CHUNK_BYTES
        chunks = allocate_aligned_buffer(n_chunks * _CHUNK_BYTES).view(np.uint64).reshape(n_chunks, -1)
        chunks[:] = 1
        read_seconds = _DEPTH * _measure_min_seconds(
            thread_pool, lambda _, chunk_index: chunks[chunk_index].max(), n_chunks
        )
        with next(Path(work_directory).glob("*/*/pages-*.ooc")).open("rb") as file:
            copy_seconds = _DEPTH * _measure_min_seconds(
                thread_pool,
                lambda worker, chunk_index: os.preadv(
                    file.fileno(), [chunks[worker]], chunk_index * _CHUNK_BYTES
                ),
                n_chunks,
            )
    rows = [
        (f"Only its {n_updates / 1e6:,.0f}M additions, in the first-level cache", add_seconds),
        (f"Only reading its pages {_DEPTH} times from memory", read_seconds),
        (f"Only copying its pages {_DEPTH} times from the page cache", copy_seconds),
        ("The tree, with pinned pages", pinned),
        ("The tree, with pages streamed from the page cache", streamed),
    ]
    print(format_markdown([f"A tree on {options.rows:,} rows", "Seconds"], rows))


if __name__ == "__main__":
    main()
