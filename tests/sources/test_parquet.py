import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest

from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.sources import list_files
from tests.sources.reading import (
    MIB,
    get_error_message,
    open_test_source,
    read,
    read_source,
    write_parquet_file,
    write_text_file,
)

NOON = dt.datetime(2024, 1, 2, 12, 0, 0, 250_000)
NOON_SECONDS = 1_704_196_800.25


@pytest.mark.parametrize(
    ("value", "data_type", "kind", "expected"),
    [
        (-3, pa.int8(), "number", -3),
        (16_777_217, pa.int32(), "number", 16_777_217),
        (20_180_131, pa.int64(), "number", 20_180_131),
        (2**63 + 2048, pa.uint64(), "number", 2**63 + 2048),
        (1.5, pa.float16(), "number", 1.5),
        (-np.inf, pa.float32(), "number", -np.inf),
        (np.nan, pa.float64(), "number", None),
        (0.1, pa.float64(), "number", float(np.float32(0.1))),
        (1e300, pa.float64(), "number", 1e300),
        (True, pa.bool_(), "number", 1),
        (Decimal("123456789.25"), pa.decimal128(20, 2), "number", 123456789.25),
        (NOON.date(), pa.date32(), "date", 19_724),
        (NOON, pa.timestamp("ms"), "timestamp", NOON_SECONDS),
        (NOON, pa.timestamp("ns", "UTC"), "timestamp", NOON_SECONDS),
        (NOON.time(), pa.time64("us"), "time", 43_200.25),
        (dt.timedelta(seconds=-1.5), pa.duration("us"), "duration", -1.5),
        ("é", pa.string(), "category", "é"),
        ("", pa.large_string(), "category", ""),
        ("a long category's name", pa.string_view(), "category", "a long category's name"),
        (b"ab", pa.binary(2), "category", "ab"),
        ("a", pa.dictionary(pa.int8(), pa.string()), "category", "a"),
        (None, pa.null(), "number", None),
    ],
)
def test_each_type_gives_its_true_value(tmp_path, value, data_type, kind, expected):
    table = pa.table({"x": pa.array([value, None, value], data_type), "y": [0, 1, 2]})
    for data, skipped in ((write_parquet_file(tmp_path, table), 0), (table.slice(1), 1)):
        result = read(data, label="y")
        assert result.kinds == {"x": kind}
        assert result.columns == {"x": [expected, None, expected][skipped:]}


def test_values_are_float32_unless_one_needs_more(tmp_path):
    narrow = read(write_parquet_file(tmp_path, {"a": [0.1, 2.0**40], "b": [1, 2], "y": [0, 1]}), label="y")
    assert narrow.matrix.dtype == np.float32
    assert narrow.source_batches[0].batch.features.values.flags.f_contiguous


def test_categories_match_by_value(tmp_path):
    write_parquet_file(
        tmp_path, {"c": pa.array(["b", "a", "b"]).dictionary_encode(), "n": [7, 8, 7], "y": [0] * 3}, "1.pq"
    )
    write_parquet_file(tmp_path, {"c": ["z", "b"], "n": [7.0, 2.5], "y": [0, 1]}, "2.pq", row_group_size=1)
    write_parquet_file(tmp_path, {"c": ["a", None], "n": ["7.0", "007"], "y": [0, 1]}, "3.pq")
    assert read(tmp_path, label="y", categorical=("n",)).columns == {
        "c": ["b", "a", "b", "z", "b", "a", None],
        "n": ["7", "8", "7", "7", "2.5", "7.0", "007"],
    }
    assert "numbers in" in get_error_message(tmp_path, label="y")


