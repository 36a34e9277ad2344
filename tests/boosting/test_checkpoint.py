"""A run that resumes from a checkpoint writes the very model of a run that was never stopped."""

import json
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.ingestion import writing
from ooc_boost.pages import builder
from tests.datasets import get_ignored_columns, make_mixed_table
from tests.store.support import flip_bit, make_small_store, make_small_table, snapshot_files, write_parquet

CHECKPOINT = Path("m.json.checkpoint")


def train(data="store", stop_at=None, **settings):
    """Returns the rounds that were grown. Ctrl-C comes as round `stop_at` ends."""
    grown = []

    def record_round(report):
        if report.round == stop_at:
            raise KeyboardInterrupt
        grown.append(report.round)

    settings = {"model": "m.json", "rounds": 6, "max_depth": 3, "callbacks": [record_round], **settings}
    if stop_at is None:
        ooc_boost.train(data, **settings)
    else:
        with pytest.raises(KeyboardInterrupt):
            ooc_boost.train(data, **settings)
    return grown


def assert_resumes(data="store", stops=(2, 4), **settings):
    rounds = train(data, **{**settings, "model": "whole.json"})
    grown = [train(data, rounds[stop], **settings, threads=1) for stop in stops]
    grown.append(train(data, **settings, threads=3, pin_pages=False))
    assert [len(part) for part in grown] == np.diff([0, *stops, len(rounds)]).tolist()
    assert Path("m.json").read_bytes() == Path("whole.json").read_bytes()
    assert not CHECKPOINT.exists()


@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        ({"label": "y"}, {}),
        ({"label": "y", "absent": "zero", "offset": "w"}, {"valid": "valid.parquet"}),
        ({"label": "yes", "weight": "w"}, {"valid": "valid.parquet", "eval_metric": ["auc", "logloss"]}),
        ({"label": "y"}, {"subsample": 0.6, "colsample_bytree": 0.7, "colsample_bynode": 0.7, "seed": 3}),
        ({"label": "yes"}, {"subsample": 0.3, "sampling_method": "gradient_based"}),
        ({"label": "kind"}, {"objective": "multi:softprob", "valid_fraction": 0.2}),
        ({"label": "kind", "group": "query"}, {"valid": "valid.parquet"}),
        ({"label": "y"}, {"objective": "reg:absoluteerror", "monotone_constraints": "x0=1"}),
        ({"label": "y"}, {"tree_method": "exact"}),
        ({"label": "yes"}, {"tree_method": "approx", "proposal": "global"}),
        ({"label": "yes"}, {"tree_method": "approx", "proposal": "local"}),
    ],
    ids=str,
)
def test_the_same_model(inputs, settings):
    write_parquet("valid.parquet", make_mixed_table(400, seed=1))
    ooc_boost.ingest(
        make_mixed_table(1500),
        "store",
        block_rows=512,
        ignore=get_ignored_columns(*inputs.values()),
        **inputs,
    )
    assert_resumes(**settings)


def test_early_stopping_remembers_its_best_round():
    make_small_store()
    settings = {
        "valid": write_parquet("valid.parquet", make_small_table(seed=1)),
        "early_stopping_rounds": 3,
        "eta": 0.9,
    }
    grown_count = len(train(rounds=50, **settings))
    assert ooc_boost.Model.load("m.json").n_rounds == grown_count - 3
    assert_resumes(stops=(1, grown_count - 1), rounds=50, **settings)


def test_rounds_added_to_a_model():
    make_small_store()
    train(model="start.json", rounds=3)
    assert_resumes(init_model="start.json", valid="data", subsample=0.8)
    assert ooc_boost.Model.load("m.json").n_rounds == 9


def test_rounds_added_to_a_model_in_place():
    make_small_store()
    train(rounds=3)
    train(model="whole.json", init_model="m.json")
    assert train(stop_at=6, init_model="m.json") + train(init_model="m.json") == [4, 5, 6, 7, 8, 9]
    assert Path("m.json").read_bytes() == Path("whole.json").read_bytes()


def test_data_in_memory():
    assert_resumes(make_small_table(), label="y")


def test_a_checkpoint_outlives_its_store_and_serves_more_rounds():
    store = make_small_store()
    train(stop_at=4)
    store.delete()
    make_small_store("other", shard=["a", "b"])
    assert train("other", rounds=7) == [4, 5, 6, 7]


