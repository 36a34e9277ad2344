"""Large models are loaded within the memory limit, or rejected before it is exceeded."""

import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc_boost
from ooc_boost import Model
from ooc_boost.errors import MemoryLimitError
from ooc_boost.model import Predictor, load_model, save_model, serialize_model
from ooc_boost.model.inference.predictor import estimate_predictor_bytes
from ooc_boost.model.sizes import TreeCounts, batch_trees
from ooc_boost.model.xgboost_format.loading import open_model
from ooc_boost.runtime.memory import MIB
from tests.model.forests import (
    LARGE,
    make_categorical_ensemble,
    make_random_ensemble,
    make_random_tree,
    make_random_values,
    make_vocabulary,
    to_dense,
    to_sparse,
)
from tests.runtime.test_memory import run_measured

FILE_NAMES = ["m.json", "m.ubj"]


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def get_suggested_limit(message):
    return re.search(r"(\d+MiB)\W*$", str(message))[1]


def make_shape(rng, shape):
    ensemble = make_categorical_ensemble(rng)
    if shape == "small trees":
        return replace(ensemble, trees=ensemble.trees * 100)
    if shape == "one deep tree":
        return replace(ensemble, trees=[make_random_tree(rng, [0], 14, split_probability=1)])
    if shape == "float64 thresholds":
        return replace(ensemble, trees=[make_random_tree(rng, [0], 9, LARGE, split_probability=1)] * 40)
    vocabularies = ensemble.vocabularies | {1: make_vocabulary(*(f"town {code}" for code in range(20_000)))}
    return replace(
        ensemble,
        vocabularies=vocabularies,
        trees=[make_random_tree(rng, [1], 3, n_categories={1: 20_000})] * 8,
    )


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("shape", ["small trees", "one deep tree", "float64 thresholds", "many categories"])
def test_the_scan_bounds_the_memory_of_loading_and_predicting(rng, shape, name):
    ensemble = make_shape(rng, shape)
    checked_sizes = []
    save_model(ensemble, name)
    with open_model(name, lambda size, _: checked_sizes.append(size)) as model_file:
        assert model_file.counts == TreeCounts.from_trees(ensemble.trees)
    loaded, peak_bytes = measure_peak_bytes(lambda: load_model(name))
    assert serialize_model(loaded) == serialize_model(ensemble)
    assert peak_bytes < max(model_file.ensemble_bytes, *checked_sizes) + 3 * MIB  # for read buffers
    predictor_bytes = Predictor(loaded.trees, loaded.vocabularies).memory
    assert 0.7 < predictor_bytes / estimate_predictor_bytes(model_file.counts, loaded, 1) < 1.01


def test_a_predictor_in_segments_gives_the_same_bits(rng):
    ensemble = make_categorical_ensemble(rng)
    unsegmented = Predictor(ensemble.trees, {})
    segmented = Predictor([], {})
    batches = list(batch_trees(ensemble.trees, 4000))
    assert 1 < len(batches) < len(ensemble.trees)
    for trees in batches:
        segmented.append_trees(trees)
    rows = to_dense(make_random_values(rng, 600, 3, np.arange(-1.0, 4)))
    for features in (rows, to_sparse(rows)):
        margins = np.zeros((2, 1, 600), np.float32)
        unsegmented.add_margins(features, margins[0])
        segmented.add_margins(features, margins[1])
        np.testing.assert_array_equal(*margins)
        np.testing.assert_array_equal(
            segmented.predict_leaves(features), unsegmented.predict_leaves(features)
        )


@pytest.mark.parametrize("name", FILE_NAMES)
def test_loading_is_refused_before_the_trees_are_decoded(rng, name):
    save_model(
        make_random_ensemble(rng, trees=[make_random_tree(rng, range(5), 10, split_probability=1)] * 200),
        name,
    )

    def get_error():
        with pytest.raises(MemoryLimitError) as error:
            Model.load(name, memory="10MiB")
        return error.value

    error, peak_bytes = measure_peak_bytes(get_error)
    assert peak_bytes < 4 * MIB
    assert Model.load(name, memory=get_suggested_limit(error)).n_rounds == 200


def test_a_checkpoint_is_not_loaded_under_too_small_a_limit(rng, monkeypatch):
    def interrupt(report):
        if report.round == 3:
            raise KeyboardInterrupt

    store = ooc_boost.ingest((rng.normal(size=(100, 2)), rng.normal(size=100)), "store")
    with pytest.raises(KeyboardInterrupt):
        ooc_boost.train(store, model="m.json", callbacks=[interrupt])
    monkeypatch.setattr("ooc_boost.model.sizes._BYTES_PER_TREE", 100 * MIB)
    with pytest.raises(MemoryLimitError, match="resume from the checkpoint"):
        ooc_boost.train(store, model="m.json", memory="150MiB")
    assert Path("m.json.checkpoint").exists()


def test_commands_keep_the_limit_with_trees_that_exceed_it(rng):
    """As objects the trees take 270 MiB, and a limit of 512 MiB leaves less than that."""
    tree = make_random_tree(rng, range(5), 12, split_probability=1)
    save_model(make_random_ensemble(rng, trees=[tree] * 1000), "m.ubj")
    frame = pd.DataFrame(rng.normal(size=(20, 6)), columns=["x0", "x1", "x2", "x3", "x4", "y"])
    frame.to_parquet("a.parquet")
    predict = "predict", "m.ubj", "a.parquet", "--output=p.parquet", "--threads=1"
    for command in (
        ("inspect", "m.ubj"),
        ("train", "a.parquet", "--label=y", "--init-model=m.ubj", "--model=new.json"),
        ("eval", "m.ubj", "a.parquet"),
        predict,
    ):
        status, message, peak_bytes = run_measured(*command, "--memory=400MiB")
        assert (status, "m.ubj" in message, peak_bytes < 400 * MIB) == (2, True, True), message
    limit = get_suggested_limit(message)
    status, message, peak_bytes = run_measured(*predict, f"--memory={limit}")
    assert status == 0, message
    assert peak_bytes < int(limit.removesuffix("MiB")) * MIB < 560 * MIB
    one_tree = Model(make_random_ensemble(rng, trees=[tree], base_score=(0.0,))).predict(frame)
    np.testing.assert_allclose(pd.read_parquet("p.parquet")["prediction"], 0.25 + 1000 * one_tree, atol=0.01)