def test_free_text_is_refused_early_and_click_logs_are_not(tmp_path):
    random, n_rows = np.random.default_rng(0), 70_000
    notes = [f"note {row}" if row % 50 else "ok" for row in range(n_rows)]
    clicks = pa.array(random.integers(0, 10**7, n_rows)).cast(pa.string())
    path = write_parquet_file(tmp_path, {"note": notes, "user": clicks, "y": np.zeros(n_rows)}, "0.parquet")
    for part in range(1, 300):
        (tmp_path / f"{part}.parquet").hardlink_to(path)
    with ThreadPool(2) as workers:
        source_batches = open_test_source(tmp_path, label="y").read_batches(workers, 256 * MIB, tmp_path)
        with pytest.raises(ValueError, match=r"column 'note', as in ids.*--ignore"):
            next(source_batches)
        source_batches = open_test_source(tmp_path, label="y", ignore=("note",)).read_batches(
            workers, 256 * MIB, tmp_path
        )
        assert [next(source_batches).file for _ in range(3)] == [0, 0, 1]
        source_batches.close()
    assert read(path, label="y", categorical=("note", "user")).columns["note"] == notes


def test_structs_and_even_lists_are_flattened(tmp_path):
    columns = {
        "s": [{"a": 1, "t": {"b": "x"}}, None],
        "v": [None, [1.0, 2.0]],
        "w": pa.array([[3, None], [5, 6]], pa.list_(pa.int8(), 2)),
        "y": [0, 1],
    }
    expected = {"s.a": [1, None], "s.t.b": ["x", None], "v.0": [None, 1], "v.1": [None, 2], "w.0": [3, 5]}
    expected["w.1"] = [None, 6]
    result = read(write_parquet_file(tmp_path, columns), label="y", keep=("s.a", "v"))
    assert result.columns == expected
    assert result.source_batches[0].kept.to_pydict() == {"s.a": [1, None], "v": [None, [1.0, 2.0]]}
    longer = write_parquet_file(tmp_path, columns | {"v": [None, [1.0, 2.0, 3.0]]})
    assert "a whole list" in get_error_message(longer, label="y", ignore=("w.1",))
    assert "row 2, column 'v'" in get_error_message(longer, schema=result.schema)


@pytest.mark.parametrize(
    "column", [[[1], [1, 2]], pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8()))]
)
def test_other_nested_columns_name_the_hint(tmp_path, column):
    path = write_parquet_file(tmp_path, {"n": column, "x": [1, 2], "y": [0, 1]})
    assert "--ignore n" in get_error_message(path, label="y")
    assert read(path, label="y", ignore=("n",)).columns == {"x": [1, 2]}


def test_a_partitioned_directory(tmp_path):
    root = tmp_path / "run=1"
    for key, city in (("10", "S%C3%A3o"), ("2", "Oslo"), ("__HIVE_DEFAULT_PARTITION__", "Oslo")):
        frame = pd.DataFrame({"x": [len(key)], "y": [1]}, index=pd.Index(["r"], name="id"))
        write_parquet_file(root, pa.table(frame), f"k={key}/city={city}/part-0.parquet")
    write_parquet_file(root, pa.table(frame).slice(0, 0), "k=2/city=Oslo/part-1.parquet")
    for litter in ("_SUCCESS", ".part-0.parquet.crc", "a.crc", "_temporary/0.parquet", "README.md"):
        write_text_file(root, "litter", litter)
    write_text_file(root, "", "k=2/city=Oslo/part-2.parquet")
    expected = {"x": [1, 2, 26], "k": [2, 10, None], "city": ["Oslo", "São", "Oslo"]}
    result = read(root, label="y")
    assert result.columns == read(f"{root}/**/*.parquet", label="y").columns == expected
    assert list_files(root, None) == result.source.files
    one = read(root / "k=10", schema=result.schema, keep=("k", "id"))
    assert one.columns == {"x": [2], "k": [10], "city": ["São"]}
    assert one.source_batches[0].kept.to_pydict() == {"k": ["10"], "id": ["r"]}


def test_columns_are_matched_by_name(tmp_path):
    write_parquet_file(tmp_path, {"a": [1], "c": pa.array([None], pa.int32()), "y": [0]}, "1.parquet")
    write_parquet_file(tmp_path, {"y": [1], "b": [True], "c": ["u"], "a": [1.5]}, "2.parquet")
    write_parquet_file(tmp_path, {"y": [1], "a": [None], "c": [np.nan]}, "3.parquet")
    result = read(tmp_path, label="y", keep=("a",))
    assert result.columns == {"a": [1, 1.5, None], "c": [None, "u", None], "b": [None, 1, None]}
    assert {source_batch.kept.schema.types[0] for source_batch in result.source_batches} == {pa.float64()}


