"""CSV files as people and spreadsheets save them."""

import csv
import datetime as dt
import io
import re
import shlex

import numpy as np
import pytest

from ooc_boost.data.schema import TextFormat
from ooc_boost.params import Settings
from tests.sources.reading import get_error_message, read, write_text_file


def write_csv(directory, content, name="data.csv"):
    return write_text_file(directory, content, name)


def write_column(directory, cells, name="data.csv", delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("x", "y"), *((cell, 1) for cell in cells)])
    return write_csv(directory, text.getvalue(), name)


def read_messages(result):
    class Recorder(list):
        log_info = warn = list.append

    result.source.finish(result.n_rows, "The test", messages := Recorder())
    return "\n".join(messages)


def parse_hint(message, flag):
    """Return the input options for the first `flag` in `message` and those that directly follow it."""
    message = message.replace(f"{flag}=", f"{flag} ")
    flags = re.search(rf"(?:{flag} (?:'[^']*'|[^\s,;]*[^\s,;.]) ?)+", message)[0]
    values = shlex.split(flags)[1::2]
    name = flag[2:].replace("-", "_")
    is_repeated = name in ("ignore", "categorical", "na_values")
    return {name: getattr(Settings.read({name: values if is_repeated else values[0]}).inputs, name)}


def count_days(*date):
    return (dt.date(*date) - dt.date(1970, 1, 1)).days


def count_seconds(*instant):
    return dt.datetime(*instant, tzinfo=dt.UTC).timestamp()


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        (["130", "?", "#DIV/0!", "."], "number", [130, None, None, None]),
        (["$4,000", "$5", "-$1,250.50", "($3.00)", "$ -"], "number", [4000, 5, -1250.5, -3, 0]),
        (["36.66%", "-5 %", "0"], "number", [0.3666, -0.05, 0]),
        (["1,234,567", "1,234", "12,34,567"], "number", [1234567, 1234, 1234567]),
        (["1.234,5", "1.234", "-0,5"], "number", [1234.5, 1234, -0.5]),
        (["1 234,5 €", "7\N{NO-BREAK SPACE}000 €"], "number", [1234.5, 7000]),
        (["1'234.5", "5-", "\N{MINUS SIGN}2", "+1E3"], "number", [1234.5, -5, -2, 1000]),
        (["1.234", "2.345"], "number", [1.234, 2.345]),
        (["2024/10/28", "2024.1.5"], "date", [count_days(2024, 10, 28), count_days(2024, 1, 5)]),
        (["10/22/2012", "1/2/2012"], "date", [count_days(2012, 10, 22), count_days(2012, 1, 2)]),
        (["22/10/12", "01/02/12"], "date", [count_days(2012, 10, 22), count_days(2012, 2, 1)]),
        (["01.02.2024"], "date", [count_days(2024, 2, 1)]),
        (
            ["2-Jan-24", "March 3rd, 1969", "Fri, 1 Sept 2023"],
            "date",
            [19_724, count_days(1969, 3, 3), 19_601],
        ),
        (["1949-01", "1949-12"], "date", [count_days(1949, 1, 1), count_days(1949, 12, 1)]),
        (["9:05", "11:30:15 PM", "12:00 AM"], "time", [32_700, 84_615, 0]),
        (["10/22/2012 9:05 PM"], "timestamp", [count_seconds(2012, 10, 22, 21, 5)]),
        (["2024-01-02 01:00:00.25-01:30"], "timestamp", [count_seconds(2024, 1, 2, 2, 30) + 0.25]),
        (["2010-11", "2011-12", "2012-13"], "category", ["2010-11", "2011-12", "2012-13"]),
    ],
)
def test_formatted_cells_give_their_values(tmp_path, cells, kind, expected):
    result = read(write_column(tmp_path, cells), label="y")
    assert result.kinds == {"x": kind}
    assert result.columns["x"] == [
        np.float32(value) if isinstance(value, float) and value < 10 else value for value in expected
    ]


