"""Timing a few rounds on a sample of the blocks, to learn what the computation costs on this machine.

The time that threads spend on pages scales with the rows. The rest of a round, mostly the search of each
node's histogram, does not.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from statistics import median

import numpy as np

from ooc_boost.boosting.booster import Booster, init_booster
from ooc_boost.boosting.forecast.block_sample import create_block_sample
from ooc_boost.boosting.forecast.variants import (
    UNSAMPLED_SETTINGS,
    count_local_rows,
    create_variant,
    has_row_sample,
)
from ooc_boost.boosting.memory_plan import plan_memory, reserve_memory
from ooc_boost.boosting.sampled_source import SAMPLE_ROWS
from ooc_boost.boosting.spec import TrainingSpec, resolve_metrics
from ooc_boost.boosting.training_data import TrainingData, build_training_data
from ooc_boost.boosting.validation_pages import ValidationPages
from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.model import Tree
from ooc_boost.pages.binned import deserialize_bin_mapper
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.pipeline.page_file import Page, PageFiles, RateLimiter
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import count_usable_cores
from ooc_boost.runtime.progress import Reporter
from ooc_boost.trees.hist.binned_tree import BinnedTree

_MAX_TIMED_ROUNDS = 9
_MAX_TRIAL_SECONDS = 0.5  # after the first round, which loads the kernels
_DISK_SAMPLE_FACTOR = 5  # The rings would prefetch a smaller sample whole, between its passes.
_TIMED_PAGES = 4
_REPEATS = 3


@dataclass(frozen=True)
class RoundTiming:
    """One round, extrapolated to all of this rank's rows. Seconds are elapsed, on all threads."""

    row_seconds: float  # in passes over the pages
    node_seconds: float  # the rest of growing the trees
    scoring_seconds: float
    scans: float  # passes, of which one over some feature groups counts as a fraction
    scratch_bytes: float  # of row state, read and written

    @property
    def seconds(self) -> float:
        return self.row_seconds + self.node_seconds + self.scoring_seconds


@dataclass(frozen=True)
class LoadCost:
    """CPU seconds per byte."""

    read_seconds: float  # per stored byte, with its checksum
    decode_seconds: float  # per decoded byte


