"""Repeatable passes over rows with margins, which need not fit in memory."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from ooc_boost.data.batch import MarginBatch
from ooc_boost.runtime.communicator import Communicator

BatchCallback = Callable[[int, MarginBatch], None]  # worker index, batch


@dataclass(frozen=True)
class Scan:
    """`for_each_batch(callback)` calls `callback(worker, batch)` once for each batch of this rank's rows.

    Batches come in any order and from several threads; `worker` is below `n_workers`, and no two
    concurrent calls share it. The arrays are valid only during the call.
    """

    for_each_batch: Callable[[BatchCallback], None]
    n_workers: int = 1
    communicator: Communicator = field(default_factory=Communicator)

    def map(self, function: Callable[[MarginBatch], MarginBatch]) -> Scan:
        """Return the scan over `function` of each batch."""

        def for_each_mapped_batch(callback: BatchCallback) -> None:
            self.for_each_batch(lambda worker, batch: callback(worker, function(batch)))

        return Scan(for_each_mapped_batch, self.n_workers, self.communicator)

    def sum_terms(self, n_terms: int, compute_terms: Callable[[MarginBatch], Sequence[float]]) -> list[float]:
        """Return each term summed over all batches and ranks.

        Sums are exact, so order does not affect them.
        """
        finite_sums = [[Fraction(0)] * n_terms for _ in range(self.n_workers)]
        non_finite_sums = [0.0] * n_terms

        def add_batch(worker: int, batch: MarginBatch) -> None:
            for index, term in enumerate(map(float, compute_terms(batch))):
                if math.isfinite(term):
                    finite_sums[worker][index] += Fraction(term)
                else:
                    non_finite_sums[index] += term

        self.for_each_batch(add_batch)
        local_sums = [
            (str(sum(by_worker)), non_finite)
            for *by_worker, non_finite in zip(*finite_sums, non_finite_sums, strict=True)
        ]
        rank_sums = map(json.loads, self.communicator.allgather(json.dumps(local_sums).encode()))
        return [
            float(sum(Fraction(finite) for finite, _ in by_rank))
            + sum(non_finite for _, non_finite in by_rank)
            for by_rank in zip(*rank_sums, strict=True)
        ]
