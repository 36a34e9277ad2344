import tomllib
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table

PRESETS = sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))


def test_the_presets_are_there():
    assert [preset.stem for preset in PRESETS] == ["mixed-disks", "nvme", "sampled", "slow-disk"]


@pytest.mark.parametrize("preset", PRESETS, ids=lambda preset: preset.stem)
def test_a_preset_runs_as_it_is(preset, cli):
    pq.write_table(make_mixed_table(3000).drop_columns(get_ignored_columns("y")), "data.parquet")
    common = "train", "data.parquet", "--label", "y", "--rounds", 2, "--block-rows", 100
    assert cli(*common, "--model", "plain.json", "--store", "plain").status == 0
    result = cli(*common, "--model", "m.json", "--config", preset, "--no-pin-pages")
    assert result.status == 0, result.err

    settings = tomllib.loads(preset.read_text())
    for shard in settings.get("shard", []):
        assert list(Path(shard["path"]).glob("*/blocks-*"))
    is_same = get_comparable_trees(ooc_boost.Model.load("m.json")) == get_comparable_trees(
        ooc_boost.Model.load("plain.json")
    )
    assert is_same == ("subsample" not in settings)