class Trial:
    """Temporary pages of a sample of the rows of `data`, for `tree_method`. `stack` closes them."""

    def __init__(
        self,
        data: TrainingData,
        tree_method: str,
        thread_count: int,
        stack: ExitStack,
        *,
        reads_disk: bool = False,
    ) -> None:
        """With `reads_disk`, every pass reads the pages by direct I/O. Otherwise they are pinned."""
        context = _create_trial_context(data, reads_disk=reads_disk)
        spec = _create_trial_spec(data, tree_method, _DISK_SAMPLE_FACTOR if reads_disk else 1)
        self.data = stack.enter_context(build_training_data(spec, reserve_memory(spec, context)))
        self._validation_pages = data.validation_pages
        self._page_count = max(len(data.builder.page_row_offsets) - 1, 1) * data.spec.scale
        self._thread_count = thread_count
        self._timings: dict[tuple[bool, float, float | None], RoundTiming] = {}
        self._trees: list[Tree] = []

    def get_timing(
        self, *, is_streamed: bool, spilled_fraction: float = 0.0, subsample: float | None = None
    ) -> RoundTiming:
        """Return the median round, with `spilled_fraction` of the row state in a scratch file.

        With `subsample`, each round draws a gradient-based sample, and `row_seconds` is that pass alone.
        """
        key = is_streamed, spilled_fraction, subsample
        if key not in self._timings:
            data = self.data
            if subsample is not None:
                data = create_variant(data, sampling_method="gradient_based", subsample=subsample)
            with self._open_booster(data, spilled_fraction) as booster:
                if is_streamed and (reader := booster.builder.page_reader) and reader.loader:
                    # The pages stay pinned, but histograms are batched as they are for streamed pages.
                    reader.loader.is_streaming = True
                timings = list(self._iter_timings(booster))
            self._timings[key] = RoundTiming(*map(median, zip(*map(astuple, timings), strict=True)))
        return self._timings[key]

    def measure_draw_seconds(self, subsample: float) -> float:
        """Return the time to draw a reusable sample from all rows, without applying any tree to them."""
        seconds = []
        for _ in range(2):  # The first time loads the kernels.
            data = create_variant(
                self.data, sampling_method="gradient_based", subsample=subsample, resample_interval=2
            )
            with self._open_booster(data, 0.0) as booster:
                booster.grow_round(0)
                seconds.append(_get_loader_counters(booster)[0])
        return self._extrapolate(min(seconds))

    @cached_property
    def routing_seconds(self) -> float:
        """The time to add the trees of one round to the margins of all rows."""
        if not self._trees:
            self.get_timing(is_streamed=False)
        reader = self.data.builder.page_reader
        assert reader is not None
        bins = deserialize_bin_mapper(reader.pages.metadata)
        trees = [BinnedTree.from_tree(tree, bins) for tree in self._trees]
        row_counts = np.diff(self.data.builder.page_row_offsets)
        page_indices = _select_timed_pages(reader)
        files = reader.pages.files

        def route_rows(page: Page, margin: np.ndarray) -> None:
            for tree in trees:
                tree.add_margins(page, margin)

        seconds = 0.0
        for index in page_indices:
            buffer = allocate_aligned_buffer(files.sizes[index])
            files.load(index, None, buffer, files.allocate_scratch(), RateLimiter(None))
            margin = np.zeros(row_counts[index], np.float32)
            seconds += _measure_cpu_seconds(partial(route_rows, Page(buffer, files.spans[index]), margin))
        row_ratio = count_local_rows(self.data) / row_counts.take(page_indices).sum()
        return float(seconds * row_ratio / self.parallelism)

    @property
    def parallelism(self) -> float:
        """The threads of the real run that can work on pages at the same time."""
        return min(self._thread_count, count_usable_cores(), math.ceil(self._page_count))

    def _extrapolate(self, thread_seconds: float) -> float:
        """Return the elapsed time on all rows for `thread_seconds`, summed over threads, on the sample."""
        oversubscription = max(1, self._count_busy_threads() / count_usable_cores())
        return thread_seconds / oversubscription * self.data.spec.scale / self.parallelism

    def _count_busy_threads(self) -> int:
        return min(self._thread_count, len(self.data.builder.page_row_offsets) - 1)

    @contextmanager
    def _open_booster(self, data: TrainingData, spilled_fraction: float) -> Iterator[Booster]:
        validation_pages = [_sample_validation_pages(pages, data.context) for pages in self._validation_pages]
        data = replace(data, validation_pages=validation_pages)
        plan = plan_memory(data)
        grants = dict(plan.grants)
        if spilled_fraction:
            request = plan.requests["row state"]
            state_bytes = (request.preferred_bytes - request.min_bytes) / data.spec.scale
            grants["row state"] = request.min_bytes + int(state_bytes * (1 - spilled_fraction))
        plan = replace(plan, grants=grants, thread_pool=plan.thread_pool.limit_threads(self._thread_count))
        try:
            with init_booster(data, plan, []) as booster:
                yield booster
        finally:
            for reader in (data.builder.page_reader, *(pages.reader for pages in validation_pages)):
                if reader is not None and reader.loader is not None:
                    reader.loader.close()
                    reader.loader = None
            data.context.budget.release()

    def _iter_timings(self, booster: Booster) -> Iterator[RoundTiming]:
        self._time_round(booster, 0)
        deadline = time.monotonic() + _MAX_TRIAL_SECONDS
        for round_index in range(1, min(_MAX_TIMED_ROUNDS + 1, max(self.data.spec.params.rounds, 2))):
            yield self._time_round(booster, round_index)
            if round_index > 1 and time.monotonic() > deadline:
                return

    def _time_round(self, booster: Booster, round_index: int) -> RoundTiming:
        spec = self.data.spec
        initial_seconds, initial_scans = _get_loader_counters(booster)
        initial_scratch_bytes = booster.scratch_bytes
        start_time = time.perf_counter()
        trees_by_model = booster.grow_round(round_index)
        grown_time = time.perf_counter()
        thread_seconds = _get_loader_counters(booster)[0] - initial_seconds
        booster.update_scored_margins(trees_by_model)
        booster.compute_scores()
        scoring_seconds = time.perf_counter() - grown_time
        self._trees = [tree for trees in trees_by_model for tree in trees]

        busy_threads = self._count_busy_threads()
        if spec.params.tree_method != "hist":  # Sketching and sorted scans are not confined to passes.
            thread_seconds = (grown_time - start_time) * busy_threads
        return RoundTiming(
            row_seconds=self._extrapolate(thread_seconds),
            node_seconds=max(0.0, grown_time - start_time - thread_seconds / busy_threads),
            scoring_seconds=scoring_seconds * self._get_scoring_ratio(),
            scans=_get_loader_counters(booster)[1] - initial_scans or booster.builder.passes_per_round,
            scratch_bytes=(booster.scratch_bytes - initial_scratch_bytes) * spec.scale,
        )

    def _get_scoring_ratio(self) -> float:
        """Return the time of scoring all holdout and validation rows, relative to those of the trial."""
        spec = self.data.spec
        trial_rows = spec.store.n_rows if spec.holdout_folds else 0
        all_rows = trial_rows * spec.scale * self._count_busy_threads() / self.parallelism
        for pages in self._validation_pages:
            page_count = _count_trial_pages(pages)
            trial_rows += int(pages.page_row_offsets[page_count])
            ratio = min(page_count, self._thread_count) / min(
                max(len(pages.reader.sizes) * pages.scale, 1), self._thread_count
            )
            all_rows += pages.page_row_offsets[-1] * pages.scale * ratio
        return float(all_rows / trial_rows) if trial_rows else 0.0


