"""What an output may replace."""

from pathlib import Path

import pytest

TRAIN = "train train.parquet --label yes --rounds 1"
PREDICT = "predict m.json test.parquet"


@pytest.fixture
def existing_files(trained):
    Path("sales.csv").write_text("id,margin\n1,0.2\n")
    Path("xgboost.json").write_text('{"learner":{"attributes":{},"feature_names":[]}}')
    Path("old.log").write_text('{"round": 1, "metrics": {}}\n')
    Path("photo.png").write_bytes(b"\x89PNG\r\n\x1a\n and pixels")
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} --model train.parquet",
        f"{TRAIN} --model xgboost.json",
        f"{TRAIN} --model old.log",
        f"{TRAIN} --model ooc-stores",
        f"{TRAIN} --model new.json --log sales.csv",
        f"{TRAIN} --model new.json --log m.json",
        f"{TRAIN} --model new.json --log ./new.json",
        "cv train.parquet --label yes --log sales.csv",
        f"{PREDICT} --output sales.csv",
        f"{PREDICT} --output train.parquet",
        f"{PREDICT} --output test.parquet --overwrite",
        "inspect m.json --plot-importance photo.png",
    ],
)
def test_a_users_file_is_kept(cli, existing_files, command):
    assert cli(*command.split()).status == 2
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == existing_files


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} --log old.log --model m.json",
        f"{TRAIN} --overwrite --model xgboost.json",
        f"{PREDICT} --overwrite --output sales.csv",
        f"{PREDICT} --keep city --output p.tsv",
        f"{PREDICT} --keep city --margin --leaves --output p.parquet",
        "inspect m.json --plot-curve c.png",
        "inspect m.json --plot-curve c.svg",
        "inspect m.json --plot-curve c.pdf",
    ],
)
def test_earlier_outputs_and_files_under_overwrite_are_replaced(cli, existing_files, command):
    output = Path(command.split()[-1])
    for _ in range(2):
        assert cli(*command.split()).status == 0
    assert output.read_bytes() != existing_files.get(output)
