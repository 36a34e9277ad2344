"""Arrow arrays as numbers and categories.

`pa.array`, `pa.scalar` and `to_numpy` import pandas where it is installed, so these go through buffers.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from ooc_boost.data.batch import Strings
from ooc_boost.data.strings import encode_strings
from ooc_boost.kernels.jit import Array

# Arrow's default allocator, mimalloc, retains tens of MiB of freed memory for each thread.
POOL = pa.system_memory_pool()
SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def release_pages() -> None:
    """Release this thread's freed memory. Arrow always allocates Parquet pages from the default pool."""
    if (pool := pa.default_memory_pool()).backend_name == "mimalloc":
        pool.release_unused()


def compute(function: str, *arrays: Any, **options: Any) -> Any:
    """Call the pyarrow.compute `function`. That module is slow to import, and numbers do not need it."""
    return getattr(pc, function)(*arrays, **options, memory_pool=POOL)


def from_numpy(values: Array, valid: Array | None = None) -> Any:
    bitmap = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_strings(strings: Strings) -> Any:
    buffers = [None, pa.py_buffer(strings.offsets), pa.py_buffer(strings.data)]
    return pa.Array.from_buffers(pa.large_binary(), len(strings), buffers)


def from_texts(texts: Iterable[str]) -> Any:
    return from_strings(Strings.from_iterable(text.encode(errors="replace") for text in texts)).view(
        pa.large_string()
    )


def _get_string_buffers(array: Any) -> tuple[Array, Array]:
    """Return the offsets and bytes of a string or binary array."""
    _, offsets, data = array.buffers()
    dtype = np.dtype(np.int64 if "large" in str(array.type) else np.int32)
    bounds = np.frombuffer(offsets or bytes(8), dtype, len(array) + 1, array.offset * dtype.itemsize)
    return bounds, np.frombuffer(data or b"", np.uint8)


def to_strings(array: Any) -> Strings:
    offsets, data = _get_string_buffers(array)
    return Strings(np.subtract(offsets, offsets[0], dtype=np.int64), data[offsets[0] : offsets[-1]])


def find_blank_starts(array: Any) -> Array:
    """Return whether each string is empty or starts with a space or a control character."""
    offsets, data = _get_string_buffers(array)
    is_empty: Array = offsets[1:] == offsets[:-1]
    return is_empty | (data.take(offsets[:-1], mode="clip") <= ord(" ")) if len(data) else is_empty


def mark_null(array: Any, is_null: Array) -> Any:
    return array.take(from_numpy(np.arange(len(array)), ~is_null)) if is_null.any() else array


def match_pattern(array: Any, pattern: str) -> Array:
    """Return whether each whole string matches the RE2 `pattern`."""
    return to_booleans(compute("match_substring_regex", array, pattern=f"^(?:{pattern})$"))


def replace_pattern(array: Any, pattern: str, replacement: str) -> Any:
    return compute("replace_substring_regex", array, pattern=pattern, replacement=replacement)


def extract_pattern(array: Any, pattern: str) -> dict[str, Any]:
    """Return the named groups of `pattern`, with null where the whole string does not match."""
    groups = compute("extract_regex", array, pattern=f"^(?:{pattern})$")
    return dict(zip(groups.type.names, groups.flatten(), strict=True))


def join_texts(*arrays: Any) -> Any:
    separators = from_strings(Strings(np.zeros(len(arrays[0]) + 1, np.int64), np.empty(0, np.uint8)))
    return compute("binary_join_element_wise", *arrays, separators.cast(arrays[0].type))


def strip_zero_decimals(names: Strings) -> Strings:
    """Return `names` with 7.0 as 7, or the same object if none has a point."""
    if not (names.data == ord(".")).any():
        return names
    return to_strings(replace_pattern(from_strings(names), r"^(-?[0-9]+)\.0+$", r"\1"))


def contains_dictionary(data_type: Any) -> bool:
    if isinstance(data_type, pa.BaseExtensionType):
        return contains_dictionary(data_type.storage_type)
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_dictionary(data_type) or any(map(contains_dictionary, children))


def decode_dictionary(array: Any) -> Any:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def decode_dictionaries(batch: Any) -> Any:
    return pa.RecordBatch.from_arrays(list(map(decode_dictionary, batch.columns)), batch.schema.names)