CHANGES = {
    "eta": lambda: {"eta": 0.1},
    "seed": lambda: {"seed": 1},
    "metric": lambda: {"eval_metric": "mae"},
    "fewer rounds": lambda: {"rounds": 2},
    "other validation data": lambda: {"valid": "data"},
    "changed validation data": lambda: write_parquet("valid.parquet", make_small_table(seed=2)) and {},
    "appended rows": lambda: (
        write_parquet("data/2.parquet", make_small_table(9)) and make_small_store(append=True) and {}
    ),
    "other rows": lambda: (
        write_parquet("data/1.parquet", make_small_table(seed=2)) and make_small_store(overwrite=True) and {}
    ),
    "some rows": lambda: {"data": ooc_boost.Store("store").subset(rows=np.arange(500) % 2 == 0)},
    "some features": lambda: {"data": ooc_boost.Store("store").subset(features=["size"])},
    "a model to start from": lambda: train(model="start.json", rounds=1) and {"init_model": "start.json"},
    "a flipped byte": lambda: flip_bit(CHECKPOINT, -200) or {},
    "a flipped head": lambda: flip_bit(CHECKPOINT, 2) or {},
    "an empty file": lambda: CHECKPOINT.write_bytes(b"") or {},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_that_does_not_fit_is_never_used(change):
    make_small_store()
    settings = {"valid": write_parquet("valid.parquet", make_small_table(seed=1))}
    train(stop_at=4, **settings)
    settings |= CHANGES[change]()
    assert train(**settings) == train(**settings, model="whole.json")
    assert Path("m.json").read_bytes() == Path("whole.json").read_bytes()


@pytest.mark.parametrize("text", ["x", "ooc_boost is a library that I use\n"])
def test_a_file_of_the_checkpoints_name_is_left_alone(text):
    make_small_store()
    CHECKPOINT.write_text(text)
    with pytest.raises(InputError, match="is not a checkpoint"):
        train()
    assert CHECKPOINT.read_text() == text


def test_after_a_kill_the_log_has_each_round_once():
    make_small_store()
    settings = {"log": "log.jsonl", "checkpoint_seconds": 0}
    train(stop_at=3, **settings)
    shutil.copy(CHECKPOINT, "earlier")
    train(stop_at=6, **settings)
    # The kill came some rounds after the last checkpoint, in the middle of a line.
    Path("earlier").replace(CHECKPOINT)
    Path("log.jsonl").write_text(Path("log.jsonl").read_text()[:-20])
    assert train(**settings) == [3, 4, 5, 6]
    assert [json.loads(line)["round"] for line in Path("log.jsonl").read_text().splitlines()] == [
        *range(1, 7)
    ]


def test_any_failure_keeps_the_finished_rounds():
    make_small_store()
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[lambda report: 1 / (4 - report.round) < 0])
    assert train() == [4, 5, 6]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} is false after {timeout} s"
        time.sleep(0.001)


def is_main_thread_awaiting_a_result():
    """Return whether the main thread is blocked in `Future.result`, and so is not starting a thread."""
    frame = sys._current_frames()[threading.main_thread().ident]
    return frame.f_code is threading.Condition.wait.__code__ and frame.f_back.f_code is Future.result.__code__


@pytest.mark.parametrize(("module", "name"), [(writing, "encode_block"), (builder, "bin_block")])
def test_ctrl_c_does_not_wait_for_the_remaining_blocks(cli, monkeypatch, module, name):
    write_parquet("data/1.parquet")
    original = getattr(module, name)
    calls = []
    is_handled = threading.Event()

    def send_sigint(*arguments):
        calls.append(call_token := object())
        if calls[0] is call_token:
            # A thread whose start is interrupted is not joined, and would outlive the command.
            wait_until(is_main_thread_awaiting_a_result)
            # A signal that arrives just before the main thread blocks does not wake it.
            for _ in range(300):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                if is_handled.wait(0.1):
                    break
        assert is_handled.wait(30)
        return original(*arguments)

    def handle_sigint(*_):
        is_handled.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(module, name, send_sigint)
    previous_handler = signal.signal(signal.SIGINT, handle_sigint)
    try:
        result = cli("train", "data", "--label", "y", "--block-rows", 5, "--threads", 2, "--model", "m.json")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert result.status == 130
    assert len(calls) <= 6
    assert not [path for path in snapshot_files(".") if "pages" in path.name or "journal" in path.name]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("ooc-")]
