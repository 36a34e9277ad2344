"""Prediction file writers. Worker threads call `format`, and one thread calls `write` in row order."""

import csv
import io
import math
import threading
from collections.abc import Sequence
from typing import Any, BinaryIO

import pyarrow as pa
lazy import pyarrow.csv as pa_csv
lazy import pyarrow.parquet as pq

from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.sources.arrow import compute, from_texts, is_text

MIN_WRITER_BYTES = 8 << 20
_MAX_WRITER_BYTES = 64 << 20
_COPIES_OF_ROW_GROUP = 8  # Arrow needs several times its size to write a column of lists
_FOOTER_BYTES_PER_CHUNK = 1280  # for one column of one row group, until the file is closed
_PREFERRED_BYTES_PER_COLUMN = 4 << 20
_BUFFERED_BYTES_PER_CELL = 8
_ROW_GROUP_FRACTION, _FOOTER_FRACTION = 0.4, 0.5  # of a `WideParquetWriter`'s memory

# Cells that a spreadsheet would evaluate as a formula, and the signed numbers among them, which are safe.
_FORMULA = r"(?s)^(\s*[=+\-@].|[\t\r])"
_NUMBER = r"^\s*[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class TextWriter:
    memory = 0

    def __init__(
        self, file: BinaryIO, delimiter: str, names: Sequence[str], *, escapes_formulas: bool
    ) -> None:
        self._file = file
        self._escapes_formulas = escapes_formulas
        self._lock = threading.Lock()
        self.escaped_count = 0  # cells
        self._options = pa_csv.WriteOptions(include_header=False, delimiter=delimiter)
        # Arrow would quote every name.
        header = io.StringIO()
        csv.writer(header, delimiter=delimiter).writerow(self._escape_formulas(from_texts(names)).to_pylist())
        file.write(header.getvalue().removesuffix("\r\n").encode() + b"\n")

    def format(self, rows: Any) -> Any:
        columns = list(map(self._to_printable, rows.columns, rows.schema.names, strict=True))
        text = pa.BufferOutputStream()
        pa.csv.write_csv(pa.RecordBatch.from_arrays(columns, rows.schema.names), text, self._options)
        return text.getvalue()

    def write(self, text: Any) -> None:
        self._file.write(text)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        """Do nothing: the caller owns the file, and the format has no footer."""

    def _to_printable(self, column: Any, name: str) -> Any:
        if pa.types.is_integer(column.type) or column.type == pa.float32():
            return column
        try:
            text = column.cast(pa.large_string())
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            raise InputError(
                f"Column {name!r}, of type {column.type}, cannot be written as text. "
                "Write to a .parquet file, or leave it out of --keep."
            ) from None
        is_users_text = is_text(column.type) or isinstance(column.type, pa.BaseExtensionType)
        return self._escape_formulas(text) if is_users_text else column

    def _escape_formulas(self, texts: Any) -> Any:
        """Prefix each formula-like cell with an apostrophe, which makes it text in a spreadsheet."""
        if not self._escapes_formulas:
            return texts
        is_formula = compute("match_substring_regex", texts, pattern=_FORMULA)
        if not is_formula.true_count:
            return texts
        is_formula = compute("and_not", is_formula, compute("match_substring_regex", texts, pattern=_NUMBER))
        with self._lock:
            self.escaped_count += is_formula.true_count
        marked = compute("utf8_replace_slice", texts, start=0, stop=0, replacement="'")
        return compute("if_else", is_formula, marked, texts)


class ParquetWriter:
    """Buffers slices into row groups. Numbers use PLAIN encoding, so writing costs about one copy."""

    def __init__(self, file: BinaryIO, memory: int) -> None:
        self._file = file
        self.memory = min(memory, _MAX_WRITER_BYTES)
        self._row_group_bytes = self.memory // _COPIES_OF_ROW_GROUP
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._n_waiting_bytes = 0

    def format(self, rows: Any) -> Any:
        return rows

    def write(self, rows: Any) -> None:
        if self._writer is None:
            repetitive = [field.name for field in rows.schema if is_text(field.type)]
            self._writer = pq.ParquetWriter(
                self._file, rows.schema, use_dictionary=[*repetitive, "leaves.list.element"]
            )
        if rows.schema != self._writer.schema:
            rows = pa.RecordBatch.from_arrays(
                list(map(_cast_column, rows.columns, self._writer.schema, strict=True)),
                schema=self._writer.schema,
            )
        self._waiting.append(rows)
        self._n_waiting_bytes += rows.nbytes + 512 * rows.num_columns
        if self._n_waiting_bytes >= self._row_group_bytes:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self._writer.write_table(pa.Table.from_batches(self._waiting))
        self._waiting, self._n_waiting_bytes = [], 0

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class WideParquetWriter(ParquetWriter):
    """For many flat columns. Their footer entries stay in memory, and larger row groups make them fewer."""

    def __init__(self, file: BinaryIO, memory: int, column_count: int, min_bytes: int = 0) -> None:
        super().__init__(file, memory)
        self.memory = min(
            memory, max(_MAX_WRITER_BYTES, 2 * min_bytes, column_count * _PREFERRED_BYTES_PER_COLUMN)
        )
        self._row_group_bytes = int(self.memory * _ROW_GROUP_FRACTION)
        self._column_count = column_count
        self._footer_bytes = 0

    @staticmethod
    def estimate_min_memory(column_count: int, row_count: int) -> int:
        """Return the memory with which the footer for `row_count` rows fits."""
        data_bytes = row_count * column_count * _BUFFERED_BYTES_PER_CELL
        group_footer_bytes = column_count * _FOOTER_BYTES_PER_CHUNK
        product = data_bytes * group_footer_bytes / (_ROW_GROUP_FRACTION * _FOOTER_FRACTION)
        return int(math.sqrt(product) + group_footer_bytes / _FOOTER_FRACTION)

    def flush(self) -> None:
        if self._waiting:
            self._footer_bytes += self._column_count * _FOOTER_BYTES_PER_CHUNK
        if self._footer_bytes > self.memory * _FOOTER_FRACTION:
            raise MemoryLimitError(
                f"The footer of a Parquet file with {self._column_count:,} columns and this many rows "
                "exceeds the memory limit. Raise --memory, write a .csv file, or use only --top-contribs."
            )
        super().flush()


def _cast_column(column: Any, field: Any) -> Any:
    try:
        return column.cast(field.type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        raise InputError(
            f"Column {field.name!r} is {field.type} in the first rows and {column.type} later, and a Parquet "
            "file has one type for it. Write to a .csv file, or leave it out of --keep."
        ) from None