@pytest.mark.parametrize(
    ("cells", "flag", "expected"),
    [
        (["1,234", "5"], "--thousands", [1234, 5]),
        (["1,250", "5"], "--decimal", [1.25, 5]),
        (["01/02/2024"], "--date-format", [count_days(2024, 2, 1)]),
        (["1", "unknown", "2"], "--na-values", [1, None, 2]),
        (["1", "-", "2"], "--na-values", [1, None, 2]),
        (["$11M", "$5M"], "--categorical", ["$11M", "$5M"]),
        (["$1", "€2"], "--categorical", ["$1", "€2"]),
        (["5%", "7"], "--categorical", ["5%", "7"]),
        (["1.5", "1,5"], "--categorical", ["1.5", "1,5"]),
        (["EU", "NA", "AS"], "--na-values", ["EU", "NA", "AS"]),
    ],
)
def test_ambiguous_cells_name_a_hint_that_works(tmp_path, cells, flag, expected):
    path = write_column(tmp_path, cells)
    message = get_error_message(path, label="y")
    assert "column 'x'" in message
    assert read(path, label="y", **parse_hint(message, flag)).columns == {"x": expected}


def test_a_date_format_applies_to_other_layouts_and_is_saved(tmp_path):
    result = read(write_column(tmp_path, ["20240102", "20240301"]), label="y", date_format="%Y%m%d")
    assert (result.kinds, result.columns) == ({"x": "date"}, {"x": [19_724, count_days(2024, 3, 1)]})
    assert read(write_column(tmp_path, ["20240103"]), schema=result.schema).columns == {"x": [19_725]}
    assert "'20240230'" in get_error_message(write_column(tmp_path, ["20240230"]), schema=result.schema)
    year_first = write_column(tmp_path, ["24/10/28", "24/10/29"])
    assert "--date-format '%y/%m/%d'" in get_error_message(year_first, label="y")
    assert read(year_first, label="y", date_format="%y/%m/%d").columns["x"][0] == count_days(2024, 10, 28)


def test_later_rows_other_files_and_other_columns_resolve_ambiguity(tmp_path):
    late = write_column(tmp_path, ["01/02/2024"] * 90_000 + ["13/02/2024"])
    assert read(late, label="y").columns["x"][0] == count_days(2024, 2, 1)
    write_column(tmp_path, ["01/02/2024"], "days/1.csv")
    write_column(tmp_path, ["01/13/2024"], "days/2.csv")
    assert read(tmp_path / "days", label="y").columns["x"] == [19_724, 19_735]
    both = read(write_csv(tmp_path, "a;b;c;d;y\n1.234;0,5;01/02/2024;13/02/2024;1\n"), label="y").columns
    assert (both["a"], both["c"]) == ([1234], [count_days(2024, 2, 1)])


def test_formats_are_reported_saved_and_applied_to_other_data(tmp_path):
    training = read(write_csv(tmp_path, "n;d;y\n1.234,5;22/10/2012;1\n?;23/10/2012;0\n"), label="y")
    assert training.schema.text_formats == {
        "n": TextFormat(decimal=",", has_thousands=True, na_marks=("?",)),
        "d": TextFormat(date_order="day-first"),
    }
    assert "'n' has decimal commas, thousands separators, '?' for missing" in read_messages(training)
    for text in (
        "n;d;y\n1.234;01/02/2024;1\n",
        "n,d,y\n1234.0,2024-02-01,1\n",
        'n,d,y\n"1,234.00",1 Feb 2024,1\n',
    ):
        result = read(write_csv(tmp_path, text), schema=training.schema)
        assert result.columns == {"n": [1234], "d": [count_days(2024, 2, 1)]}
    marked = read(write_column(tmp_path, ["-999", "1"]), label="y", na_values=("-999",))
    assert read(write_column(tmp_path, ["-999"]), schema=marked.schema).columns == {"x": [None]}


def test_a_decimal_comma_far_down_is_never_mixed_with_points(tmp_path):
    path = write_column(tmp_path, ["1.234"] * 150_000 + ["1.234,5"], delimiter=";")
    assert "--decimal" in get_error_message(path, label="y") or "decimal mark" in get_error_message(
        path, label="y"
    )
    assert read(path, label="y", decimal=",").columns["x"][-2:] == [1234, 1234.5]


def test_one_error_lists_every_faulty_column(tmp_path):
    names = [f"cost {index}" for index in range(21)]
    path = write_csv(tmp_path, f"{','.join(names)},x,y\n{'$11M,' * 21}1,0\n")
    message = get_error_message(path, label="y")
    assert all(repr(name) in message for name in names)
    assert read(path, label="y", **parse_hint(message, "--ignore")).columns == {"x": [1]}


def test_the_label_is_never_advised_to_be_ignored(tmp_path):
    message = get_error_message(write_csv(tmp_path, "x,y\n1,$11M\n2,$5M\n"), label="y")
    assert "--categorical y" in message and "--ignore" not in message