def _widen_indices(data_type: Any) -> Any:
    """Return `data_type` with 32-bit indices in its dictionaries, so that any two can be unified."""
    if pa.types.is_dictionary(data_type):
        return pa.dictionary(pa.int32(), data_type.value_type)
    if not contains_dictionary(data_type):
        return data_type
    if pa.types.is_struct(data_type):
        return pa.struct([field.with_type(_widen_indices(field.type)) for field in data_type])
    is_list = hasattr(data_type, "value_field")
    return pa.large_list(_widen_indices(data_type.value_type)) if is_list else data_type


def to_single_batch(table: Any) -> Any:
    """Return all rows of `table` as one record batch, or raise `pa.ArrowInvalid` if they do not fit."""
    batches = table.to_batches()
    if len(batches) == 1:
        return batches[0]
    if not batches:
        columns = [pa.nulls(0, field.type) for field in table.schema]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)
    if any(map(contains_dictionary, table.schema.types)):
        schema = pa.schema([field.with_type(_widen_indices(field.type)) for field in table.schema])
        batches = [batch.cast(schema) for batch in batches]
    return pa.concat_batches(batches, POOL)


def compute_row_bytes(array: Any) -> Array | float:
    """Return each row's decoded size for text, and the mean for other types."""
    if pa.types.is_dictionary(array.type) and len(array.dictionary):
        sizes = compute_row_bytes(array.dictionary)
        return sizes if isinstance(sizes, float) else sizes.take(to_integers(array.indices), mode="clip")
    if not is_text(array.type) or pa.types.is_fixed_size_binary(array.type):
        return float(array.nbytes / max(len(array), 1))
    if "view" in str(array.type):  # Each view starts with its 32-bit length.
        views = np.frombuffer(array.buffers()[1] or b"", np.int32, 4 * len(array), 16 * array.offset)
        return np.asarray(views[::4] * get_validity(array))
    return np.diff(_get_string_buffers(array)[0])


def split_by_bytes(
    columns: Iterable[Any], row_count: int, max_rows: int, max_bytes: int
) -> Iterator[tuple[int, int]]:
    """Yield ranges of up to `max_rows` rows that decode to at most `max_bytes`, or of one row."""
    row_bytes = np.zeros(row_count)
    for column in columns:
        row_bytes += compute_row_bytes(column)
    ends = row_bytes.cumsum()
    start = 0
    while start < row_count:
        max_stop = int(ends.searchsorted(ends[start] - row_bytes[start] + max_bytes, "right"))
        stop = max(start + 1, min(start + max_rows, max_stop))
        yield start, stop
        start = stop


def get_index_columns(arrow_schema: Any) -> set[str]:
    """Return the names of the columns in which pandas or Dask saved a frame's index."""
    described = (arrow_schema.pandas_metadata or {}).get("index_columns", [])
    return {name for name in described if isinstance(name, str)} | {
        "__index_level_0__",
        "__null_dask_index__",
    }


def get_categorical_columns(arrow_schema: Any) -> set[str]:
    """Return the columns that were categorical in pandas. Parquet keeps that type only for text."""
    columns = (arrow_schema.pandas_metadata or {}).get("columns", [])
    return {column.get("field_name") for column in columns if column.get("pandas_type") == "categorical"}


def is_interval(data_type: Any) -> bool:
    """Return whether this is the type of the bins that `pandas.cut` produces."""
    return getattr(data_type, "extension_name", None) == "pandas.interval"


def is_plain(data_type: Any) -> bool:
    """Return whether `to_matrix` accepts this type."""
    return bool(
        pa.types.is_integer(data_type) or pa.types.is_float32(data_type) or pa.types.is_float64(data_type)
    )


def is_text(data_type: Any) -> bool:
    return "string" in (name := str(data_type).partition("<")[0]) or "binary" in name


def to_matrix(batch: Any) -> Array:
    """Return columns of one numeric type as a column-major array of floats, with NaN for null."""
    if batch.num_rows == 0:
        return np.empty((0, batch.num_columns), np.float32)
    return np.asarray(batch.to_tensor(null_to_nan=True, row_major=False, memory_pool=POOL))


def get_value_buffer(array: Any, dtype: Any) -> Array:
    """Return a view of a fixed-width array's values. The values of nulls are undefined."""
    return np.frombuffer(
        array.buffers()[1] or b"", dtype, len(array), array.offset * np.dtype(dtype).itemsize
    )