def measure_load_cost(reader: PageReader) -> LoadCost:
    """Time loading a few pages of `reader`, which the OS page cache serves after the first time."""
    files = reader.pages.files
    page_indices = [reader.page_indices[index] for index in _select_timed_pages(reader)]
    read_seconds, decode_seconds = np.sum([_time_page_load(files, index) for index in page_indices], axis=0)
    return LoadCost(
        float(read_seconds) / max(sum(map(files.count_stored_bytes, page_indices)), 1),
        float(decode_seconds) / max(sum(map(files.count_decoded_bytes, page_indices)), 1),
    )


def _time_page_load(files: PageFiles, page_index: int) -> tuple[float, float]:
    """Return the CPU seconds of reading and of decoding the page."""
    stored = allocate_aligned_buffer(files.compressed_sizes[page_index])
    read_seconds = _measure_cpu_seconds(partial(files.read_compressed, page_index, stored, RateLimiter(None)))
    if not files.count_decoded_bytes(page_index):
        return read_seconds, 0.0
    decoded = allocate_aligned_buffer(files.sizes[page_index])
    plane_buffer = allocate_aligned_buffer(files.scratch_bytes)
    return read_seconds, _measure_cpu_seconds(
        partial(files.decode, page_index, None, stored, decoded, plane_buffer)
    )


def _select_timed_pages(reader: PageReader) -> range:
    return range(0, len(reader.sizes), math.ceil(len(reader.sizes) / _TIMED_PAGES))


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_REPEATS):
        start_time = time.thread_time()
        function()
        seconds.append(time.thread_time() - start_time)
    return median(seconds)


def _get_loader_counters(booster: Booster) -> tuple[float, float]:
    """Return the seconds that threads have spent on pages or waiting for them, and the scans so far."""
    reader = booster.builder.page_reader
    if reader is None or reader.loader is None:
        return 0.0, 0.0
    wait_seconds = sum(stats.ring_empty for stats in reader.times if stats.streamed_bytes)
    return reader.loader.compute_seconds + wait_seconds, reader.loader.n_scans


def _create_trial_context(data: TrainingData, *, reads_disk: bool) -> ExecutionContext:
    """Return a silent context of one process, without the memory that `data` holds."""
    context = data.context
    resources = replace(
        context.settings.resources, read_limit=None, direct_io=reads_disk, pin_pages=not reads_disk
    )
    return replace(
        context,
        settings=replace(
            context.settings, resources=resources, store=replace(context.settings.store, shard=())
        ),
        budget=context.budget.subtract(data.builder.feature_table_bytes),
        reporter=Reporter(quiet=True, emit_warnings=False),
        communicator=Communicator(),
    )


def _create_trial_spec(data: TrainingData, tree_method: str, size_factor: int) -> TrainingSpec:
    """Return a run on sampled blocks that calls none of the user's functions, and copies no row sample."""
    spec = data.spec
    params = spec.params
    store = create_block_sample(spec.store, tree_method, size_factor)
    config = replace(spec.objective_config, custom=None)
    spec = replace(
        spec,
        store=store,
        objective_config=config,
        metrics=resolve_metrics(config, ()),
        initial_model=data.model_template,  # for its vocabularies, which the validation pages use
        validation_sources={},
        folds=spec.folds and replace(spec.folds, rows=None),
        scale=count_local_rows(data) / store.n_rows,
    )
    # With these, the sample's trees have about as many nodes as those of all rows.
    fraction = store.n_rows / data.spec.row_count
    return spec.with_params(
        tree_method=tree_method,
        min_child_weight=params.min_child_weight * fraction,
        gamma=params.gamma * fraction,
        reg_alpha=params.reg_alpha * fraction,
        **(UNSAMPLED_SETTINGS if has_row_sample(params) or tree_method != params.tree_method else {}),
    )


def _count_trial_pages(pages: ValidationPages) -> int:
    return min(int(pages.page_row_offsets.searchsorted(SAMPLE_ROWS)), len(pages.reader.sizes))


def _sample_validation_pages(pages: ValidationPages, context: ExecutionContext) -> ValidationPages:
    """Return the first pages of `pages`, which keeps owning their files."""
    page_count = _count_trial_pages(pages)
    return replace(
        pages,
        reader=PageReader(f"{pages.name} ", pages.reader.pages, range(page_count), context),
        page_row_offsets=pages.page_row_offsets[: page_count + 1],
        communicator=Communicator(),
        scale=1.0,
    )