def test_commas_may_separate_the_names_of_columns(tmp_path):
    path = write_csv(tmp_path, 'a,b,"c,d",c,d,y\n1,2,3,4,5,0\n')
    assert read(path, label="y", ignore=("a,b", "c,d")).columns == {"c": [4], "d": [5]}


ROWS = "".join(f"{city},{size},{size % 2}\n" for size, city in enumerate(["Oslo", "Lyon", "Rome", "Oslo"], 3))
TABLE = "city,size,y\n" + ROWS
COLUMNS = {"city": ["Oslo", "Lyon", "Rome", "Oslo"], "size": [3, 4, 5, 6]}


@pytest.mark.parametrize("chunk_bytes", [20, 1 << 20])
@pytest.mark.parametrize(
    ("content", "report"),
    [
        ("Sales, 2024\nExported by me\n\n" + TABLE, "2 lines above the header"),
        ("Report,,\nDate:,2024-01-01,\n,,\n" + TABLE, "2 lines above"),
        ("# one, two, three\n" + TABLE, "1 line above the header"),
        ("# " + TABLE, ""),
        (TABLE.replace("Rome", "# second part\nRome"), "1 comment line"),
        (TABLE.replace("Rome", "\ufeffcity,size,y\r\nRome"), "1 repeated header"),
        (TABLE + "Total,18,2\n", "holds totals"),
        (TABLE + ",18,2\n", "holds totals"),
        (TABLE + "Grand Total,18,\n\nSource: our own records\n", "1 line of text below"),
        (TABLE + ",,\nSource: our own records,,\n", "1 line of text below"),
        (TABLE.replace("Rome", ",,\nRome"), "1 empty row"),
        ("  " + TABLE.replace(",", "   ").replace("\n", " \n "), ""),
        (TABLE.replace("Oslo", '" Oslo\N{NO-BREAK SPACE}"', 1), ""),
        (re.sub(r"([a-zA-Z]+|\d)", r'"\1"', TABLE).replace(",", ", "), ""),
        (
            '"city" "size" "y"\n'
            + "".join(f'"{n}" {row}\n' for n, row in enumerate(ROWS.replace(",", " ").splitlines())),
            "",
        ),
        ("city,size,y\n" + ROWS.replace("\n", ",\n"), ""),
        (TABLE.replace("\n", ",,\n"), ""),
    ],
)
def test_lines_that_are_no_rows_are_skipped_and_reported(tmp_path, thresholds, content, report, chunk_bytes):
    thresholds(text_chunk_bytes=chunk_bytes)
    path = write_csv(tmp_path, content)
    result = read(path, label="y", categorical=("city",))
    assert (result.columns, result.labels) == (COLUMNS, [1, 0, 1, 0])
    assert report in read_messages(result)


def test_a_row_is_not_taken_for_totals_or_a_note_without_evidence(tmp_path):
    assert read(write_csv(tmp_path, TABLE + "Total,2,0\n"), label="y").columns["city"][-1] == "Total"
    assert "does not hold the sums" in get_error_message(
        write_csv(tmp_path, TABLE + "Total,99,7\n"), label="y"
    )
    assert "line 6: the row has 1 cells" in get_error_message(
        write_csv(tmp_path, TABLE + "New Yo"), label="y"
    )
    assert read(write_csv(tmp_path, TABLE + ",99,7\n"), label="y").labels[-1] == 7


def test_empty_rows_are_predicted_and_counted(tmp_path):
    schema = read(write_csv(tmp_path, "a,b,y\n1,1,0\n"), label="y").schema
    result = read(write_csv(tmp_path, "a,b\n1,1\n,\n\n2,2\n\n"), schema=schema, with_targets=False)
    assert result.columns == {"a": [1, None, 2], "b": [1, None, 2]}
    assert "Predicted 1 empty row" in read_messages(result)
    schema = read(write_csv(tmp_path, "a,y\n1,0\n"), label="y").schema
    single = read(write_csv(tmp_path, 'a\r\n1\r\n\r\n""\r\n2\r\n\r\n'), schema=schema, with_targets=False)
    assert single.columns == {"a": [1, None, None, 2]}