def test_reading_under_a_schema(tmp_path):
    training = {"a": [1], "t": [NOON], "o": [0.5], "w": [2], "y": [0]}
    schema = read(write_parquet_file(tmp_path, training), label="y", offset="o", weight="w").schema
    path = write_parquet_file(tmp_path, {"extra": [[[1], []]], "t": [NOON.date()], "o": [0.25], "a": [4]})
    result = read(path, schema=schema, with_targets=False)
    assert (result.columns, result.get_target("offset")) == ({"a": [4], "t": [19_724 * 86_400]}, [0.25])
    assert read(path, schema=schema, with_targets=False, columns=[0]).columns == {"a": [4]}
    assert "no column 'y'" in get_error_message(path, schema=schema)
    lacking = write_parquet_file(tmp_path, {"a": [4], "o": [0]})
    assert "no column 't'" in get_error_message(lacking, schema=schema, with_targets=False, columns=[0])
    assert "column 'a': it holds text" in get_error_message(
        write_parquet_file(tmp_path, training | {"a": ["1"]}), schema=schema
    )
    assert "must hold timestamps" in get_error_message(
        write_parquet_file(tmp_path, training | {"t": [5]}), schema=schema
    )


def test_extending_a_schema(tmp_path):
    schema = read(write_parquet_file(tmp_path, {"a": [1], "b": ["x"], "y": [0]}), label="y").schema
    result = read(write_parquet_file(tmp_path, {"c": ["n"], "a": [2], "y": [1]}), schema=schema, extend=True)
    assert list(result.columns.items()) == [("a", [2]), ("b", [None]), ("c", ["n"])]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": [1, None]}, "row 2, column 'y': the label is missing"),
        ({"y": [1, np.inf]}, "--drop-unlabelled"),
        ({"y": ["a", None]}, "--drop-unlabelled"),
        ({"w": [1, -1]}, "row 2, column 'w': the weight is -1"),
        ({"w": [1, 1e39]}, "the weight is inf"),
        ({"w": ["a", "b"]}, "cannot be the weight"),
        ({"o": [1, None]}, "the offset is missing"),
        ({"q": [1, None]}, "the query id is missing"),
    ],
)
def test_faulty_targets(tmp_path, change, cause):
    path = write_parquet_file(tmp_path, dict.fromkeys("xywoq", (1, 1)) | change, row_group_size=1)
    assert cause in get_error_message(path, label="y", weight="w", offset="o", group="q")


def test_unlabelled_rows_are_dropped_with_all_their_columns(tmp_path):
    path = write_parquet_file(
        tmp_path, {"x": [1, 2, 3], "w": [None, 1, 2], "q": [None, 4, 4], "y": [None, "b", "a"]}
    )
    result = read(path, label="y", weight="w", group="q", drop_unlabelled=True, keep=("x",))
    assert (result.labels, result.columns, result.source.dropped_rows) == (["b", "a"], {"x": [2, 3]}, 1)
    assert result.source_batches[0].kept.to_pydict() == {"x": [2, 3]}
    assert result.source.locate(0, 1) == f"{path}, row 3"
    assert read(path, label="y", drop_unlabelled=True, start=(0, 1)).labels == ["a"]


def test_unusable_files_get_clear_errors(tmp_path):
    path = write_parquet_file(tmp_path, {"x": [1], "label": [0]})
    assert "--label" in get_error_message(path)
    assert "Did you mean 'label'" in get_error_message(path, label="lable")
    assert "--ignore names" in get_error_message(path, label="label", ignore=("z",))
    assert "no feature column" in get_error_message(path, label="label", ignore=("x",))
    assert "No file or directory" in get_error_message(tmp_path / "*.csv")
    assert "is empty" in get_error_message(write_text_file(tmp_path, "", "empty.parquet"), label="y")
    assert "is empty" in get_error_message(tmp_path / "empty.parquet", label="y", format="parquet")
    assert "as Parquet" in get_error_message(
        write_text_file(tmp_path, path.read_bytes()[:-9], "cut.parquet"), label="y"
    )
    write_text_file(tmp_path, "x,y\n1,2\n", "other.csv")
    assert "differ in format" in get_error_message(tmp_path, label="y")
    write_text_file(tmp_path, "{}", "_delta_log/0.json")
    assert "Delta table" in get_error_message(tmp_path, label="y")


