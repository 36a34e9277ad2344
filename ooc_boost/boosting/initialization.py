"""Initializing the row state and the models of a run: targets, base scores and margins."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from ooc_boost.boosting.folds import FOLD_ID_COUNT
from ooc_boost.boosting.forecast.block_sample import BlockSample
from ooc_boost.boosting.memory_plan import MemoryPlan
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.boosting.validation import ValidationSet
from ooc_boost.errors import InputError
from ooc_boost.gradients.row_state import PageState, RowState
from ooc_boost.gradients.updater import TrainingRows, to_margin_batch
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble, Predictor
from ooc_boost.model.sizes import batch_trees
from ooc_boost.runtime.memory import MIB
from ooc_boost.runtime.scan import BatchCallback, Scan
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.scoring import encode_labels
from ooc_boost.selection.view import estimate_scan_bytes, find_selection
from ooc_boost.sources.parts import RowError
from ooc_boost.store.rank_partition import get_first_row
from ooc_boost.store.reader import BlockSource
from ooc_boost.store.rebuild import BYTES_PER_ENTRY, to_batch
from ooc_boost.store.writer import require_disk_space

_MIN_REPLAY_BYTES = 8 * MIB  # of trees in one predictor


@contextmanager
def open_training_rows(data: TrainingData, plan: MemoryPlan) -> Iterator[TrainingRows]:
    """Allocate the row state, and fill in its labels, weights, offsets, query groups and folds."""
    spec = data.spec
    require_disk_space([(spec.scratch, plan.spilled_bytes)], "The state of the rows")
    state = RowState(
        spec.row_fields,
        data.builder.page_row_offsets,
        plan.get_optional_bytes("row state"),
        plan.thread_pool.n_threads,
        spec.scratch,
    )
    with closing(state):
        rows = TrainingRows(
            state,
            spec.create_model_specs(),
            spec.params,
            spec.objective_config.labels,
            spec.row_count,
            plan.thread_pool,
            data.context.communicator,
            get_first_row(spec.store),
        )
        _load_targets(rows, spec, plan)
        yield rows


def _get_idle_bytes(plan: MemoryPlan) -> int:
    """Return the grants that are unused while no page is pinned and no tree is grown."""
    return sum(size for use, size in plan.grants.items() if use not in ("row state", "bins", "trees"))


def _load_targets(rows: TrainingRows, spec: TrainingSpec, plan: MemoryPlan) -> None:
    """Offsets are stored in the margins, which otherwise start at zero."""
    store, folds = spec.store, spec.folds
    if folds is not None and (spec.scale != 1 or isinstance(store, BlockSample)):
        folds = replace(folds, rule=None)  # A sample is only timed, and may lack the values of some folds.
    fold_sizes = np.zeros((rows.workers.n_threads, FOLD_ID_COUNT), np.int64)

    def load_page(thread_index: int, page_index: int, state: PageState) -> None:
        start, stop = rows.state.page_row_offsets[page_index : page_index + 2].tolist()
        groups = np.zeros(stop - start, np.uint64) if "is_group_start" in state else None
        for block, block_slice, page_slice in store.iter_block_slices(start, stop):
            targets = block.read_targets().slice(block_slice.start, block_slice.stop)
            try:
                state["label"][page_slice] = encode_labels(targets, spec.objective_config.classes)
            except RowError as error:
                raise InputError(
                    error.format_at(store.locate(start + page_slice.start + error.row))
                ) from None
            state["margin"][:, page_slice] = 0 if targets.offset is None else targets.offset
            if "weight" in state:
                state["weight"][page_slice] = 1 if targets.weight is None else targets.weight
            if groups is not None and targets.group is not None:
                groups[page_slice] = targets.group
        if "node" in state:
            state["node"][:] = 0
        if groups is not None:
            state["is_group_start"][:] = np.append(True, groups[1:] != groups[:-1])
        if folds is not None:
            state["fold"][:] = folds.assign_local_rows(store, start, stop, groups, spec.params.seed)
            fold_sizes[thread_index] += np.bincount(state["fold"], minlength=FOLD_ID_COUNT)

    # The label and the folds of a selection are decoded from stripes, for which not all threads have memory.
    slot_count = rows.workers.n_threads
    if (view := find_selection(store)) is not None:
        task_bytes = estimate_scan_bytes(view.source, folds.rule.row_filter if folds and folds.rule else None)
        slot_count = max(1, (_get_idle_bytes(plan) + plan.unallocated_bytes) // task_bytes)
    slots = threading.Semaphore(slot_count)

    def load_page_in_slot(thread_index: int, page_index: int, state: PageState) -> None:
        with slots:
            load_page(thread_index, page_index, state)

    rows.for_each_page(load_page_in_slot, [], rows.input_fields)
    if spec.folds is not None:
        total_sizes = fold_sizes.sum(axis=0)
        rows.communicator.allreduce_sum(total_sizes)
        spec.folds.validate_sizes(total_sizes)


def init_models(data: TrainingData, rows: TrainingRows, previous: Sequence[Ensemble]) -> list[Ensemble]:
    """Return the models to add trees to: `previous` under the schema of `data`, or else new models.

    Prepares the objectives of `rows`, and sets `rows.intercepts` if the rows have offsets.
    """
    spec = data.spec
    objectives = [model_spec.objective for model_spec in rows.model_specs]
    scans = [
        create_scan(rows, model_index, model_spec.training_folds)
        for model_index, model_spec in enumerate(rows.model_specs)
    ]
    models = [
        replace(
            data.model_template,
            base_score=model.base_score,
            trees=model.trees,
            history=model.history,
            initial_scores=model.initial_scores,
        )
        for model in previous
    ] or [replace(data.model_template, trees=[], history={}) for _ in objectives]
    for objective, scan in zip(objectives, scans, strict=True):
        objective.prepare(scan)

    base_score = spec.params.base_score
    if spec.objective_config.labels.offset and not models[0].trees:
        # An offset replaces the base score, as in XGBoost, so the first round's leaves hold the intercept.
        intercepts = [
            objective.fit_intercept(scan)
            if base_score is None
            else objective.compute_base_margin([base_score])
            for objective, scan in zip(objectives, scans, strict=True)
        ]
        rows.intercepts = np.concatenate(intercepts)
        for model in models:
            model.base_score = objectives[0].get_neutral_base_score()
    elif not previous:
        for model, objective, scan in zip(models, objectives, scans, strict=True):
            if base_score is None:
                model.base_score = objective.fit_base_score(scan)
            else:
                model.base_score = (float(np.float32(base_score)),) * model.n_outputs
    return models


def init_margins(spec: TrainingSpec, rows: TrainingRows, models: Sequence[Ensemble]) -> Array:
    """Return the base margin of each output of each model, and set rows that have no offsets to it."""
    objective = rows.model_specs[0].objective
    base_margins: Array = np.concatenate(
        [objective.compute_base_margin(model.base_score) for model in models]
    )

    def fill_page(thread_index: int, page_index: int, state: PageState) -> None:
        state["margin"][:] = base_margins[:, None]

    if not spec.objective_config.labels.offset:
        rows.for_each_page(fill_page, ["margin"], ["margin"])
    return base_margins


def replay_models(
    models: Sequence[Ensemble],
    store: BlockSource,
    plan: MemoryPlan,
    rows: TrainingRows,
    validation_sets: Sequence[ValidationSet],
    recent_tree_count: int,
) -> None:
    """Add the existing trees of `models` to the margins of `rows` and `validation_sets`.

    The last `recent_tree_count` trees of each model are not added to `rows`.
    """
    free_bytes = _get_idle_bytes(plan)
    block_bytes = BYTES_PER_ENTRY * int(store.block_entries.max()) + 1
    thread_pool = plan.thread_pool.limit_threads(max(1, free_bytes // block_bytes))
    batch_bytes = max(_MIN_REPLAY_BYTES, plan.grants["trees"] + plan.unallocated_bytes)
    for model_index, model in enumerate(models):
        older_count = len(model.trees) - recent_tree_count
        for part, is_older in (model.trees[:older_count], True), (model.trees[older_count:], False):
            for trees in batch_trees(part, batch_bytes):
                predictor = Predictor(trees, model.vocabularies)
                if is_older:
                    _replay_trees(rows, store, thread_pool, model_index, predictor)
                for validation_set in validation_sets:
                    validation_set.add_trees(predictor)
                del predictor


def _replay_trees(
    rows: TrainingRows, store: BlockSource, thread_pool: ThreadPool, model_index: int, predictor: Predictor
) -> None:
    def replay_page(thread_index: int, page_index: int) -> None:
        state = rows.state.load_page_state(thread_index, page_index, ["margin"])
        margins = np.split(state["margin"], len(rows.model_specs))[model_index]
        start, stop = rows.state.page_row_offsets[page_index : page_index + 2].tolist()
        for block, block_slice, page_slice in store.iter_block_slices(start, stop):
            thread_pool.check_stop()
            features = to_batch(block, predictor.feature_ids).features
            block_margins = margins[:, page_slice].copy()
            predictor.add_margins(features.slice(block_slice.start, block_slice.stop), block_margins)
            margins[:, page_slice] = block_margins
        rows.state.store_page_state(page_index, state, ["margin"])

    thread_pool.parallel_for(replay_page, rows.state.n_pages)


def compute_mean_weight(rows: TrainingRows, spec: TrainingSpec) -> float:
    """Return the mean weight of the rows of all ranks and folds."""
    if not spec.objective_config.labels.weighted:
        return 1.0
    scan = create_scan(rows, 0, None)
    totals = scan.sum_terms(1, lambda batch: [np.sum(np.asarray(batch.weight), dtype=float)])
    return float(totals[0] / spec.row_count)


def create_scan(rows: TrainingRows, model_index: int, fold_mask: Array | None) -> Scan:
    """Return a scan of one model's margins, over the rows whose fold is set in `fold_mask`, or all rows."""
    outputs = slice(model_index * rows.n_outputs, (model_index + 1) * rows.n_outputs)

    def for_each_batch(callback: BatchCallback) -> None:
        def visit_page(thread_index: int, _: int, state: PageState) -> None:
            if fold_mask is None:
                batch = to_margin_batch(state, outputs)
            else:
                indices = np.flatnonzero(fold_mask.take(state["fold"]))
                names = state.keys() & {"label", "weight", "is_group_start"}
                selected = {name: state[name].take(indices) for name in names}
                selected["margin"] = state["margin"][outputs].take(indices, 1)
                batch = to_margin_batch(selected, slice(None))
            if len(batch.label):
                callback(thread_index, batch)

        rows.for_each_page(visit_page, [name for name in rows.input_fields if name != "node"])

    return Scan(for_each_batch, rows.workers.n_threads, rows.communicator)
