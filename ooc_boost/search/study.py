"""The schedule of a study: generations of trials, which advance from rung to rung.

It depends only on the parameters and the scores. Memory decides no more than how many trials run at once.
"""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ooc_boost.boosting.booster import Booster
from ooc_boost.boosting.checkpoint import TrainingState
from ooc_boost.boosting.memory_plan import estimate_tree_bytes
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.trainer import Trainer
from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.gradients.quantizer import DivergenceError
from ooc_boost.model import Ensemble
from ooc_boost.model.sizes import TreeCounts
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import format_size
from ooc_boost.search.checkpoint import StudyCheckpoint
from ooc_boost.search.pruning import list_rungs, select_pruned_trials
from ooc_boost.search.runner import TrialRunner
from ooc_boost.search.space import SearchSpace
from ooc_boost.search.trial import Trial, find_best_trial

# Optuna is optional.
lazy from ooc_boost.search.sampler import sample_generation

GENERATION_SIZE = 8
TrialCallback = Callable[[Trial], bool | None]  # True stops the study


@dataclass(frozen=True)
class StudyConfig:
    space: SearchSpace
    trial_count: int
    prunes: bool
    start_time: float  # by `time.monotonic`
    timeout: float = math.inf  # seconds from `start_time`
    callbacks: Sequence[TrialCallback] = ()


