"""Closed streams, signals, unexpected exceptions and other runs never cost finished rounds."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.boosting.booster import Booster
from ooc_boost.errors import OutputBusyError
from ooc_boost.fileio.atomic_write import open_output
from tests.store.support import make_small_store

TRAIN = "train", "store", "--model", "m.json", "--rounds", "6"
# Runs the command, and sends itself SIGHUP in round 4 and again as the checkpoint is saved.
HANG_UP = """
import signal
from ooc_boost.boosting.checkpoint import Checkpoint
from ooc_boost.boosting.booster import Booster
from ooc_boost.cli.main import run
grow, save = Booster.grow_round, Checkpoint.save
Booster.grow_round = lambda self, index: (
    (index == 3 and signal.raise_signal(signal.SIGHUP)) or grow(self, index)
)
Checkpoint.save = lambda *arguments: signal.raise_signal(signal.SIGHUP) or save(*arguments)
run()
"""


@pytest.fixture(autouse=True)
def store():
    return make_small_store()


def train(**settings):
    """Return the numbers of the rounds that were grown."""
    reports = []
    ooc_boost.train("store", **{"model": "m.json", "rounds": 6, "callbacks": [reports.append], **settings})
    return [report.round for report in reports]


def train_until_interrupted(round_count, **settings):
    def raise_interrupt(report):
        if report.round > round_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[raise_interrupt], **settings)


@pytest.mark.parametrize(
    ("redirection", "expected_status"), [("2>&1", 1), ("2>&1 >/dev/null", 0), (">&- 2>&-", 0)]
)
def test_a_closed_stream_does_not_cost_the_model(redirection, expected_status):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "ooc_boost", *TRAIN]
    status = subprocess.call(command, stdout=write_end)
    os.close(write_end)
    assert (status, ooc_boost.Model.load("m.json").n_rounds) == (expected_status, 6)


def test_the_model_is_saved_before_the_report(monkeypatch):
    monkeypatch.setattr("ooc_boost.boosting.summaries.format_time_report", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train()
    assert ooc_boost.Model.load("m.json").n_rounds == 6


@pytest.mark.parametrize("is_ignored", [False, True], ids=["default", "nohup"])
def test_sighup_saves_a_checkpoint_unless_it_is_ignored(is_ignored):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    try:
        status = subprocess.call([sys.executable, "-c", HANG_UP, *TRAIN])
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (status, Path("m.json").exists()) == ((0, True) if is_ignored else (130, False))
    assert is_ignored or train() == [4, 5, 6]


@pytest.mark.parametrize("show_traceback", [False, True])
def test_an_unexpected_exception_is_summarised_and_keeps_the_rounds(cli, monkeypatch, show_traceback):
    grow = Booster.grow_round
    with monkeypatch.context() as patch:
        patch.setattr(
            Booster, "grow_round", lambda self, index: grow(self, index) if index < 3 else {}["key"]
        )
        patch.setenv("OOC_BOOST_TRACEBACK", str(int(show_traceback)))
        result = cli(*TRAIN, "--quiet")
    assert result.status == 1
    if show_traceback:
        assert "Traceback (most recent call last)" in result.err
    else:
        (line,) = result.err.splitlines()
        assert line.startswith("ooc-boost: error: Unexpected KeyError: 'key'.")
        assert "OOC_BOOST_TRACEBACK=1" in line
    assert train() == [4, 5, 6]


def test_a_failure_while_saving_the_model_writes_a_checkpoint(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ooc_boost.Model, "save", lambda *_, **__: 1 / 0)
        train()
    assert train() == []
    assert ooc_boost.Model.load("m.json").n_rounds == 6


@pytest.mark.parametrize("other", [{"eta": 0.1}, {"rounds": 3}])
def test_another_run_keeps_and_reports_the_checkpoint(other):
    train_until_interrupted(4)
    expected = Path("m.json.checkpoint").read_bytes()
    with pytest.warns(ooc_boost.OocBoostWarning, match=r"m\.json\.checkpoint holds 4 rounds.*It is kept"):
        train_until_interrupted(2, checkpoint_seconds=0, **other)
        assert train(checkpoint_seconds=0, **other)[0] == 3
    assert {path.name: path.read_bytes() for path in Path().glob("*.checkpoint")} == {
        "m.json.checkpoint": expected
    }
    assert train() == [5, 6]


@pytest.mark.parametrize(
    "command",
    [
        "train store --model m.json",
        "train store --model link.json",
        "train store --model other.json --log log.jsonl",
        "cv store --log log.jsonl",
    ],
)
def test_a_second_writer_is_told_that_the_path_is_in_use(cli, command):
    Path("link.json").symlink_to("m.json")
    results = []
    train(log="log.jsonl", rounds=2, callbacks=[lambda _: results.append(cli(*command.split()))])
    assert [(result.status, "is in use" in result.err) for result in results] == [(1, True)] * 2
    assert len(Path("log.jsonl").read_text().splitlines()) == ooc_boost.Model.load("m.json").n_rounds == 2
    assert list(Path().glob(".*")) == []


def test_a_second_writer_of_predictions_is_refused(store):
    model = ooc_boost.train(store, rounds=1)
    with open_output(Path("p.csv")) as file, ThreadPoolExecutor(1) as pool:
        file.write(b"first")
        with pytest.raises(OutputBusyError, match=r"p\.csv is in use"):
            pool.submit(model.predict_to_file, store, "p.csv").result()
    assert Path("p.csv").read_text() == "first"
