"""Whole studies: their trials equal `train`, at any memory limit, after any interruption and on any ranks."""

import json
import shutil
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.api.search import tune
from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.search import session
from ooc_boost.search.checkpoint import StudyCheckpoint
from ooc_boost.search.study import Study
from tests.datasets import get_comparable_trees, get_ignored_columns, make_mixed_table
from tests.marks import create_slow_param
from tests.mpi.launching import start_ranks, wait_for_ranks

STUDY = {"trials": 11, "rounds": 8, "threads": 1, "max_depth": 3}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Has train.parquet, valid.parquet, and a store of the first with the label y."""
    path = tmp_path_factory.mktemp("search")
    table = make_mixed_table(3000)
    pq.write_table(table[:2400], path / "train.parquet")
    pq.write_table(table[2400:], path / "valid.parquet")
    ooc_boost.ingest(path / "train.parquet", path / "store", label="y", ignore=get_ignored_columns("y"))
    return path


@pytest.fixture(scope="module")
def store(directory):
    return directory / "store"


@pytest.fixture(scope="module")
def expected_study(store):
    return summarize_study(tune(store, **STUDY))


def summarize_study(result):
    trials = [replace(trial, seconds=0) for trial in result.trials]
    return trials, result.settings, get_comparable_trees(result.model)


@pytest.fixture
def trial_trees(monkeypatch):
    """The trees of each trial that has ended, by number."""
    trees = {}
    end_trial = Study._end_trial

    def record_trees(study, runner, trial):
        trees[trial.number] = get_comparable_trees(study._trainers[trial.number].models[0])
        end_trial(study, runner, trial)

    monkeypatch.setattr(Study, "_end_trial", record_trees)
    return trees


@pytest.mark.filterwarnings("ignore:XGBoost may predict differently")
@pytest.mark.parametrize(
    ("inputs", "settings", "space"),
    [
        ({"label": "y", "weight": "w"}, {"monotone_constraints": {"x0": 1}, "seed": 3}, None),
        ({"label": "kind"}, {"objective": "multi:softprob", "valid_fraction": 0.3, "max_depth": 3}, None),
        ({"label": "kind", "group": "query"}, {"early_stopping_rounds": 1}, None),
        create_slow_param({"label": "y"}, {"objective": "reg:absoluteerror"}, None),
        (
            {"label": "yes"},
            {"eval_metric": ["logloss", "auc"], "eta": 0.4},
            {
                "subsample": {"low": 0.3, "high": 1},
                "sampling_method": ["uniform", "gradient_based"],
                "max_depth": [0, 3],
                "max_leaves": {"low": 4, "high": 12},
                "grow_policy": ["depthwise", "lossguide"],
                "num_parallel_tree": [1, 2],
            },
        ),
    ],
)
def test_each_trial_has_the_trees_of_train(directory, trial_trees, inputs, settings, space):
    inputs = {**inputs, "ignore": get_ignored_columns(*inputs.values())}
    data = directory / "train.parquet"
    valid = None if "valid_fraction" in settings else directory / "valid.parquet"
    arguments = {"valid": valid, "threads": 1, **inputs, **settings}
    result = tune(data, trials=6, rounds=5, space=space, model="m.json", pin_pages=False, **arguments)
    assert result.concurrent_trials == 6
    assert not set(settings) & set(result.best_trial.params)
    arguments["early_stopping_rounds"] = None
    for trial in result.trials:
        model = ooc_boost.train(data, rounds=len(trial.history), **trial.params, **arguments)
        assert trial_trees[trial.number] == get_comparable_trees(model)
        assert trial.history == model.history[result.metric]
    choose = max if result.best_trial.maximize else min
    assert result.model.scores[result.metric] == choose(choose(trial.history) for trial in result.trials)
    expected = get_comparable_trees(ooc_boost.Model.load("m.json"))
    assert get_comparable_trees(ooc_boost.train(data, config="m.toml", threads=1)) == expected
    assert get_comparable_trees(ooc_boost.train(data, threads=1, **result.settings)) == expected


def test_each_rung_prunes_half_of_a_generation(expected_study):
    trials = expected_study[0]
    assert len({repr(trial.params) for trial in trials}) == 11
    assert sorted(len(trial.history) for trial in trials[8:]) == [2, 4, 8]
    assert all((trial.state == "complete") == (len(trial.history) == 8) for trial in trials)


def test_memory_and_threads_change_only_the_concurrency(store, expected_study):
    counts = set()
    for resources in (
        {"memory": "24MiB", "pin_pages": False},
        {"memory": "34MiB", "pin_pages": False},
        {"memory": "34MiB"},
        {"threads": 2, "pin_pages": False},
    ):
        result = tune(store, **STUDY | resources)
        assert summarize_study(result) == expected_study
        counts.add(result.concurrent_trials)
    assert len(counts) >= 3
    assert tune(store, **STUDY, seed=1).trials[8].params != expected_study[0][8].params


def test_a_memory_limit_that_is_too_small_is_reported(store):
    with pytest.raises(MemoryLimitError, match="The least that works"):
        tune(store, **STUDY, memory="12MiB")


def test_eight_trials_read_about_the_bytes_of_one(directory, store):
    arguments = STUDY | {"pin_pages": False, "prune": False, "valid": directory / "valid.parquet"}
    one, eight = (tune(store, **arguments | {"trials": count}) for count in (1, 8))
    assert [len(trial.history) for trial in eight.trials] == [8] * 8
    assert one.bytes_read <= 1.1 * eight.bytes_read <= 1.5 * one.bytes_read


def test_a_study_resumes_from_any_checkpoint(store, expected_study, monkeypatch):
    """The copies are what a kill leaves behind."""
    copies = []
    save = StudyCheckpoint.save

    def save_and_copy(checkpoint, trials, states):
        save(checkpoint, trials, states)
        copies.append((checkpoint.path, checkpoint.path.read_bytes()))

    with monkeypatch.context() as patch:
        patch.setattr(StudyCheckpoint, "save", save_and_copy)
        tune(store, model="m.json", checkpoint_seconds=0, pin_pages=False, **STUDY)
    assert not list(Path().glob("*.study"))
    for path, content in [*copies[2::13], copies[-1]]:
        path.write_bytes(content)
        ended = []
        assert (
            summarize_study(tune(store, model="m.json", callbacks=[ended.append], **STUDY)) == expected_study
        )
    assert len(ended) == 1

    path.write_bytes(content[:-300] + content[-299:])
    with pytest.warns(ooc_boost.OocBoostWarning, match="damaged"):
        assert summarize_study(tune(store, model="m.json", **STUDY)) == expected_study


def test_a_timeout_a_callback_and_an_interrupt_keep_the_study(store, expected_study):
    def interrupt_study(trial):
        if trial.state == "complete":
            raise KeyboardInterrupt

    arguments = {"model": "m.json", "pin_pages": False, **STUDY}
    result = tune(store, timeout=1e-9, **arguments)
    assert {trial.state for trial in result.trials} == {"running"}
    assert get_comparable_trees(result.model) == get_comparable_trees(ooc_boost.train(store, config="m.toml"))
    result = tune(store, callbacks=[lambda trial: True], **arguments)
    assert {trial.state for trial in result.trials} == {"running", "pruned"}
    with pytest.raises(KeyboardInterrupt):
        tune(store, callbacks=[interrupt_study], **arguments)
    assert len(list(Path().glob("m.json.*.study"))) == 1
    assert summarize_study(tune(store, **arguments)) == expected_study
    assert not list(Path().glob("*.study"))


def test_corrupt_pages_are_derived_again(store, expected_study, monkeypatch):
    copy = shutil.copytree(store, "copy")
    create_runner = session.TrialRunner

    def corrupt_pages_once(data, *arguments):
        monkeypatch.setattr(session, "TrialRunner", create_runner)
        with data.builder.page_reader.pages.files.readers[0].path.open("r+b") as file:
            file.seek(5000)
            file.write(b"corrupt")
        return create_runner(data, *arguments)

    monkeypatch.setattr(session, "TrialRunner", corrupt_pages_once)
    with pytest.warns(ooc_boost.OocBoostWarning, match="Deriving the pages again"):
        assert summarize_study(tune(copy, pin_pages=False, **STUDY)) == expected_study


def test_folds_score_as_cv_and_the_model_learns_from_all_rows(store):
    result = tune(store, trials=2, rounds=4, folds=3, early_stopping_rounds=2, pin_pages=False, threads=1)
    for trial in result.trials:
        expected = ooc_boost.cv(store, folds=3, rounds=len(trial.history), threads=1, **trial.params)
        assert trial.history == pytest.approx(expected.history["rmse"], rel=1e-12)
    assert "valid_fraction" not in result.settings
    assert get_comparable_trees(result.model) == get_comparable_trees(
        ooc_boost.train(store, **result.settings)
    )


def test_a_selection_is_searched_and_reproduced(store):
    selection = {"where": "colour != 'red'", "valid_where": "x0 > 0", "feature": ["x0", "x4", "city"]}
    result = tune(store, model="m.json", trials=5, rounds=4, early_stopping_rounds=2, threads=1, **selection)
    assert "valid_fraction" not in result.settings
    expected = ooc_boost.train(store, rounds=result.model.n_rounds, **selection, **result.best_trial.params)
    for model in result.model, ooc_boost.train(store, config="m.toml"):
        assert get_comparable_trees(model) == get_comparable_trees(expected)
        assert (model.ensemble.params, model.history) == (expected.ensemble.params, expected.history)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
def test_a_trial_that_diverges_fails_alone_and_a_small_space_ends_the_study(store):
    result = tune(store, space={"eta": [0.3, 1e30]}, rounds=4, prune=False, pin_pages=False, threads=1)
    assert [(trial.params, trial.state) for trial in result.trials] == [
        ({"eta": 0.3}, "complete"),
        ({"eta": 1e30}, "failed"),
    ]
    with pytest.raises(InputError, match="not finite"):
        tune(store, space={"eta": [1e30]}, rounds=4, threads=1)


def test_arrays_and_custom_functions():
    features = np.random.default_rng(0).normal(size=(500, 3))
    data = features, features[:, 0] ** 2

    def compute_gradients(margin, label, weight):
        return margin - label, np.ones_like(margin)

    result = tune(data, trials=3, rounds=4, custom_objective=compute_gradients, pin_pages=False, threads=1)
    expected = ooc_boost.train(data, custom_objective=compute_gradients, **result.settings)
    assert get_comparable_trees(result.model) == get_comparable_trees(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trials": 0}, "trials cannot be 0"),
        ({"timeout": -1}, "timeout cannot be -1"),
        ({"rounds": 0}, "at least one round"),
        ({"tree_method": "exact"}, "share binned pages"),
        ({"subsample": 0.5, "resample_interval": 4}, "does not work with"),
        ({"folds": 3, "valid_fraction": 0.2}, "scored on the folds"),
        ({"space": {"eta": [0.1]}, "learning_rate": 0.2}, "eta has a given value"),
        ({"space": {"eta": [0.1]}, "eta_schedule": [0.2]}, "overrides it"),
        ({"model": "m.toml"}, "where the config would go"),
        ({"model": "users.json"}, "users.toml exists and is not a config"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_data_is_read(arguments, message):
    Path("users.toml").write_text("eta = 0.1\n")
    with pytest.raises(InputError, match=message):
        tune("absent.parquet", **arguments)
    assert Path("users.toml").read_text() == "eta = 0.1\n"


def test_missing_optuna_is_reported(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match=r"ooc-boost\[tune\]"):
        tune(store)


def test_the_command_prints_the_trials_and_keeps_the_given_settings(cli, store, monkeypatch):
    Path("fixed.toml").write_text("learning_rate = 0.3\nthreads = 1\n")
    command = (
        "tune",
        store,
        "--model=m.ubj",
        "--trials=3",
        "--rounds=4",
        "--config=fixed.toml",
        "--max-depth=2",
    )
    ran = cli(*command)
    assert ran.status == 0, ran.err
    header, *rows = [line.split() for line in ran.out.splitlines()[:4]]
    assert header[:4] == ["Trial", "State", "holdout-rmse", "Rounds"]
    assert not {"eta", "max_depth"} & set(header)
    fields = cli(*command, "--json").json
    assert rows[-1][:3] == [str(fields["best_trial"]), "complete", f"{fields['score']:.6g}"]
    assert tomllib.loads(Path(fields["config"]).read_text()) == fields["settings"]
    trained = cli("train", store, "--config=m.toml", "--model=again.json", "--json").json
    assert trained["metrics"] == {"holdout-rmse": fields["score"]}


RANK_SCRIPT = """
import json, sys
from mpi4py import MPI
from ooc_boost.api.search import tune

# The ranks differ in memory and in what they pin.
resources = {"memory": "64MiB", "pin_pages": False} if MPI.COMM_WORLD.rank else {}
arguments = json.loads(sys.argv[2]) | resources | {"mpi": True, "model": "m.json"}
tune(sys.argv[1], callbacks=[lambda trial: MPI.COMM_WORLD.rank == 1], **arguments)
result = tune(sys.argv[1], **arguments)
if MPI.COMM_WORLD.rank == 0:
    print(json.dumps([trial.history for trial in result.trials]))
"""


def test_two_ranks_run_and_resume_the_same_study():
    table = make_mixed_table(70_000).select(["x0", "city", "y"])
    store = ooc_boost.ingest(table, "store", label="y")
    arguments = STUDY | {"trials": 9, "rounds": 5}
    expected = tune(store, **arguments)
    status, out, err = wait_for_ranks(start_ranks(2, "-c", RANK_SCRIPT, "store", json.dumps(arguments)))
    assert status == 0, err
    assert json.loads(out) == [trial.history for trial in expected.trials]
    assert get_comparable_trees(ooc_boost.Model.load("m.json")) == get_comparable_trees(expected.model)
