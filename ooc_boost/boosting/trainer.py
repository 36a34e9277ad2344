"""The loop over rounds: learning curves, callbacks, early stopping and checkpoints."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self

from numba.core import event

from ooc_boost.boosting.booster import Booster
from ooc_boost.boosting.checkpoint import TrainingState
from ooc_boost.boosting.shared_checkpoint import SharedCheckpoint
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.stopping import RunProgress
from ooc_boost.data.schema import MAX_GROUP_ROWS
from ooc_boost.errors import StoreError
from ooc_boost.metrics import parse_metric
from ooc_boost.model import Ensemble, Tree
from ooc_boost.model.sizes import get_tree_bytes
from ooc_boost.pipeline.page_file import ShardStats
from ooc_boost.runtime.context import ExecutionContext

_VERSION_1_DEFAULT_TOP = 32  # the cutoff of ndcg and map in a checkpoint that has no "default_top"


@dataclass(frozen=True)
class Round:
    """The argument of a callback, and a line of the log, after each round."""

    round: int  # counted from 1
    metrics: dict[str, float]  # such as "valid-auc"; with several folds, their mean
    seconds: float
    time: float  # when it ended, in Unix time
    passes: int
    bytes_read: int
    scratch_bytes: int  # of row state, read and written
    shard_waits: dict[str, float]  # by shard: seconds that training threads waited, summed over threads


Callback = Callable[[Round], bool | None]  # True stops the training


@dataclass
class TrainingResult:
    """The models of a run, and the timings of its rounds."""

    models: list[Ensemble] = field(default_factory=list)
    seconds: float = 0.0  # spent in rounds
    compile_seconds: float = 0.0  # the part of `seconds` spent compiling or loading kernels
    dropped_round_count: int = 0  # by early stopping
    thread_count: int = 1
    shards: list[ShardStats] = field(default_factory=list)
    spilled_bytes: int = 0  # of row state

    def add_compile_seconds(self, seconds: float) -> None:
        self.compile_seconds += seconds


class Trainer:
    """Owns the models in training. It outlives a `Booster`, which is replaced if pages are rebuilt."""

    def __init__(
        self,
        spec: TrainingSpec,
        context: ExecutionContext,
        state: TrainingState,
        callbacks: Sequence[Callback],
        checkpoint: SharedCheckpoint | None,
    ) -> None:
        self.spec = spec
        self._context = context
        self._callbacks = callbacks
        self._checkpoint = checkpoint
        self._state = state
        self._saved_state = state
        self._saved_time = time.monotonic()
        self._result = TrainingResult()

    @classmethod
    def resume(
        cls,
        spec: TrainingSpec,
        context: ExecutionContext,
        callbacks: Sequence[Callback],
        checkpoint: SharedCheckpoint | None,
    ) -> Self:
        """Return a trainer at the last round in `checkpoint`, or at the start if it has no usable state."""
        initial_model = spec.initial_model
        if checkpoint is not None and (state := checkpoint.load(spec.final_round_count, context.budget)):
            model = state.models[0]
            context.reporter.log_info(
                f"Resuming from round {model.n_rounds} of the checkpoint {checkpoint.path}."
            )
            if initial_model is not None:  # Share the initial trees, so that only one copy is in memory.
                model.trees[: len(initial_model.trees)] = initial_model.trees
            spec = _restore_ranking_cutoff(spec, _get_default_top(state))
        elif initial_model is not None:
            model = replace(initial_model, history={}, initial_scores={})
            state = TrainingState([model] * spec.model_count, None)
        else:
            state = TrainingState([], None)
        return cls(spec, context, state, callbacks, checkpoint)

    @property
    def state(self) -> TrainingState:
        """All that another trainer needs to continue after the last finished round."""
        return self._state

    @property
    def models(self) -> list[Ensemble]:
        """The models after the last finished round. Empty before a new run's first `boost`."""
        return self._state.models

    @property
    def round_count(self) -> int:
        return self.models[0].n_rounds if self.models else 0

    @property
    def grown_tree_bytes(self) -> int:
        """The size of the trees that are not part of the initial model."""
        first_index = len(self.spec.initial_model.trees) if self.spec.initial_model else 0
        return sum(get_tree_bytes(model.trees[first_index:]) for model in self.models)

    @property
    def progress(self) -> RunProgress:
        return RunProgress.from_models(self.spec, self.models)

    @property
    def next_spec(self) -> TrainingSpec:
        """The spec for the booster of the next `boost`."""
        return self.spec.without_sampling() if self.progress.uses_all_rows else self.spec

    def boost(self, booster: Booster) -> bool:
        """Add rounds until the run or its sampling ends. Return whether `full_rounds` remain."""
        context = self._context
        self._attach_booster(booster)
        for shard, earlier in zip(booster.builder.shard_times, self._result.shards, strict=False):
            shard.add_counters(earlier)
        result = self._result = replace(
            self._result,
            thread_count=booster.plan.thread_pool.n_threads,
            shards=booster.builder.shard_times,
            spilled_bytes=booster.plan.spilled_bytes,
        )
        final_count = self.spec.final_round_count
        uses_all_rows = self.progress.uses_all_rows
        with context.reporter.track_progress("Training", final_count, "round", self.round_count) as advance:
            while not (progress := self.progress).is_finished and progress.uses_all_rows == uses_all_rows:
                with event.install_timer("numba:compiler_lock", result.add_compile_seconds):
                    state, report = self._run_round(booster)
                result.seconds += report.seconds
                advance(report.round, format_scores(report.metrics))
                stop_requests = [callback(report) for callback in self._callbacks]
                # Committed after the callbacks, so that every round in a checkpoint is in the log too.
                self._state = state
                if any(context.communicator.allgather_int(any(stop_requests))):
                    return False
                if time.monotonic() - self._saved_time >= context.settings.resources.checkpoint_seconds:
                    self._save_checkpoint()
        if not progress.is_finished:
            context.reporter.log_info(f"Training on all rows from round {self.round_count + 1}.")
        return not progress.is_finished

    def add_round(self, booster: Booster) -> None:
        """Add one round without callbacks or a checkpoint, for a caller that decides when to stop."""
        self._attach_booster(booster)
        self._state, _ = self._run_round(booster)

    def finish(self) -> TrainingResult:
        """Return the models, truncated to the best round if early stopping is on."""
        best_count = self.progress.best_round_count
        dropped_count = self.round_count - best_count
        if dropped_count and best_count == self.spec.initial_round_count:
            self._context.reporter.warn(
                f"None of the {dropped_count} new rounds scored better than the initial model, "
                f"so the result has only its {best_count} rounds."
            )
        elif dropped_count:
            self._context.reporter.log_info(
                f"Stopped after round {self.round_count}, and kept the {best_count} rounds that scored best."
            )
        models = [
            replace(model, trees=model.trees[: best_count * model.trees_per_round]) for model in self.models
        ]
        return replace(self._result, models=models, dropped_round_count=dropped_count)

    @contextmanager
    def save_checkpoint_on_failure(self) -> Iterator[None]:
        """Save the finished rounds if the body raises. A failure to save does not mask that exception."""
        try:
            yield
        except BaseException:
            if self._checkpoint is not None and self._state.round_state is not None:
                with suppress(StoreError):
                    self._save_checkpoint()
                    self._context.reporter.log_info(
                        f"{self.round_count} rounds are kept in {self._checkpoint.path}. "
                        "The same command resumes from there."
                    )
            raise

    def _save_checkpoint(self) -> None:
        if self._checkpoint is not None and self._state is not self._saved_state:
            self._checkpoint.save(self._state)
        self._saved_state = self._state
        self._saved_time = time.monotonic()

    def _attach_booster(self, booster: Booster) -> None:
        """Restore the round state of `booster`, or before the first round adopt its initial models."""
        if self._state.round_state is not None:
            booster.rows.round_state = copy.deepcopy(self._state.round_state)
            return
        self._state = TrainingState(booster.initial_models, None)
        if self.spec.initial_model is not None and (scores := booster.compute_scores()[0]):
            self.models[0].initial_scores = scores
            self._context.reporter.log_info(f"The initial model scores {format_scores(scores)}.")

    def _run_round(self, booster: Booster) -> tuple[TrainingState, Round]:
        shards = booster.builder.shard_times
        shards_before = [replace(shard) for shard in shards]
        passes_before = booster.builder.pass_count
        scratch_bytes_before = booster.scratch_bytes
        start_time = time.perf_counter()

        trees_by_model = booster.grow_round(self.round_count)
        booster.update_scored_margins(trees_by_model)
        scores_by_model = booster.compute_scores()
        booster.finish_round()
        state = TrainingState(
            list(map(_append_round, self.models, trees_by_model, scores_by_model, strict=True)),
            copy.deepcopy(booster.rows.round_state) | {"default_top": _get_default_top(self._state)},
        )

        shard_pairs = list(zip(shards_before, shards, strict=True))
        return state, Round(
            round=self.round_count + 1,
            metrics={
                name: sum(scores[name] for scores in scores_by_model) / len(scores_by_model)
                for name in scores_by_model[0]
            },
            seconds=time.perf_counter() - start_time,
            time=time.time(),
            passes=booster.builder.pass_count - passes_before,
            bytes_read=sum(after.bytes_read - before.bytes_read for before, after in shard_pairs),
            scratch_bytes=booster.scratch_bytes - scratch_bytes_before,
            shard_waits={
                str(after.directory): after.ring_empty - before.ring_empty for before, after in shard_pairs
            },
        )


def _append_round(model: Ensemble, trees: list[Tree], scores: dict[str, float]) -> Ensemble:
    history = {name: [*model.history.get(name, ()), value] for name, value in scores.items()}
    return replace(model, trees=model.trees + trees, history=history)


def _get_default_top(state: TrainingState) -> int:
    """Return the cutoff of ranking metrics that name none. A learning curve keeps it across a checkpoint."""
    if state.round_state is None:
        return MAX_GROUP_ROWS
    return int(state.round_state.get("default_top", _VERSION_1_DEFAULT_TOP))


def _restore_ranking_cutoff(spec: TrainingSpec, default_top: int) -> TrainingSpec:
    metrics = [
        parse_metric(metric.name, spec.params, default_top=default_top) if metric.needs_groups else metric
        for metric in spec.metrics
    ]
    return replace(spec, metrics=metrics)


def format_scores(scores: dict[str, float]) -> str:
    return " ".join(f"{name} {value:.6g}" for name, value in scores.items())