class Study:
    """Owns the trials, and the trees of the running ones and the best. It outlives a `TrialRunner`."""

    def __init__(
        self,
        spec: TrainingSpec,
        context: ExecutionContext,
        config: StudyConfig,
        checkpoint: StudyCheckpoint | None,
    ) -> None:
        self.spec = spec
        self.config = config
        self.is_stopped = False  # by the timeout or a callback
        self._context = context
        self._checkpoint = checkpoint
        self._saved_time = time.monotonic()
        self._report_progress: Callable[[Trial | None], None] = lambda _: None
        self._failure: DivergenceError | None = None
        self.trials, states = checkpoint.load() if checkpoint else ([], {})
        self._earlier_seconds = max((trial.seconds for trial in self.trials), default=0.0)
        self._trainers: dict[int, Trainer] = {}  # by trial number, as is `_tree_bytes`
        self._tree_bytes: dict[int, int] = {}
        for number, state in states.items():
            self._add_trainer(self.trials[number], state)

    @property
    def round_count(self) -> int:
        """The rounds of all trials."""
        return sum(len(trial.history) for trial in self.trials)

    @property
    def tree_bytes(self) -> int:
        return sum(self._tree_bytes.values())

    def run(self, runner: TrialRunner, report_progress: Callable[[Trial | None], None]) -> None:
        """Continue until all trials have ended or `is_stopped`. `report_progress` gets the best one."""
        self._report_progress = report_progress
        round_count = self.spec.params.rounds
        rungs = list_rungs(round_count) if self.config.prunes else []
        start = max(len(self.trials) - 1, 0) // GENERATION_SIZE * GENERATION_SIZE
        for first_number in range(start, self.config.trial_count, GENERATION_SIZE):
            if first_number == len(self.trials):
                self._add_generation()
            if self.trials[0].state == "running" and not runner.shares_passes:
                # It is never pruned, so finishing it first changes no result, and gives a good model early.
                train = partial(self._train, runner, round_count)
                runner.run_trials({0: self._trainers[0]}, train, lambda: self.is_stopped)
            for rung in [*rungs, round_count]:
                trainers = {
                    number: trainer
                    for number, trainer in self._trainers.items()
                    # A checkpoint may have been saved between the last round of a trial and its end.
                    if self.trials[number].state == "running"
                    and (trainer.round_count < rung or trainer.progress.is_finished)
                }
                runner.run_trials(trainers, partial(self._train, runner, rung), lambda: self.is_stopped)
                if not self.is_stopped and rung < round_count:
                    self._prune_generation(runner, first_number, rung)
                if self.is_stopped:
                    return
            is_scored = any(trial.state == "failed" or trial.best_round_count for trial in self.trials)
            if not is_scored or len(self.trials) < first_number + GENERATION_SIZE:
                return

    def get_best(self) -> tuple[Trial, list[Ensemble]]:
        """Return the best trial, and its model for each fold, with all of its rounds."""
        best = find_best_trial(self.trials)
        if best is None:
            name = self.spec.metrics[-1].name
            raise self._failure or InputError(f"No trial has a score: {name} is undefined on these rows.")
        return best, self._trainers[best.number].models

    def save_checkpoint(self) -> None:
        if self._checkpoint is not None:
            for number in self._trainers:  # An interrupt may have come between a round and its record.
                self._record_history(self.trials[number])
            states = {number: trainer.state for number, trainer in self._trainers.items()}
            self._checkpoint.save(self.trials, states)
        self._saved_time = time.monotonic()

    def _add_generation(self) -> None:
        size = min(GENERATION_SIZE, self.config.trial_count - len(self.trials))
        all_values = self._compute_on_root(
            lambda: sample_generation(self.spec, self.config.space, self.trials, size)
        )
        if len(all_values) < size:
            count = len(self.trials) + len(all_values)
            self._context.reporter.log_info(f"The search space has only {count} different trials.")
        maximize = self.spec.metrics[-1].maximize
        self.trials += [
            Trial(number, values, maximize) for number, values in enumerate(all_values, len(self.trials))
        ]
        for trial in self.trials[len(self.trials) - len(all_values) :]:
            self._add_trainer(trial, TrainingState([], None))

    def _compute_on_root[Value](self, compute: Callable[[], Value]) -> Value:
        """Broadcast the JSON value from rank 0, since other machines may round floats differently."""
        communicator = self._context.communicator
        encoded = json.dumps(compute()).encode() if communicator.rank == 0 else b""
        value: Value = json.loads(communicator.broadcast(encoded))
        return value

    def _add_trainer(self, trial: Trial, state: TrainingState) -> None:
        spec = self.spec.with_params(**trial.params)
        self._trainers[trial.number] = Trainer(spec, self._context, state, (), None)
        trees = (tree for model in state.models for tree in model.trees)
        self._tree_bytes[trial.number] = estimate_tree_bytes(TreeCounts.from_trees(trees))

    def _train(self, runner: TrialRunner, rung: int, number: int, booster: Booster) -> None:
        """Add rounds to a trial until it has `rung` of them, or ends."""
        trial = self.trials[number]
        trainer = self._trainers[number]
        while not trainer.progress.is_finished:
            if self.is_stopped or trainer.round_count >= rung:
                return
            if self.tree_bytes > runner.max_tree_bytes:
                raise MemoryLimitError(
                    f"The trees of the trials exceed the {format_size(runner.max_tree_bytes)} that the "
                    "memory limit allows them. Run the same command with a higher --memory, and it resumes."
                )
            try:
                trainer.add_round(booster)
            except DivergenceError as error:
                self._failure = error.with_traceback(None)
                trial.state = "failed"
                break
            self._record_round(trial)
        else:
            trial.state = "complete"
        self._end_trial(runner, trial)

    def _record_history(self, trial: Trial) -> None:
        """The score is the last metric on the last set, as for early stopping. Folds are averaged."""
        models = self._trainers[trial.number].models
        if curves := [next(reversed(model.history.values())) for model in models if model.history]:
            trial.history = np.mean(curves, axis=0).tolist()

    def _record_round(self, trial: Trial) -> None:
        self._record_history(trial)
        models = self._trainers[trial.number].models
        trees = (tree for model in models for tree in model.trees[-model.trees_per_round :])
        self._tree_bytes[trial.number] += estimate_tree_bytes(TreeCounts.from_trees(trees))
        seconds = time.monotonic() - self.config.start_time
        trial.seconds = self._earlier_seconds + seconds
        self._report_progress(find_best_trial([self.trials[number] for number in self._trainers]))
        self._request_stop(seconds >= self.config.timeout)
        if time.monotonic() - self._saved_time >= self._context.settings.resources.checkpoint_seconds:
            self.save_checkpoint()

    def _request_stop(self, is_requested: bool) -> None:
        """Stop all ranks if any requests it."""
        self.is_stopped |= any(self._context.communicator.allgather_int(is_requested))

    def _prune_generation(self, runner: TrialRunner, first_number: int, rung: int) -> None:
        earlier, generation = self.trials[:first_number], self.trials[first_number:]
        pruned = self._compute_on_root(
            lambda: list(select_pruned_trials(generation, earlier, rung, self.spec.params).items())
        )
        for number, predicted_loss in sorted(pruned):
            trial = self.trials[number]
            if trial.state == "running":
                trial.predicted_score = -predicted_loss if trial.maximize else predicted_loss
                trial.state = "pruned"
                self._end_trial(runner, trial)

    def _end_trial(self, runner: TrialRunner, trial: Trial) -> None:
        """Free the memory of `trial`, and the trees of the ended trials but the best. Call the callbacks."""
        runner.close_booster(trial.number)
        ended = [self.trials[number] for number in sorted(self._trainers)]
        ended = [other for other in ended if other.state != "running"]
        best = find_best_trial(ended)
        for other in ended:
            if other is not best:
                del self._trainers[other.number], self._tree_bytes[other.number]
        self._request_stop(any([callback(trial) for callback in self.config.callbacks]))  # noqa: C419
