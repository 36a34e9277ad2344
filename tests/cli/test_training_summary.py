"""What `train` says before and after its rounds."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from ooc_boost.boosting.time_report import format_time_report
from ooc_boost.boosting.trainer import TrainingResult
from ooc_boost.params import Settings
from ooc_boost.pipeline.page_file import ShardStats
from tests.store.support import make_small_store, make_small_table, write_parquet

TRAIN = "train", "--model", "m.json"


def test_it_starts_with_the_rows_label_objective_and_features(cli):
    rng = np.random.default_rng(0)
    for shop in (1, 2):
        columns = {f"x{index}": rng.normal(size=600) for index in range(10)}
        columns |= {"city": ["a", "b"] * 300, "day": [datetime.date(2024, 1, shop)] * 600}
        write_parquet(f"data/shop={shop}/part.parquet", pa.table({**columns, "y": columns["x0"] > 0}))
    lines = cli(*TRAIN, "data", "--label", "y", "--rounds", 1).err.splitlines()
    first = lines.index("Learning 'y' from 1,200 rows. The objective is binary:logistic, from the labels.")
    listed = ", ".join(f"'x{index}'" for index in range(8))
    assert lines[first + 1 : first + 4] == [
        f"  11 numeric features: {listed}, 'shop' (partition key) and 2 more",
        "  1 categorical feature: 'city'",
        "  1 date feature: 'day'",
    ]
    assert lines[-1].startswith("There is no score")


@pytest.mark.parametrize(
    ("labels", "flags", "expected"),
    [
        ([1, 2, 5], [], True),
        ([1, 2, 5], ["--objective", "reg:squarederror"], False),
        ([1, 2, 5.5], [], False),
        ([0, 1], [], False),
        (range(50), [], False),
    ],
)
def test_a_few_integer_labels_get_a_hint(cli, labels, flags, expected):
    write_parquet("rows.parquet", make_small_table().set_column(3, "y", pa.array(np.resize(labels, 500))))
    command = *TRAIN, "rows.parquet", "--label", "y", "--rounds", 1
    assert ("--objective multi:softprob" in cli(*command, *flags).err) == expected
    assert not expected or cli(*command, "--objective", "multi:softprob").status == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--rounds", 3, "--eta", 0.1], ", and was still improving. Raise --rounds"),
        (["--rounds", 3, "--eta", 0.1, "--early-stopping-rounds", 2], ", and was still improving"),
        (["--rounds", 30, "--eta", 0.9], ", and was best at round"),
        (["--rounds", 30, "--eta", 0.9, "--early-stopping-rounds", 2], "."),
    ],
)
def test_it_ends_with_the_score_and_its_trend(cli, flags, expected):
    make_small_store()
    result = cli(*TRAIN, "store", "--valid-fraction", 0.3, *flags)
    name, score = result.out.splitlines()[-1].split()
    assert result.err.splitlines()[-1].startswith(f"{name} is {score}{expected}")


@pytest.mark.parametrize(("waited_seconds", "expected"), [(0.1, False), (8, True)])
def test_shards_are_listed_only_if_io_mattered(tmp_path, waited_seconds, expected):
    shard = ShardStats(tmp_path, busy=1, bytes_read=10**9, streamed_bytes=10**9, ring_empty=waited_seconds)
    text = "\n".join(format_time_report(TrainingResult(seconds=10, shards=[shard]), Settings.read({})))
    assert ("ring empty" in text, "waiting for pages" in text) == (expected, expected)