def _unpack_bits(array: Any, buffer: int) -> Array:
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[array.offset // 8 :]
    n_skipped = array.offset % 8
    return np.unpackbits(packed, count=n_skipped + len(array), bitorder="little")[n_skipped:].view(np.bool_)


def get_validity(array: Any) -> Array:
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _unpack_bits(array, 0)


def to_booleans(array: Any) -> Array:
    """Return a boolean array, with False for null."""
    return np.asarray(_unpack_bits(array, 1) & get_validity(array))


def to_floats(array: Any) -> Array:
    """Return float32 or float64, possibly read-only, with NaN for null. Dates are days, and times seconds."""
    data_type = array.type
    if pa.types.is_floating(data_type):
        values = get_value_buffer(array, f"f{data_type.byte_width}")
        values = values.astype(np.float32) if values.itemsize == 2 else values
        return np.where(get_validity(array), values, np.float32(np.nan)) if array.null_count else values
    if is_plain(data_type):
        return to_matrix(pa.RecordBatch.from_arrays([array], ["x"]))[:, 0]
    if pa.types.is_boolean(data_type):
        return np.where(get_validity(array), _unpack_bits(array, 1), np.float32(np.nan))
    if pa.types.is_decimal(data_type):
        return to_floats(compute("cast", array, target_type=pa.float64(), safe=False))
    ticks = array.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
    if pa.types.is_date(data_type):
        return to_floats(ticks) / (1 if data_type.bit_width == 32 else 1000 * SECONDS_PER_DAY)
    # Splitting first gives one instant the same float in every unit.
    per_second = _TICKS_PER_SECOND[data_type.unit]
    counts = get_value_buffer(ticks, f"i{data_type.bit_width // 8}")
    whole = counts // per_second
    seconds: Array = whole + (counts - whole * per_second) / per_second
    if array.null_count:
        seconds[~get_validity(array)] = np.nan
    return seconds


def to_integers(array: Any) -> Array:
    sign = "i" if pa.types.is_signed_integer(array.type) else "u"
    return get_value_buffer(array, f"{sign}{array.type.bit_width // 8}")


def encode_categories(array: Any) -> tuple[Array, Strings]:
    """Return each value's index among the distinct names in use, or NaN if missing, and those names."""
    if is_plain(array.type):
        array = compute("dictionary_encode", array)
    if pa.types.is_dictionary(array.type):
        items, texts = to_integers(array.indices).astype(np.int32), _as_text(array.dictionary)
        if array.indices.null_count:
            items[~get_validity(array.indices)] = -1
        if len(items) and not -1 <= items.min() <= items.max() < len(texts):
            raise pa.ArrowInvalid("a code lies outside its dictionary")
        if texts.null_count:
            items[~get_validity(texts)[items]] = -1
    else:
        items, texts = np.arange(len(array), dtype=np.int32), _as_text(array)
        if texts.null_count:
            items[~get_validity(texts)] = -1
    return encode_strings(*_get_string_buffers(texts), items)


def _as_text(values: Any) -> Any:
    """Return the category names, in which the numbers 7 and 7.0 are both "7"."""
    data_type = values.type
    if is_interval(data_type):
        opening = "[" if data_type.closed in ("left", "both") else "("
        closing = "]" if data_type.closed in ("right", "both") else ")"
        bounds = (bound or {} for bound in values.storage.to_pylist())
        texts = from_texts(f"{opening}{bound.get('left')}, {bound.get('right')}{closing}" for bound in bounds)
        return mark_null(texts, ~get_validity(values))
    if isinstance(data_type, pa.BaseExtensionType):
        return _as_text(values.storage)
    if pa.types.is_floating(data_type):
        floats = to_floats(values)
        whole = (floats == np.floor(floats)) & (np.abs(floats) < 2.0**63)
        integral = from_numpy(np.where(whole, floats, 0).astype(np.int64), whole).cast(pa.string())
        return compute("coalesce", integral, from_numpy(floats, ~np.isnan(floats)).cast(pa.string()))
    if not is_text(data_type):
        return compute("cast", values, target_type=pa.string())
    if "view" in str(data_type) or pa.types.is_fixed_size_binary(data_type):
        return compute("cast", values, target_type=pa.large_binary())
    return values
