"""Generated tables. Hypothesis draws a short description, and numpy fills in the values from a seed."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

NUMBER_TYPES = ("float32", "float64", "int8", "int32", "int64", "uint16", "large_int", "money")
TEXT_TYPES = ("short_text", "awkward_text", "long_text", "clustered_text", "many_texts")
FLAT_TYPES = (
    *NUMBER_TYPES,
    *TEXT_TYPES,
    "bool",
    "date",
    "timestamp",
    "timestamp_utc",
    "time",
    "decimal",
    "null",
)
ALL_TYPES = (*FLAT_TYPES, "float16", "duration", "binary", "dictionary", "struct", "list")
_AWKWARD_TEXTS = [
    "a,b",
    'say "hi"',
    "two\nlines",
    "é;ü",
    "tab\there",
    '12" pipe',
    "C:\\dir",
    "日本",
    "=1+1",
    "x|y",
]
_LIST_WIDTH = 5


@dataclass(frozen=True)
class Scale:
    row_counts: st.SearchStrategy
    max_cells: int
    max_text_bytes: int
    text_lengths: tuple[int, ...]


SMALL = Scale(st.integers(1, 700) | st.sampled_from([255, 256, 257, 5000]), 30_000, 2 << 20, (70, 500, 5000))
REAL = Scale(
    st.integers(20_000, 400_000) | st.sampled_from([32_769, 65_536, 65_537, 131_073, 1_100_000]),
    10_000_000,
    600 << 20,
    (500, 2000, 5000, 40_000),
)


@dataclass(frozen=True)
class ColumnGroup:
    type: str
    count: int
    null_fraction: float
    distinct_count: int
    text_length: int


@dataclass(frozen=True)
class TableSpec:
    row_count: int
    groups: tuple[ColumnGroup, ...]
    seed: int


@st.composite
def draw_table_spec(draw, scale, types, *, is_text):
    """Text files get a smaller share of the scale's limits, since other tools write them slowly."""
    divisor = 4 if is_text else 1
    groups = []
    for _ in range(draw(st.integers(1, 5))):
        data_type = draw(st.sampled_from(types))
        counts = [1, 1, 1, 2, 7, 8, 29, 61] + [400, 3000] * (data_type in NUMBER_TYPES and not groups)
        group = ColumnGroup(
            data_type,
            draw(st.sampled_from(counts[:6] if data_type in ("long_text", "clustered_text") else counts)),
            draw(st.sampled_from([0, 0, 0.05, 0.5, 0.99])),
            draw(st.sampled_from([1, 3, 40, 400, 2000])),
            draw(st.sampled_from(scale.text_lengths)),
        )
        groups.append(group)
    column_count = sum(group.count * (_LIST_WIDTH if group.type == "list" else 1) for group in groups)
    text_bytes = sum(
        group.count * group.text_length * {"long_text": 1, "clustered_text": 0.1}.get(group.type, 0)
        for group in groups
    )
    row_count = min(
        draw(scale.row_counts),
        scale.max_cells // divisor // column_count,
        scale.max_text_bytes // divisor // (text_bytes + 1),
    )
    return TableSpec(max(1, int(row_count)), tuple(groups), draw(st.integers(0, 2**30)))


def build_features(spec):
    random = np.random.default_rng(spec.seed)
    columns = {}
    for group in spec.groups:
        for _ in range(group.count):
            array = _build_column(group, spec.row_count, random)
            if group.null_fraction and group.type != "null":
                is_null = random.random(spec.row_count) < group.null_fraction
                array = array.take(pa.array(np.arange(spec.row_count), mask=is_null))
            columns[f"{group.type}_{len(columns)}"] = array
    return pa.table(columns)


def _build_column(group, row_count, random):
    integers = random.integers(0, group.distinct_count, row_count)
    seconds = 1_600_000_000 + random.integers(0, 10**8, row_count)

    def choose(texts, indices=integers):
        return pa.array(texts, pa.large_string()).take(indices % len(texts))

    def build_long_texts():
        return [
            f"t{index}_".ljust(group.text_length, "x")
            for index in range(min(group.distinct_count, row_count))
        ]

    match group.type:
        case "float16" | "float32" | "float64":
            return pa.array(random.normal(size=row_count).astype(group.type))
        case "int8" | "int32" | "int64" | "uint16":
            return pa.array(integers.astype(group.type))
        case "large_int":
            return pa.array(20_180_101 + integers)
        case "money":
            return pa.array(random.integers(-(10**6), 10**8, row_count) / 100)
        case "decimal":
            return pa.array(
                [Decimal(index) / 4 for index in range(group.distinct_count)], pa.decimal128(12, 2)
            ).take(integers)
        case "bool":
            return pa.array(integers % 2 == 0)
        case "date":
            return pa.array((seconds // 86_400).astype(np.int32), pa.date32())
        case "timestamp" | "timestamp_utc":
            return pa.array(
                seconds * 10**6, pa.timestamp("us", "UTC" if group.type == "timestamp_utc" else None)
            )
        case "time":
            return pa.array(seconds % 86_400 * 10**6, pa.time64("us"))
        case "duration":
            return pa.array(integers * 1500, pa.duration("us"))
        case "null":
            return pa.nulls(row_count, pa.float64())
        case "short_text" | "binary" | "dictionary":
            texts = choose([f"name{index}" for index in range(group.distinct_count)])
            return {"binary": texts.cast(pa.large_binary()), "dictionary": texts.dictionary_encode()}.get(
                group.type, texts
            )
        case "awkward_text":
            return choose(_AWKWARD_TEXTS)
        case "many_texts":
            indices = random.integers(0, row_count // 3 + 1, row_count)
            return choose([f"user{index}" for index in range(row_count // 3 + 1)], indices)
        case "long_text":
            return choose(build_long_texts())
        case "clustered_text":  # The last tenth of the rows have long values.
            is_long = np.arange(row_count) >= 0.9 * row_count
            texts = build_long_texts()
            return choose(["short", *texts], is_long * (1 + integers % len(texts)))
        case "struct":
            return pa.StructArray.from_arrays(
                [pa.array(random.random(row_count)), choose(["p", "q"])], ["a", "b"]
            )
        case "list":
            offsets = pa.array(np.arange(row_count + 1) * _LIST_WIDTH, pa.int32())
            return pa.ListArray.from_arrays(
                offsets, pa.array(random.random(row_count * _LIST_WIDTH, np.float32))
            )


def build_targets(objective, row_count, seed):
    """Return the label `y`, and the query ids `qid` for ranking."""
    random = np.random.default_rng(seed + 1)
    classes = random.permutation(row_count)
    if objective.startswith("rank"):
        return {"y": classes % 4, "qid": np.arange(row_count) // 7 * 7919 % 1_000_003}
    if objective in ("binary:logistic", "reg:logistic"):
        return {"y": classes % 2}
    if objective.startswith("multi") or objective == "count:poisson":
        return {"y": classes % 3}
    return {"y": random.integers(1, 1000, row_count) / 8}
