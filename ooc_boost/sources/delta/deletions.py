"""The rows of a data file that its deletion vector leaves."""

from dataclasses import replace

import numpy as np

from ooc_boost.kernels.jit import Array
from ooc_boost.sources import arrow
from ooc_boost.sources.table.converter import SourceColumns


class LiveRows:
    """One bit for each row of a file. Rows beyond the mask are live."""

    def __init__(self, is_live: Array) -> None:
        self._deleted_bits = np.packbits(~is_live, bitorder="little")
        self.nbytes = self._deleted_bits.nbytes

    def _get_deleted(self, start: int, stop: int) -> Array:
        """Return bool[stop - start]: whether each of those rows is deleted."""
        packed = self._deleted_bits[start // 8 : -(-stop // 8)]
        is_deleted = np.zeros(stop - start + start % 8, np.bool_)
        bits = np.unpackbits(packed, bitorder="little")[: len(is_deleted)]
        is_deleted[: len(bits)] = bits
        return is_deleted[start % 8 :]

    def count_before(self, row: int) -> int:
        """Return the number of live rows among the first `row`."""
        whole_bytes = int(np.bitwise_count(self._deleted_bits[: row // 8]).sum())
        return row - whole_bytes - int(self._get_deleted(row - row % 8, row).sum())

    def select(self, columns: SourceColumns, start: int) -> SourceColumns:
        """Return the live rows of `columns`, which begin at row `start` of the file."""
        rows = np.flatnonzero(~self._get_deleted(start, start + columns.row_count))
        indices = arrow.from_numpy(rows)
        return SourceColumns(
            len(rows),
            [arrow.compute("take", batch, indices) for batch in columns.batches],
            [replace(matrix, values=matrix.values[:, rows]) for matrix in columns.matrices],
        )
