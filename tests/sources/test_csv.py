import datetime as dt
import gzip

import pytest

from tests.sources.reading import MIB, get_error_message, read, write_parquet_file, write_text_file

CLEAN = "n,c,y\n1.5,a b,0\n,é,1\n-2000,,0\n"
COLUMNS = {"n": [1.5, None, -2000], "c": ["a b", "é", None]}


def write_csv_file(directory, content):
    return write_text_file(directory, content, "data.csv")


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN.strip(), {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", ", "), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace(",", "^"), {"delimiter": "^"}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        ("\n,,\n" + CLEAN.replace("\n", "\n\n,,\n  \n"), {}),
        ('"n","c","y"\n"1.5","a b","0"\n"","é","1"\n"","",""\n"-2e3","","0"\n', {}),
        (",n,c,y\n0, 1.5 ,a b,0\n1,NA,é,1\n2,-2000,NA,0\n", {}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        ("Sales\n\n" + CLEAN, {"skip_lines": 1}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        ("Sales\n" + CLEAN, {}),
        ("Sales,,\n" + CLEAN, {}),
        ("# made: today\n# by: me\n" + CLEAN, {}),
        (gzip.compress(CLEAN.encode(), mtime=0), {}),
    ],
)
def test_ways_of_saving_give_the_same_table(tmp_path, content, options):
    result = read(write_csv_file(tmp_path, content), label="y", **options)
    assert (result.columns, result.labels) == (COLUMNS, [0, 1, 0])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("1.5", '"1,500"'), "--decimal"),
        (CLEAN.replace("1.5", "unknown"), "--categorical n"),
        ("n,y\n01/02/2024,0\n", "--date-format"),
        ("n,y\n2024-01-01,0\n2024-02-30,0\n", "line 3, column 'n'"),
        ("Sales\n1,2,3\n4,5,6\n", "--skip-lines"),
        (CLEAN.encode("cp1252"), "line 3: the text is not UTF-8"),
        ("1.5,2,0\n1,2,3\n", "--no-header"),
        (CLEAN + "\n1,2\n", "line 6: the row has 2 cells"),
        ('y,c\n0,a\n1,"b\n0,c\n', "line 3: a quote opens"),
        ('c,y\n"a\nb",0\n,\nc,\n', "line 5, column 'y': the label is missing"),
        ("n,n,y\n1,2,3\n", "more than one column named 'n'"),
        ("\n", "is empty"),
    ],
)
def test_refusals_name_their_cause(tmp_path, content, cause):
    assert cause in get_error_message(write_csv_file(tmp_path, content), label="y")


def test_csv_equals_parquet(tmp_path):
    text = (
        "b,d,t,z,k,q,y\n"
        "True,2024-01-02,2024-01-02 03:04:05.5,2024-01-02T04:00:00+01:00,7.0,17,cat\n"
        "false,,2024-01-03,2024-01-02T03:00:00Z,8.0,b,dog\n"
    )
    columns = {
        "b": [True, False],
        "d": [dt.date(2024, 1, 2), None],
        "t": [dt.datetime(2024, 1, 2, 3, 4, 5, 500_000), dt.datetime(2024, 1, 3)],
        "z": [dt.datetime(2024, 1, 2, 3, tzinfo=dt.UTC)] * 2,
        "k": [7, 8],
        "q": ["17", "b"],
        "y": ["cat", "dog"],
    }
    paths = write_csv_file(tmp_path, text), write_parquet_file(tmp_path, columns)
    csv, parquet = (read(path, label="y", group="q", categorical=("k",)) for path in paths)
    assert (csv.schema, csv.columns, csv.labels) == (parquet.schema, parquet.columns, parquet.labels)
    assert csv.get_target("group") == parquet.get_target("group")
    assert csv.get_target("group")[0] == 17


def test_columns_that_change_far_down(tmp_path):
    text = "a,b,c,y\n" + "1,,,0\n" * 300_000 + "1.5,x,2,1\n"
    result = read(write_csv_file(tmp_path, text), label="y", memory=16 * MIB)
    assert result.kinds == {"a": "number", "b": "category", "c": "number"}
    assert [values[-2:] for values in result.columns.values()] == [[1, 1.5], [None, "x"], [None, 2]]
    late = write_csv_file(tmp_path, "a,y\n" + "1.25,0\n" * 160_000 + "many,1\n")
    assert "line 160002, column 'a': 'many'" in get_error_message(late, label="y")
    marked = write_csv_file(
        tmp_path, "a,y\n" + "unknown,0\n" * 120_000 + "".join(f"{n},0\n" for n in range(99))
    )
    assert "line 120002, column 'a': the column starts with text" in get_error_message(marked, label="y")


def test_quotes_across_chunks(tmp_path):
    text = "c,d,y\n" + "".join(f'"a,""\n{row % 5}",5" disk,{row}\n' for row in range(60_000))
    result = read(write_csv_file(tmp_path, text), label="y", memory=16 * MIB)
    assert len(result.source_batches) > 2
    assert result.columns == {"c": [f'a,"\n{row % 5}' for row in range(60_000)], "d": ['5" disk'] * 60_000}


def test_prediction_never_infers_and_keeps_cells_as_written(tmp_path):
    schema = read(write_csv_file(tmp_path, CLEAN), label="y").schema
    path = write_csv_file(tmp_path, "id,c,n\n007,12,1\n,,\nNA,13,\nx,,\n")
    result = read(path, schema=schema, with_targets=False, keep=("id",))
    assert result.columns == {"n": [1, None, None, None], "c": ["12", None, "13", None]}
    assert result.source_batches[0].kept.to_pydict() == {"id": ["007", "", "NA", "x"]}


def test_files_without_a_header_or_with_other_columns(tmp_path):
    assert read(write_csv_file(tmp_path, "1,2\n0,3\n"), label="f0", no_header=True).columns == {"f1": [2, 3]}
    write_csv_file(tmp_path, "a,y\n1,TRUE\n")
    write_text_file(tmp_path, "y,b\nFALSE,x\n", "more.csv")
    write_text_file(tmp_path, "y,b\n", "none.csv")
    result = read(tmp_path, label="y")
    assert (result.columns, result.labels) == ({"a": [1, None], "b": [None, "x"]}, [1, 0])
    assert result.schema.label_kind == "boolean"
