import bz2
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard
from sklearn.datasets import load_svmlight_file

from ooc_boost.sources import list_files
from tests.sources.reading import MIB, get_error_message, open_test_source, read, read_source, write_text_file

CLEAN = "1 1:0.5 3:0.001\n-1 2:4\n"
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def build_long_text(n_rows=60_000):
    return "".join(f"{row} 1:{row % 7} {row + 2}:0.25\n" for row in range(n_rows))


def test_labels_are_delivered_as_written(tmp_path):
    assert read(write_text_file(tmp_path, "-1 1:1\n+1 1:1\n0 1:1\n7 1:1\n0.1 1:1")).labels == [
        -1,
        1,
        0,
        7,
        0.1,
    ]


def test_comments_blank_lines_qid_and_bare_labels(tmp_path):
    result = read(
        write_text_file(tmp_path, "# a: b\n\n0 qid:7 1:0.5 #docid = a\n  \n1 qid:7\n2 qid:3 2:1#x\n", "a.txt")
    )
    assert result.rows == [{1: 0.5}, {}, {2: 1}]
    assert result.get_target("group") == [7, 7, 3]
    assert result.schema.group == "qid"


@pytest.mark.parametrize(
    "text",
    [
        "1\t1:0.5\t3:0.001\n-1\t2:4\n",
        " 1  1:0.5   3:0.001 \n-1 2:4  \n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.strip(),
        "1.0 1:.5 3:1e-3\n-1 2:+4. 5:nan 6:NaN\n",
        "1 3:1E-03 1:0.5\n-1 002:4\n",
    ],
)
def test_spellings_give_the_rows_of_the_clean_file(tmp_path, text):
    result = read(write_text_file(tmp_path, text, "data"))
    assert result.rows == [{1: 0.5, 3: float(np.float32(0.001))}, {2: 4}]
    assert result.labels == [1, -1]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_stream_and_must_be_whole(tmp_path, suffix):
    text = build_long_text(20_000).encode()
    packed = COMPRESSORS[suffix](text[:1000]) + COMPRESSORS[suffix](text[1000:])
    assert read(write_text_file(tmp_path, packed, f"data.{suffix}")).labels == list(range(20_000))
    assert "cut short" in get_error_message(write_text_file(tmp_path, packed[:-40], f"data.{suffix}"))


def test_indices_are_used_as_written_however_large(tmp_path):
    result = read(write_text_file(tmp_path, f"1 0:1 7:2 2147483647:3 4177197833204390623:4 {2**64 - 1}:5\n"))
    assert result.rows == [{0: 1, 7: 2, 2147483647: 3, 4177197833204390623: 4, 2**64 - 1: 5}]
    assert result.schema.get_feature_name(7) == "f7"


def test_zero_is_a_value_unless_absent_means_zero(tmp_path):
    path = write_text_file(tmp_path, "1 1:0 2:5\n1 2:5\n")
    assert read(path).rows == [{1: 0, 2: 5}, {2: 5}]
    zero = read(path, absent="zero")
    assert zero.rows == read(path, schema=zero.schema).rows == [{2: 5}, {2: 5}]


def test_prediction_takes_new_indices_and_needs_no_label_or_qid(tmp_path):
    schema = read(write_text_file(tmp_path, "1 qid:1 1:1\n")).schema
    path = write_text_file(tmp_path, "1:2 99:1\nnan 1:3\n", "new")
    assert read(path, schema=schema, with_targets=False).rows == [{1: 2, 99: 1}, {1: 3}]


def test_large_values_stay_apart(tmp_path):
    result = read(write_text_file(tmp_path, "1 1:20180130 2:20180131 3:16777217 4:0.1 5:-inf 6:1e300\n"))
    assert list(result.rows[0].values()) == [
        20180130,
        20180131,
        16777217,
        float(np.float32(0.1)),
        -np.inf,
        1e300,
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3", "'3' is not of the form INDEX:VALUE"),
        ("1 4:", "'4:' has no value"),
        ("1 4:1 2:1 4:nan", "index 4 appears twice"),
        ("1,0 2:1", "several labels"),
        ("yes 2:1", "label 'yes' is not a number"),
        ("1 -2:1", "index in '-2:1'"),
        (f"1 {2**64}:1", "index in"),
        ("1 2:1,5", "value in '2:1,5'"),
        ("1 2:1e", "value in '2:1e'"),
        ("1 qid:a 2:1", "not a query id"),
        ("1 qid:1 2:1", "first row has none"),
        ("nan 2:1", "--drop-unlabelled"),
        ("2:1", "--drop-unlabelled"),
    ],
)
def test_faults_name_the_file_and_line(tmp_path, line, cause):
    path = write_text_file(tmp_path, f"1 1:1\r\n# note\r\n\r\n{line}\r\n1 1:1\r\n")
    message = get_error_message(path)
    assert f"{path}, line 4" in message
    assert cause in message


