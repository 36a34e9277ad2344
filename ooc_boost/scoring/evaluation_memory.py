"""The memory that an evaluation needs, and its division among the steps."""

from collections.abc import Sequence
from dataclasses import dataclass

from ooc_boost.data.schema import MAX_GROUP_ROWS
from ooc_boost.metrics import Metric, estimate_metric_memory
from ooc_boost.scoring.feature_shares import FeatureCounter
from ooc_boost.scoring.scheduler import BatchScheduler, require_memory
from ooc_boost.scoring.scorer import Scorer
from ooc_boost.scoring.segment_keys import DICTIONARY_BYTES, SEGMENT_KEY
from ooc_boost.scoring.shared_input import ModelInput

_MARGINS_IN_CHUNK = 1 << 19
_COPIES_OF_CHUNK = 4  # while it is concatenated, sliced and written
_MIN_SORT_BYTES = 8 << 20
_KEY_WORK_BYTES_PER_ROW = 48
_CONVERSION_BYTES_PER_FEATURE = 24  # for a row: the copies that a `ModelInput` makes


@dataclass(frozen=True)
class EvaluationPlan:
    chunk_rows: int
    n_scanners: int
    streaming_bytes: int
    spool_bytes: int  # for the spool of all rows, and as much for that of one segment

    @property
    def sort_bytes(self) -> int:
        """For sorting the rows by segment."""
        return _MIN_SORT_BYTES + self.spool_bytes


class EvaluationSizes:
    """What an evaluation allocates, given the arguments of `evaluate_batches`."""

    def __init__(
        self,
        scorer: Scorer,
        metrics: Sequence[Metric],
        inputs: Sequence[ModelInput],
        has_segments: bool,
        n_threads: int,
    ) -> None:
        self._metrics = metrics
        self._has_segments = has_segments
        self._n_threads = n_threads
        self._n_outputs = n_outputs = scorer.ensemble.n_outputs
        predictors = [scorer.predictor, *(baseline.scorer.predictor for baseline in inputs[1:])]
        # A task applies one predictor at a time, so it is planned for the one that allocates the most.
        self.predictor = max(predictors, key=lambda predictor: predictor.memory_per_thread)
        self.bytes_per_row = 4 * n_outputs * (2 * len(predictors) - 1) + 32
        self.bytes_per_row += has_segments * _KEY_WORK_BYTES_PER_ROW
        if scorer.ensemble.schema.columns is not None:
            self.bytes_per_row += _CONVERSION_BYTES_PER_FEATURE * sum(len(item.shared_ids) for item in inputs)
        # Chunks have the same rows with a baseline as without, so that the metrics are equal too.
        self.chunk_rows = min(MAX_GROUP_ROWS, _MARGINS_IN_CHUNK // n_outputs)
        spooled_row_bytes = 4 * n_outputs * len(predictors) + 16 + has_segments * SEGMENT_KEY.itemsize
        self._chunk_bytes = self.chunk_rows * spooled_row_bytes
        self._min_streaming_bytes = BatchScheduler.estimate_min_memory(self.predictor, self.bytes_per_row)
        self.min_bytes = (
            self._min_streaming_bytes
            + sum(predictor.memory for predictor in predictors)
            - self.predictor.memory
            + FeatureCounter.estimate_memory(len(scorer.predictor.feature_ids), n_threads)
            + _COPIES_OF_CHUNK * self._chunk_bytes
            + self._estimate_scan_bytes(1)
            + has_segments * (DICTIONARY_BYTES + _MIN_SORT_BYTES + _COPIES_OF_CHUNK * self._chunk_bytes)
        )

    def divide_memory(self, memory: int) -> EvaluationPlan:
        """Streaming and the metrics' passes share `memory`, because freed memory may stay resident."""
        require_memory(memory, self.min_bytes)
        part_bytes = (memory - self.min_bytes) // (5 if self._has_segments else 3)
        n_scanners = max(
            n
            for n in range(1, self._n_threads + 1)
            if self._estimate_scan_bytes(n) - self._estimate_scan_bytes(1) <= part_bytes
        )
        return EvaluationPlan(self.chunk_rows, n_scanners, self._min_streaming_bytes + part_bytes, part_bytes)

    def _estimate_scan_bytes(self, n_scanners: int) -> int:
        max_group_equivalents = -(-self.chunk_rows * self._n_outputs // MAX_GROUP_ROWS)
        metric_bytes = estimate_metric_memory(self._metrics, n_scanners, max_group_equivalents)
        return metric_bytes + n_scanners * self._chunk_bytes
