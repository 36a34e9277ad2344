"""Reading the column that divides the rows into segments, as a number or a text code for each row."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from ooc_boost.data.batch import Batch, Dense, Strings
from ooc_boost.data.schema import Schema, TextFormat
from ooc_boost.data.strings import take_strings, to_indices
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.value_format import SECONDS_PER_DAY
from ooc_boost.params import InputOptions
from ooc_boost.sources.cells.errors import CellError
lazy from ooc_boost.sources import arrow
lazy from ooc_boost.sources.cells.inference import TextColumn, convert_column, infer_column
lazy from ooc_boost.sources.cells.missing import get_text_marks
lazy from ooc_boost.sources.table.nesting import UNSUPPORTED, get_kind

# A row has a number, or else the code of a text. With NaN and -1, its value is missing.
SEGMENT_KEY = np.dtype([("number", np.float64), ("code", np.int32)])
MAX_TEXT_COUNT = 50_000
_MAX_TEXT_BYTES = 2 << 20
DICTIONARY_BYTES = 200 * MAX_TEXT_COUNT + 2 * _MAX_TEXT_BYTES
_MAX_EXACT_INTEGER = 2**53
_BOOLEAN_NAMES = Strings.from_iterable([b"false", b"true"])


class SegmentColumn:
    """A feature, the label, the weight, or else a kept column of batches under `schema`. Thread-safe.

    Dates become seconds, like timestamps. Whether the cells of a kept CSV column are numbers or dates is
    inferred from all distinct cells, or from the first MAX_TEXT_COUNT.
    """

    def __init__(self, name: str, schema: Schema, options: InputOptions) -> None:
        self.name = name
        self.feature_id = find_feature_id(schema, name)
        self.is_kept = self.feature_id is None and name not in (schema.label, schema.weight)
        self.has_text_cells = False  # whether the kept column comes from CSV files
        self.kind = "number"  # of the numbers: "number", "timestamp", "time" or "duration"
        self._schema = schema
        na_values = (*schema.input_options.get("na_values", ()), *options.na_values)
        self._options = replace(options, na_values=na_values)
        self._codes: dict[bytes, int] = {}
        self._text_bytes = 0
        self._cell_format: TextColumn | None = None  # set when the cells exceed the dictionary's limits
        self._lock = threading.Lock()

    def read_keys(self, batch: Batch, kept: Any) -> Array:
        """Return a SEGMENT_KEY for each row. The features of `batch` have dictionaries, not model codes."""
        keys = np.empty(batch.n_rows, SEGMENT_KEY)
        keys["number"], keys["code"] = np.nan, -1
        if self.is_kept:
            self._read_array(kept.column(self.name), keys)
        elif self.feature_id is not None:
            self._read_feature(batch, self.feature_id, keys)
        elif self.name == self._schema.weight:
            keys["number"] = 1 if batch.targets.weight is None else batch.targets.weight
        elif (label := batch.targets.label) is not None:
            if batch.targets.label_names is not None:
                self._set_texts(keys, label, batch.targets.label_names)
            elif self._schema.label_kind == "boolean":
                self._set_texts(keys, label != 0, _BOOLEAN_NAMES)
            else:
                keys["number"] = label
        return keys

    def finish(self) -> tuple[list[str], Array | None]:
        """Return the text of each code, and also its number if the texts are cells of numbers or dates."""
        names = Strings.from_iterable(self._codes)
        texts = [name.decode(errors="replace") for name in self._codes]
        if not self.has_text_cells or not texts:
            return texts, None
        cell_format = self._cell_format or self._infer_cell_format()
        return texts, None if cell_format is None else self._convert_cells(names, cell_format)

    def _read_feature(self, batch: Batch, feature_id: int, keys: Array) -> None:
        features = batch.features
        values = np.full(batch.n_rows, np.nan)
        matches = np.flatnonzero(features.ids == feature_id)
        if not isinstance(features, Dense):
            values[features.row_starts.searchsorted(matches, "right") - 1] = features.values[matches]
        elif len(matches):
            values[:] = features.values[:, matches[0]]
        if (names := features.dictionaries.get(feature_id)) is not None:
            self._set_texts(keys, values, names)
            return
        kind = self._schema.columns[feature_id].kind if self._schema.columns else "number"
        if kind == "number" and self._schema.absent_is_zero:
            values[np.isnan(values)] = 0
        keys["number"] = self._normalize_unit(values, "number" if kind == "category" else kind)

    def _read_array(self, array: Any, keys: Array) -> None:
        if array.null_count == len(array):
            return
        kind = get_kind(array.type)
        if kind == UNSUPPORTED:
            raise InputError(f"Column {self.name!r} holds nested values, so it cannot define segments.")
        if kind in ("category", "boolean"):
            self._set_texts(keys, *arrow.encode_categories(array))
            return
        numbers = self._normalize_unit(arrow.to_floats(array), str(kind))
        keys["number"] = numbers
        is_large = abs(numbers) >= _MAX_EXACT_INTEGER
        if "int" in str(array.type) and is_large.any():  # float64 would merge such ids.
            self._set_texts(keys, *arrow.encode_categories(arrow.mark_null(array, ~is_large)))
            keys["number"][is_large] = np.nan

    def _normalize_unit(self, values: Array, kind: str) -> Array:
        self.kind = "timestamp" if kind == "date" else kind
        return values.astype(np.float64) * SECONDS_PER_DAY if kind == "date" else values

    def _set_texts(self, keys: Array, codes: Array, names: Strings) -> None:
        """Write to `keys` the texts `names[codes]`, where a NaN code is missing."""
        indices = to_indices(codes.astype(np.float64))
        if (cell_format := self._cell_format) is not None:
            keys["number"] = np.append(self._convert_cells(names, cell_format), np.nan)[indices]
            return
        used_indices = np.flatnonzero(np.bincount(indices + 1)[1:])
        texts = take_strings(names, used_indices).tolist()
        marks: set[bytes] = set()
        if self.has_text_cells:
            texts = [text.strip() for text in texts]
            marks = {mark.encode() for mark in get_text_marks(self._options.na_values)}
        table = np.full(len(names) + 1, -1, np.int32)
        with self._lock:
            if self._cell_format is None:
                table[used_indices] = [-1 if text in marks else self._insert_text(text) for text in texts]
                keys["code"] = table[indices]
                if len(self._codes) > MAX_TEXT_COUNT or self._text_bytes > _MAX_TEXT_BYTES:
                    self._cell_format = self._require_cell_format()
                return
        self._set_texts(keys, codes, names)  # Another thread has set the format meanwhile.

    def _insert_text(self, text: bytes) -> int:
        if (code := self._codes.get(text)) is None:
            code = self._codes[text] = len(self._codes)
            self._text_bytes += len(text)
        return code

    def _require_cell_format(self) -> TextColumn:
        if self.has_text_cells and (cell_format := self._infer_cell_format()) is not None:
            return cell_format
        raise InputError(
            f"Column {self.name!r} has over {MAX_TEXT_COUNT:,} distinct texts, or over "
            f"{_MAX_TEXT_BYTES >> 20} MiB of them, as ids and free text do. Choose another column for --by."
        )

    def _infer_cell_format(self) -> TextColumn | None:
        """Return the format of the cells so far, or None unless all are numbers, dates or times."""
        cells = _to_cells(Strings.from_iterable(self._codes))
        # Codes with leading zeros, and integers beyond float64, would lose their spelling.
        if arrow.match_pattern(cells, r"0\d+|-?\d{16,}").any():
            return None
        try:
            cell_format = infer_column(cells, None, TextFormat(), self._options)
        except CellError:
            return None
        return None if cell_format is None or cell_format.kind in ("category", "boolean") else cell_format

    def _convert_cells(self, names: Strings, cell_format: TextColumn) -> Array:
        try:
            values = convert_column(_to_cells(names), cell_format, self._options.na_values)
        except CellError as error:
            raise InputError(f"In column {self.name!r}, {error}") from None
        if values.null_count == len(values):
            return np.full(len(values), np.nan)
        return self._normalize_unit(arrow.to_floats(values), str(get_kind(values.type)))


def _to_cells(names: Strings) -> Any:
    return arrow.from_strings(names).view("large_string").cast("string")


def find_feature_id(schema: Schema, name: str) -> int | None:
    """Return the id of the feature `name`, such as "f3" if features have no names, or None."""
    if schema.columns is not None:
        return next((index for index, column in enumerate(schema.columns) if column.name == name), None)
    digits = name[1:]
    return int(digits) if name.startswith("f") and digits.isdecimal() and int(digits) < 2**64 else None