def test_the_first_fault_is_found_far_into_a_file(tmp_path):
    path = write_text_file(tmp_path, "#\n" + build_long_text() + "1 x\n" + build_long_text() + "1 y\n")
    assert "line 60002: 'x'" in get_error_message(path, memory=8 * MIB, threads=4)


@pytest.mark.parametrize("pack", [bytes, zstandard.compress])
def test_an_endless_line_is_refused(tmp_path, pack):
    path = write_text_file(tmp_path, pack(b"1 1:1\n1" + b" 1:1" * (5 << 20)))
    assert "line 2: the row is longer than the limit of 16 MiB" in get_error_message(path, memory=512 * MIB)
    assert "raise --memory" in get_error_message(path, memory=8 * MIB)


def test_dropped_rows_are_counted_and_rows_are_located(tmp_path):
    path = write_text_file(tmp_path, "nan 1:1\n#\n5 1:2\ninf 1:3\n6 1:4 2:1\n")
    result = read(path, drop_unlabelled=True)
    assert (result.rows, result.labels, result.source.dropped_rows) == ([{1: 2}, {1: 4, 2: 1}], [5, 6], 2)
    assert result.source.locate(0, 1) == f"{path}, line 5"


def test_query_files_give_groups_that_differ_between_files(tmp_path):
    sizes = [3, 40_000, 1, 19_996]
    for name in "ab":
        write_text_file(tmp_path, build_long_text(), name)
        write_text_file(tmp_path, "".join(f"{size}\r\n" for size in sizes), f"{name}.query")
    keys = read(tmp_path, memory=8 * MIB).get_target("group")
    assert (
        np.diff(np.flatnonzero([a != b for a, b in zip([None, *keys], [*keys, None], strict=True)])).tolist()
        == sizes * 2
    )
    assert len(set(keys)) == 8


@pytest.mark.parametrize(
    ("sizes", "cause"), [("1\n", "fewer rows"), ("2\n1\n", "more rows"), ("x\n", "line 1")]
)
def test_query_files_must_fit(tmp_path, sizes, cause):
    path = write_text_file(tmp_path, CLEAN)
    before = list_files(path, None)
    write_text_file(tmp_path, sizes, "data.svm.query")
    assert cause in get_error_message(path)
    assert list_files(path, None) != before


def test_resuming_and_selecting(tmp_path):
    paths = [write_text_file(tmp_path, build_long_text(), name) for name in ("a.svm", "b.svm")]
    source = open_test_source(paths)
    resumed = read_source(source, 8 * MIB, start=(1, 45_001))
    assert resumed.labels == list(range(45_001, 60_000))
    assert (resumed.source_batches[0].file, resumed.source_batches[0].first_row) == (1, 45_001)
    assert resumed.source_batches[-1].bytes_done == source.total_bytes
    assert read_source(source.select(source.files[1:])).n_rows == 60_000
    assert source.estimated_entries == pytest.approx(240_000, rel=0.1)


def test_column_options_are_refused(tmp_path):
    assert "Leave out --weight" in get_error_message(write_text_file(tmp_path, CLEAN), weight="w")


def test_floats_agree_with_scikit_learn_to_the_last_bit(tmp_path):
    random = np.random.default_rng(0)
    values = random.standard_normal(4000) * 10.0 ** random.integers(-46, 12, 4000)
    narrow = values.astype(np.float32)
    ties = (narrow.astype(float) + np.nextafter(narrow, np.float32(np.inf))) / 2
    values = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    forms = ["%g", "%.9g", "%.16g", "%.17g", "%.25e", "%.30f"]
    lines = (" ".join([f"{v:.17g}", *(f"{i}:{form % v}" for i, form in enumerate(forms))]) for v in values)
    path = write_text_file(tmp_path, "\n".join(lines))
    features, labels = load_svmlight_file(str(path), zero_based=True)
    expected = np.where(abs(features.data) < 2**24, features.data.astype(np.float32), features.data)
    result = read(path)
    assert [value for row in result.rows for value in row.values()] == expected.tolist()
    assert result.labels == labels.tolist()


def test_fuzzing_with_bounds_checks_gives_results_or_clear_errors():
    command = [
        sys.executable,
        Path(__file__).parents[2] / "tools" / "fuzz_libsvm.py",
        "--cases",
        "1500",
        "--seed",
        "1",
    ]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = json.loads(run.stdout)
    assert min(counts["read"], counts["refused"]) > 200
