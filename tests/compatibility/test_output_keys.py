"""The keys of `--json` objects and of files on disk are formats, though most come from field names.

output_keys.json lists them. Add a new key to it by hand, and never change or remove one.
"""

import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import get_ignored_columns, make_mixed_table

TRAINING = "--rounds 2 --valid data.parquet --memory 2GiB --threads 2"
COMMANDS = {
    "ingest": "ingest data.parquet --label yes --store store --shard a --shard b",
    "dry-run": f"train store --dry-run {TRAINING}",
    **{
        f"dry-run {method}": f"train numbers --dry-run --tree-method {method} {TRAINING}"
        for method in (
            "exact",
            "approx",
            "approx --proposal local",
            "hist --sampling-method gradient_based --subsample 0.5",
        )
    },
    "train": f"train store --model m.json --log log.jsonl {TRAINING}",
    "cv": "cv store --rounds 1 --folds 2",
    "predict": "predict m.json data.parquet --output out.csv",
    "eval": "eval m.json data.parquet",
    "inspect model": "inspect m.json",
    "inspect store": "inspect store",
    "verify": "verify store",
    "bench-codecs": "bench-codecs store --disk-speed 100MB --codec lz4 --block-rows 4096",
    "tune-shards": "tune-shards a --probe-size 16MiB --seconds 0.01",
    "reshard": "reshard store --shard a --codec lz4",
    "clean": "clean store",
}


def list_keys(value, prefix=""):
    """Return the path of every key in nested dicts and lists."""
    if isinstance(value, list):
        return {key for item in value for key in list_keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {path for key, item in items for path in (prefix + key, *list_keys(item, f"{prefix}{key}/"))}


def raise_in_second_round(report):
    if report.round == 2:
        raise KeyboardInterrupt


def collect_keys(cli):
    table = make_mixed_table(2000).drop_columns(get_ignored_columns("yes"))
    pq.write_table(table, "data.parquet")
    texts = [field.name for field in table.schema if "string" in str(field.type)]
    ooc_boost.ingest("data.parquet", "numbers", label="yes", ignore=texts)
    documents = {name: cli(*command.split(), "--json").json for name, command in COMMANDS.items()}
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train("store", model="partial.json", callbacks=[raise_in_second_round])
    model = json.loads(Path("m.json").read_text())
    documents |= {
        "manifest": json.loads(Path("store/ooc-store.json").read_text()),
        "log": json.loads(Path("log.jsonl").read_text().splitlines()[0]),
        "checkpoint": json.loads(Path("partial.json.checkpoint").read_bytes().splitlines()[2]),
        "model": model,
        "model attribute": json.loads(model["learner"]["attributes"]["ooc_boost"]),
    }
    return {name: sorted(list_keys(document)) for name, document in documents.items()}


def normalize_shard_paths(keys_by_output):
    """Reduce the keys of `shard_waits`, which are absolute paths, to their last component."""
    return {
        name: [re.sub(r"^shard_waits/.*/", "shard_waits/", key) for key in keys]
        for name, keys in keys_by_output.items()
    }


@pytest.mark.filterwarnings("ignore::ooc_boost.OocBoostWarning")
def test_every_output_has_its_recorded_keys(cli):
    expected = json.loads(Path(__file__).with_name("output_keys.json").read_text())
    assert normalize_shard_paths(collect_keys(cli)) == expected
