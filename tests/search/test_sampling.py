"""Search spaces and pruning, without training."""

import math
from pathlib import Path

import numpy as np
import pytest

from ooc_boost.errors import InputError
from ooc_boost.params import TrainParams
from ooc_boost.search.pruning import list_rungs, select_pruned_trials
from ooc_boost.search.space import Choices, Range, read_space
from ooc_boost.search.trial import Trial


def test_a_space_file_has_ranges_choices_and_aliases():
    Path("space.toml").write_text(
        "learning_rate = { low = 0.01, high = 1, log = true }\n"
        "max-depth = { low = 3, high = 9 }\n"
        "grow_policy = ['lossguide', 'depthwise']\n"
    )
    space = read_space("space.toml")
    assert space == {
        "eta": Range(0.01, 1.0, log=True),
        "max_depth": Range(3, 9),
        "grow_policy": Choices(("lossguide", "depthwise")),
    }
    assert [space[name].is_integer for name in ("eta", "max_depth")] == [False, True]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "is empty"),
        ("absent.toml", "absent.toml cannot be read"),
        ({"max_dept": [1]}, "Did you mean 'max_depth'"),
        ({"max_bin": [64, 256]}, "must be equal in all trials"),
        ({"eta": [0.1], "learning_rate": [0.2]}, "twice"),
        ({"eta": 0.1}, "list of choices"),
        ({"eta": []}, "list of choices"),
        ({"eta": (0.1, 0.3)}, "list of choices"),
        ({"eta": {"low": 0.3, "high": 0.1}}, "must not exceed"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"subsample": {"low": 0.5, "high": 2}}, "at most 1"),
        ({"max_depth": {"low": 1.5, "high": 2}}, "whole number"),
        ({"grow_policy": {"low": "depthwise", "high": "lossguide"}}, "not a number"),
    ],
)
def test_an_invalid_space_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        read_space(source)


@pytest.mark.parametrize(("round_count", "expected"), [(1, []), (2, []), (3, [2]), (100, [12, 25, 50])])
def test_rungs_precede_the_last_round(round_count, expected):
    assert list_rungs(round_count) == expected


def create_trial(number, eta, floor, round_count, maximize, state="running"):
    """Return a trial whose loss decays to `floor` at a rate that `eta` sets."""
    losses = floor + (1 - 0.7 * eta) ** np.arange(1, round_count + 1)
    return Trial(number, {"eta": eta}, maximize, state, (-losses if maximize else losses).tolist())


@pytest.mark.parametrize("maximize", [False, True])
def test_a_slow_trial_that_ends_best_is_kept(maximize):
    reference = create_trial(0, 0.3, 0.5, 80, maximize, "complete")
    slow, fast = create_trial(8, 0.1, 0.45, 10, maximize), create_trial(9, 0.6, 0.55, 10, maximize)
    assert fast.best_loss < slow.best_loss
    pruned = select_pruned_trials([slow, fast], [reference], 10, TrainParams(rounds=80))
    assert pruned == {9: pytest.approx(0.55, abs=0.01)}


def test_an_undefined_score_ranks_last_and_the_first_trial_is_never_pruned():
    trials = [create_trial(number, 0.3, floor, 4, False) for number, floor in enumerate([9, 0, 1, 2])]
    trials[1].history = [math.nan] * 4
    assert select_pruned_trials(trials, [], 4, TrainParams(rounds=32)) == {1: math.inf}