@pytest.fixture(scope="module")
def mixed_table():
    random, n_rows = np.random.default_rng(0), 100_000
    columns = {f"x{column}": random.random(n_rows, np.float32) for column in range(12)}
    columns |= {
        f"i{column}": pa.array(random.integers(0, 2**40, n_rows), mask=random.random(n_rows) < 0.1)
        for column in range(4)
    }
    codes = pa.array(random.integers(0, 30_000, n_rows)).cast(pa.string())
    few = pa.array(random.integers(0, 9, n_rows)).cast(pa.string())
    return pa.table(
        columns | {"text": codes, "coded": codes.dictionary_encode(), "few": few, "y": np.arange(n_rows)}
    )


@pytest.mark.parametrize(
    ("group_rows", "memory", "threads", "spills"),
    [(100_000, 1024, 4, False), (70_000, 1, 4, True), (100_000, 60, 2, True), (500, 1, 1, False)],
)
def test_every_way_through_row_groups_gives_the_same_rows(
    tmp_path, monkeypatch, mixed_table, group_rows, memory, threads, spills
):
    writes = []
    allocate = ScratchFile.allocate
    monkeypatch.setattr(ScratchFile, "allocate", lambda *arguments: writes.append(1) or allocate(*arguments))
    source = open_test_source(write_parquet_file(tmp_path, mixed_table, row_group_size=group_rows), label="y")
    result = read_source(source, memory * MIB, threads)
    assert result.columns == mixed_table.drop_columns("y").to_pydict()
    assert result.labels == list(range(100_000))
    assert bool(writes) == spills
    assert read_source(source, memory * MIB, threads, (0, 91_234)).labels == list(range(91_234, 100_000))


def test_many_files_keep_few_open(tmp_path):
    first = write_parquet_file(tmp_path, {"x": [1], "y": [0]}, "0.parquet")
    for part in range(1, 1000):
        (tmp_path / f"{part}.parquet").hardlink_to(first)
    process = psutil.Process()
    before = process.num_fds()
    with ThreadPool(2) as workers:
        counts = [
            process.num_fds()
            for _ in open_test_source(tmp_path, label="y").read_batches(workers, 64 * MIB, tmp_path)
        ]
    assert len(counts) == 1000
    assert max(counts) < before + 8


_MEASURE = """
import ctypes, re, sys
from pathlib import Path
from ooc_boost.params import InputOptions
from ooc_boost.sources import open_source
from ooc_boost.runtime.thread_pool import ThreadPool

def status(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) << 10

def count_rows(path):
    source = open_source(path, InputOptions(label="x0"))
    with ThreadPool(16) as workers:
        return sum(item.batch.n_rows for item in source.read_batches(workers, 64 << 20, Path(path).parent))

count_rows(sys.argv[1])
ctypes.CDLL(None).malloc_trim(0)
before = status("VmRSS")
Path("/proc/self/clear_refs").write_text("5")
print(count_rows(sys.argv[2]), status("VmHWM") - before, "pandas" in sys.modules)
"""


@pytest.mark.parametrize(("n_rows", "n_columns"), [(1_000_000, 28), (15_000, 2_000)])
def test_memory_holds_on_one_huge_row_group(tmp_path, n_rows, n_columns):
    values = pa.array(np.random.default_rng(0).random(n_rows, np.float32))
    paths = [
        write_parquet_file(
            tmp_path,
            {f"x{column}": rows for column in range(width)},
            name,
            use_dictionary=False,
            compression="none",
        )
        for name, rows, width in (("warm.pq", values[:15_000], 100), ("large.pq", values, n_columns))
    ]
    run = subprocess.run([sys.executable, "-c", _MEASURE, *paths], capture_output=True, text=True, check=True)
    n_read, growth, imported_pandas = run.stdout.split()
    assert (int(n_read), imported_pandas) == (n_rows, "False")
    assert int(growth) < 64 * MIB
