"""Rare layouts and cells in text files."""

import gzip
import lzma
import os
from pathlib import Path

import pytest

from ooc_boost.errors import InputError
from ooc_boost.sources import text
from tests.sources.reading import (
    get_error_message,
    open_test_source,
    read,
    write_parquet_file,
    write_text_file,
)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x,y,\n1,0\n2,1\n", {}, {"x": [1, 2]}),
        ("x,y\n1,0\n# the end\n", {}, {"x": [1]}),
        ("n,x,y\n1,5,0\n2,6,1\nTotal,99,1\n", {}, {"n": [1, 2], "x": [5, 6]}),
        ("c,y\nTotal,1\nShell,2\nTotal,3\n", {}, {"c": ["Total", "Shell", "Total"]}),
        ("Title\n# note\n1,0\n2,1\n", {"no_header": True, "label": "f1"}, {"f0": [1, 2]}),
        ("x,y\n7,0\n", {"categorical": ("y",)}, {"x": [7]}),
        ("x,d,y\n" + f"1,{'a' * 300_000},0\n" * 3 + ",b,1", {"ignore": ("d",)}, {"x": [1, 1, 1, None]}),
    ],
    ids=range(7),
)
def test_rare_layouts(tmp_path, content, options, expected):
    path, options = write_text_file(tmp_path, content, "data.txt"), {"label": "y", **options}
    assert read(path, **options).columns == expected


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ('"x,y\n1,2\n', {}, "the header never ends"),
        ("x" * (18 << 20), {}, "the limit of 16 MiB"),
        ("a," * 1_200_000 + "y\n", {}, "at least"),
        ("x,y\n" + "1" * (18 << 20), {}, "the row is longer"),
        ("x,y\n1,2\n", {"delimiter": "ab"}, "one ASCII character"),
        ("é,y\n1,2\n".encode("cp1252"), {}, "line 1: the text is not UTF-8"),
        ("x,y\n1,2\n", {"encoding": "klingon"}, "is unknown"),
        ("é,y\n1,2\n", {"encoding": "ascii"}, "is not in ascii"),
        (b"PK\x03\x04", {}, "workbook"),
        (b"x\0y", {}, "not UTF-8 text"),
        (gzip.compress(b"x,y\n1,2\n")[:-9], {}, "cut short"),
        ("x,y\n2024-01-01,0\n2024-01-02,0\nsoon,1\n", {}, "'soon' is not a date"),
        ("x,y\n1,0\n2,3,4\nTotal,9\n", {}, "line 3: the row has 3 cells"),
        ("c,x,y\na,1,0\nb,2\nc,1,1\nTotal,9,9\n", {}, "line 3: the row has 2 cells"),
        ("x,y\n" + "1,0\n" * 300_000 + '"1,234",0\n', {}, "--thousands"),
        ("x,y\n" + "2024-01-01,0\n" * 90_000 + "01/02/2024,0\n", {}, "--date-format"),
        ("x;y\n" + "1;0\n" * 300_000 + "1,5;0\n", {}, "--decimal"),
        (",".join(f"x{n}" for n in range(105)) + ",y\n" + "$1M," * 105 + "0\n", {}, "5 more columns"),
        ("x,z,y\nkg,m,-\n1,2,0\n3,4,1\n", {}, "second header row"),
    ],
    ids=range(19),
)
def test_rare_faults_name_their_cause(tmp_path, content, options, cause):
    assert cause in get_error_message(write_text_file(tmp_path, content, "data.csv"), label="y", **options)


def test_prediction_files_resolve_each_others_dates_and_keep_the_currency(tmp_path):
    schema = read(write_text_file(tmp_path, "d,x,y\n2024-01-01,$1,0\n", "train.csv"), label="y").schema
    write_text_file(tmp_path, "d,x,y\n01/02/2024,$1,0\n", "new/1.csv")
    write_text_file(tmp_path, "d,x,y\n01/13/2024,2,0\n", "new/2.csv")
    write_text_file(tmp_path, "", "new/3.csv")
    assert read(tmp_path / "new", schema=schema).columns == {"d": [19_724, 19_735], "x": [1, 2]}
    euros = write_text_file(tmp_path, "d,x,y\n2024-01-01,€1,0\n", "euros.csv")
    assert "another unit" in get_error_message(euros, schema=schema)


def test_a_late_decimal_comma_at_prediction_is_not_mixed_with_earlier_points(tmp_path):
    schema = read(write_text_file(tmp_path, "x,y\n1,0\n", "a.csv"), label="y").schema
    path = write_text_file(tmp_path, "x;y\n" + "1.234;0\n" * 50_000 + "1,5;0\n", "b.csv")
    assert "unlike the top of the file" in get_error_message(path, schema=schema)
    assert read(path, schema=schema, decimal=",").columns["x"][-2:] == [1234, 1.5]


def test_a_day_that_strptime_would_roll_over_is_refused(tmp_path):
    options = {"label": "y", "date_format": "%Y%m%d"}
    schema = read(write_text_file(tmp_path, "d,y\n20240301,0\n", "a.csv"), **options).schema
    path = write_text_file(tmp_path, "d,y\n20230229,0\n", "b.csv")
    assert "'20230229' is not a date" in get_error_message(path, schema=schema)


def test_an_append_is_offered_no_hint_that_would_change_an_existing_column(tmp_path):
    schema = read(write_text_file(tmp_path, "x,y\n1,0\n", "a.csv"), label="y").schema
    message = get_error_message(
        write_text_file(tmp_path, "x,y\n$1M,0\n", "b.csv"), schema=schema, extend=True
    )
    assert "'$1M'" in message and "--ignore" not in message


def test_the_window_of_a_compressed_file_counts_as_memory(tmp_path):
    small, large = (
        open_test_source(
            write_text_file(tmp_path, lzma.compress(b"1 1:1\n", preset=preset), "a.svm.xz")
        ).min_memory
        for preset in (0, 9)
    )
    assert large - small >= 60 << 20


def test_arguments_that_are_no_data_files(tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    causes = {
        "empty": "no data files",
        "pipe": "pipe or a device",
        "loop": "Cannot read",
        "unknown://a/b": "Supported schemes",
    }
    for argument, cause in causes.items():
        assert cause in get_error_message(argument)


def test_libsvm_takes_no_column_names_and_drops_the_weights_of_unlabelled_rows(tmp_path):
    path = write_text_file(tmp_path, "1 1:1\nnan 1:2\n0 1:3\n")
    assert "Leave out --label" in get_error_message(path, label="y")
    write_text_file(tmp_path, "4\n5\n6\n", "data.svm.weight")
    assert read(path, drop_unlabelled=True).get_target("weight") == [4, 6]
    table = write_parquet_file(tmp_path, {"x": [1], "y": [0]}, "table")
    assert "numbered features" in get_error_message(table, schema=read(path, drop_unlabelled=True).schema)
    assert read(write_text_file(tmp_path, "# no rows\n", "none.svm")).n_rows == 0


def test_a_libsvm_file_that_shrinks_under_a_worker_is_an_error():
    Path("a.svm").write_text("1 1:1\n")
    with text.TextFile(Path("a.svm")) as file:
        ((_, load),) = file.iter_loads(100, 100)
    os.truncate("a.svm", 2)
    with pytest.raises(InputError, match="cut short"):
        load()
