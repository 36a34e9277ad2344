"""The advice of one run: a forecast before its first round, and suggestions in its result."""

from ooc_boost.boosting.forecast.run_start import report_forecast
from ooc_boost.boosting.forecast.suggestions import Suggestion
from ooc_boost.boosting.memory_plan import plan_memory
from ooc_boost.boosting.time_report import AdvisedResult
from ooc_boost.boosting.trainer import TrainingResult
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.runtime.context import ExecutionContext


class RunAdvisor:
    """The constructor is a collective: only rank 0 prints, and all ranks take part in the forecast."""

    def __init__(self, context: ExecutionContext) -> None:
        self._needs_forecast = any(context.communicator.allgather_int(not context.reporter.quiet))
        self._passes_per_round = 1.0
        self._suggestions: list[Suggestion] = []

    def report_forecast(self, data: TrainingData, round_count: int) -> None:
        """In the first call, print the forecast for `round_count` rounds if they will wait for the disk.

        Its trials load kernels, so the run must plan its memory afterwards.
        """
        self._passes_per_round = data.builder.passes_per_round
        if self._needs_forecast and (
            forecast := report_forecast(data, plan_memory(data), max(0, round_count))
        ):
            self._suggestions = forecast.suggestions
        self._needs_forecast = False

    def add_advice(self, result: TrainingResult) -> AdvisedResult:
        return AdvisedResult(
            **vars(result), passes_per_round=self._passes_per_round, suggestions=self._suggestions
        )
