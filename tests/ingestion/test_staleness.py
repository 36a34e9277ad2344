"""Stores that are made again, or that do not exist."""

from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.errors import InputError


def test_another_codec_makes_a_store_stale():
    Path("a.csv").write_text("x,y\n1,0\n2,1\n")
    ooc_boost.ingest("a.csv", "store", label="y")
    with pytest.raises(InputError, match="the shards or the codec have changed"):
        ooc_boost.ingest("a.csv", "store", label="y", codec="lz4")


def test_a_store_read_under_a_model_is_not_reused_without_it():
    Path("a.csv").write_text("x,z,y\n1,5,0\n2,6,1\n")
    Path("b.csv").write_text("z,x,y\n5,1,0\n6,2,1\n")
    settings = {"label": "y", "rounds": 1, "store": "store"}
    initial = ooc_boost.train("a.csv", label="y", rounds=1)
    assert ooc_boost.train("b.csv", **settings).feature_names == ["z", "x"]
    assert ooc_boost.train("b.csv", init_model=initial, **settings).feature_names == ["x", "z"]
    assert ooc_boost.train("b.csv", **settings).feature_names == ["z", "x"]


def test_cleaning_a_path_without_a_store_is_refused(cli):
    Path("empty").mkdir()
    result = cli("clean", "empty")
    assert result.status == 2 and "no store" in result.err
