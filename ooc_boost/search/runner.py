"""Running trials on open pages, as many at a time as the memory plan allows."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import batched

from ooc_boost.boosting.booster import Booster, init_booster
from ooc_boost.boosting.trainer import Trainer
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.pipeline.shared_passes import PassScheduler
from ooc_boost.runtime.progress import Reporter
from ooc_boost.search.memory_plan import StudyPlan
from ooc_boost.search.trial_data import create_trial_data


class TrialRunner:
    """Owns the boosters of the trials, by trial number.

    A trial whose booster is closed for lack of memory keeps its trees, and replays them when it continues.
    """

    def __init__(self, data: TrainingData, plan: StudyPlan, resident_tree_bytes: int) -> None:
        """The budget of `data` excludes `resident_tree_bytes`, those of a resumed study."""
        self.max_tree_bytes = plan.tree_bytes + resident_tree_bytes
        self._data = data
        self._plan = plan
        self._boosters: dict[int, tuple[Booster, ExitStack]] = {}
        self._scheduler = PassScheduler()
        assert data.builder.page_reader is not None
        # Validation pages are served last, so all trials finish a round and then share its validation pass.
        self._readers = [data.builder.page_reader, *(pages.reader for pages in data.validation_pages)]
        self._shared_pages = [
            self._scheduler.share_loader(reader.open(plan.total.grants, plan.total.thread_pool))
            for reader in self._readers
        ]
        # On pinned pages, one trial after the other uses the CPU cache better.
        self.shares_passes = any(data.context.communicator.allgather_int(self._scheduler.is_streaming))

    @property
    def bytes_read(self) -> int:
        """The bytes of training and validation pages that this rank has read."""
        return sum(shard.bytes_read for reader in self._readers for shard in reader.times)

    def run_trials(
        self,
        trainers: Mapping[int, Trainer],
        train: Callable[[int, Booster], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        """Call `train(number, booster)` for each of `trainers`, starting no call once `is_stopped()`."""
        numbers = sorted(trainers, key=lambda number: number not in self._boosters)
        group_size = self._plan.concurrent_trial_count if self.shares_passes else 1
        for group in batched(numbers, group_size, strict=False):
            if is_stopped():
                return
            calls = [
                partial(train, number, self._open_booster(number, trainers[number], group))
                for number in group
            ]
            if len(calls) == 1:
                calls.pop()()
            else:
                self._scheduler.run_interleaved(calls)
                calls.clear()  # They would keep the memory of closed boosters allocated.

    def _open_booster(self, number: int, trainer: Trainer, group: tuple[int, ...]) -> Booster:
        """Return the booster of a trial. If it needs memory, close the oldest that is outside `group`."""
        if number not in self._boosters:
            if len(self._boosters) == self._plan.concurrent_trial_count:
                self.close_booster(next(other for other in self._boosters if other not in group))
            context = self._data.context
            context.budget.release()
            if number:  # The first trial reports what is wrong with the data.
                context = replace(context, reporter=Reporter(quiet=True, emit_warnings=False))
            data = create_trial_data(replace(self._data, context=context), trainer.spec, self._shared_pages)
            stack = ExitStack()
            booster = stack.enter_context(init_booster(data, self._plan.trial, trainer.models))
            self._boosters[number] = booster, stack
        return self._boosters[number][0]

    def close_booster(self, number: int) -> None:
        """Free the row state and the histograms of a trial, if it has any."""
        if number in self._boosters:
            self._boosters.pop(number)[1].close()

    def close(self) -> None:
        for number in list(self._boosters):
            self.close_booster(number)
