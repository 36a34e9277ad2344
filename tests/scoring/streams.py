from ooc_boost.data.batch import Batch, Targets
from ooc_boost.sources import SourceBatch

MEMORY = 256 << 20


def split_into_batches(features, size, kept=None, **targets):
    """Yield batches of `size` rows, whose `bytes_done` counts rows."""
    batch = Batch(features, Targets(**targets))
    for start in range(0, batch.n_rows, size):
        stop = min(start + size, batch.n_rows)
        yield SourceBatch(
            batch.slice(start, stop), 0, start, stop, None if kept is None else kept.slice(start, size)
        )
