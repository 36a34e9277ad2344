"""Which files are read, and files that change or cannot be listed."""

import errno
import os
from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.sources.csv.source import CsvSource
from tests.sources.reading import get_error_message, read, write_parquet_file, write_text_file

RANKING_ROWS = "1 0:1\n0 0:2\n1 0:3\n"


@pytest.mark.parametrize("argument", [".", "*", "a.libsvm"])
@pytest.mark.parametrize(
    ("sidecars", "role", "expected"),
    [
        ({"weight": "0.5\n2\n\n3\n"}, "weight", [0.5, 2, 3]),
        ({"base_margin": "-1\r\n0\r\n1"}, "offset", [-1, 0, 1]),
        ({"group": "2\n1\n", "weight": "4\n8\n"}, "weight", [4, 4, 8]),
        ({"query": "2\n1\n", "weight": "4\n5\n8\n"}, "weight", [4, 5, 8]),
    ],
)
def test_sidecar_files_give_targets_and_never_rows(tmp_path, thresholds, argument, sidecars, role, expected):
    thresholds(text_chunk_bytes=4)
    write_text_file(tmp_path, RANKING_ROWS, "a.libsvm")
    for suffix, content in sidecars.items():
        write_text_file(tmp_path, content, f"a.libsvm.{suffix}")
    result = read(tmp_path / argument)
    assert (result.labels, result.get_target(role)) == ([1, 0, 1], expected)
    if len(sidecars) > 1:
        first, second, third = result.get_target("group")
        assert first == second != third


@pytest.mark.parametrize(
    ("content", "cause"),
    [("1\n2\n", "fewer weights"), ("1\n2\n3\n4\n", "more weights"), ("1\n\n-2\n3\n", "line 3: each line")],
)
def test_faulty_sidecar_files_are_refused(tmp_path, content, cause):
    write_text_file(tmp_path, content, "a.libsvm.weight")
    assert cause in get_error_message(write_text_file(tmp_path, RANKING_ROWS, "a.libsvm"))


def test_a_sidecar_file_is_never_ignored(tmp_path):
    write_text_file(tmp_path, "1\n2\n3\n", "a.libsvm.weight")
    paths = [write_text_file(tmp_path, RANKING_ROWS, name) for name in ("a.libsvm", "b.libsvm")]
    assert "b.libsvm has no weights" in get_error_message(paths)
    write_text_file(tmp_path, "1\n", "c.csv.weight")
    assert "--weight" in get_error_message(write_text_file(tmp_path, "x,y\n1,0\n", "c.csv"), label="y")


@pytest.mark.parametrize("argument", ["d", "d/**/*.parquet", "d/data/day=0", "d/data/day=0/a.parquet", "."])
@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_table_formats_are_refused_from_any_path_inside(tmp_path, argument, marker, name):
    write_parquet_file(tmp_path, {"x": [1], "y": [0]}, "d/data/day=0/a.parquet")
    write_text_file(tmp_path, "{}", f"d/{marker}")
    assert f"{name} table" in get_error_message(tmp_path / argument, label="y")


@pytest.mark.parametrize(
    ("texts", "kind", "expected"),
    [
        (["01001", "1001", "2A001"], "category", ["2A001", "01001", "1001"]),
        (["01001", "1001"], "category", ["01001", "1001"]),
        (["01", "02"], "number", [1, 2]),
        (["EU", "NA"], "category", ["EU", "NA"]),
    ],
)
def test_partition_keys_are_judged_by_all_their_values(tmp_path, texts, kind, expected):
    for text in texts:
        write_parquet_file(tmp_path, {"y": [0]}, f"code={text}/a.parquet")
    result = read(tmp_path, label="y")
    assert (result.kinds, result.columns) == ({"code": kind}, {"code": expected})


@pytest.mark.parametrize("argument", ["d", "d/*/*.csv", "d/**/*.csv", "d/*/a.csv"])
def test_an_unreadable_directory_is_an_error(tmp_path, monkeypatch, argument):
    for name in ("open", "locked"):
        write_text_file(tmp_path, "x,y\n1,0\n", f"d/{name}/a.csv")
    scandir = os.scandir

    def reject_locked_directory(path="."):
        if not isinstance(path, int) and Path(path).name == "locked":
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", reject_locked_directory)
    assert "locked: Permission denied" in get_error_message(tmp_path / argument, label="y")


def test_a_file_that_is_truncated_during_prediction_gives_no_output(monkeypatch, thresholds):
    thresholds(text_chunk_bytes=20_000)
    Path("data.csv").write_text("x,y\n" + "1,0\n2,1\n" * 100_000)
    model = ooc_boost.train("data.csv", label="y", rounds=1)
    read_chunk = CsvSource._read

    def truncate_and_read(*arguments):
        os.truncate("data.csv", 600_004)
        return read_chunk(*arguments)

    monkeypatch.setattr(CsvSource, "_read", truncate_and_read)
    with pytest.raises(InputError, match="changed while it was read"):
        model.predict_to_file("data.csv", "out.csv")
    assert not Path("out.csv").exists()


def test_the_checkpoint_of_a_study_is_not_data(tmp_path):
    write_parquet_file(tmp_path, {"x": [1], "y": [0]}, "d/a.parquet")
    write_text_file(tmp_path, b"PK\x03\x04", "d/m.json.0123456789ab.study")
    assert read(tmp_path / "d", label="y").n_rows == 1