def test_column_names_match_across_files(tmp_path):
    write_csv(tmp_path, "age,x,y\n1,5,0\n", "1.csv")
    write_csv(tmp_path, "Age ,Y\n2,1\n3,1\n", "2.csv")
    result = read(tmp_path, label="y")
    assert result.columns == {"age": [1, 2, 3], "x": [5, None, None]}
    assert "'x' in 2 of 3 rows" in read_messages(result)
    ambiguous = write_csv(tmp_path, "Age,AGE,x,y\n1,2,3,0\n", "3.csv")
    assert "'Age' and 'AGE'" in get_error_message(ambiguous, schema=result.schema)


@pytest.mark.parametrize("name", ["0.csv", "2.csv"])
@pytest.mark.parametrize("row", ["Oslo,3,1", "3,4,5.5", "Oslo,1,1"])
def test_a_file_without_the_header_of_the_others_is_refused(tmp_path, name, row):
    write_csv(tmp_path, TABLE, "1.csv")
    path = write_csv(tmp_path, f"{row}\n{row}\n", name)
    message = get_error_message(tmp_path, label="y")
    assert message.startswith(str(path)) and "header" in message


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('c,y\n"NA",0\nEU,1\n', {}, ["NA", "EU"]),
        ('"c","y"\n"NA",0\n"EU",1\nNA,1\n', {}, ["NA", "EU", None]),
        ("c,y\nNA,0\nEurope,1\n", {}, [None, "Europe"]),
        ("c,y\nNA,0\nEU,1\n,1\n", {"na_values": ("",)}, ["NA", "EU", None]),
        ("c,y\nNA,0\nEU,1\n", {"na_values": ("NA",)}, [None, "EU"]),
        ("c,y\n250,0\n250.0,1\n250.00,1\n", {"categorical": ("c",)}, ["250", "250.0", "250.00"]),
        ("c,y\n7.0,0\n,1\n", {"categorical": ("c",)}, ["7", None]),
    ],
)
def test_marks_of_missing_values_among_categories(tmp_path, content, options, expected):
    assert read(write_csv(tmp_path, content), label="y", **options).columns == {"c": expected}


def test_integer_categories_match_across_files_of_which_some_have_floats(tmp_path):
    write_csv(tmp_path, "c,y\n7,0\n", "1.csv")
    write_csv(tmp_path, "c,y\n,0\n7.0,1\n", "2.csv")
    assert read(tmp_path, label="y", categorical=("c",)).columns == {"c": ["7", None, "7"]}


def test_a_class_named_na_is_not_advised_to_be_dropped(tmp_path):
    path = write_csv(tmp_path, "x,y\n1,EU\n2,NA\n")
    message = get_error_message(path, label="y")
    assert "--drop-unlabelled" not in message
    assert read(path, label="y", **parse_hint(message, "--na-values")).labels == ["EU", "NA"]


UNQUOTED_ROWS = '"Heroes\t1\t0\nplain\t2\t1\nsingle 7"\t4\t1\n'
ESCAPED_ROWS = '"12\\" pipe",2,1\nC:\\dir,3,0\n"a\\\\b, \\"c\\"",4,1\n'


@pytest.mark.parametrize(
    ("header", "rows", "flag", "expected"),
    [
        ("c\tn\ty\n", UNQUOTED_ROWS, "--quote", ['"Heroes', "plain", 'single 7"']),
        ("c\tn\ty\n", '"Heroes" live\t1\t0\n', "--quote", ['"Heroes" live']),
        ("c\tn\ty\n", '"Heroes\t1\t0\nplain\t2\t1\n', "--quote", ['"Heroes', "plain"]),
        ("c,n,y\n", ESCAPED_ROWS, "--escape", ['12" pipe', "C:\\dir", 'a\\b, "c"']),
    ],
)
def test_other_quoting_is_detected_at_the_top_and_named_further_down(tmp_path, header, rows, flag, expected):
    assert read(write_csv(tmp_path, header + rows), label="y").columns["c"] == expected
    filler = header.replace("c", "a").replace("n", "1").replace("y", "0") * 20_000
    path = write_csv(tmp_path, header + filler + rows)
    message = get_error_message(path, label="y")
    assert "line 20002" in message
    assert read(path, label="y", **parse_hint(message, flag)).columns["c"][20_000:] == expected


def test_a_long_cell_is_read_in_any_row(tmp_path):
    path = write_csv(tmp_path, f'doc,x,y\n"{"word, " * 35_000}",1,0\nshort,2,1\n')
    assert read(path, label="y", ignore=("doc",)).columns == {"x": [1, 2]}
    assert len(read(path, label="y").columns["doc"][0]) == 209_999
