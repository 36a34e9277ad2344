import json
import tracemalloc
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from ooc_boost.data.batch import Strings
from ooc_boost.data.schema import Column, Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.errors import InputError
from ooc_boost.model import (
    Predictor,
    deserialize_model,
    format_tree,
    load_model,
    save_model,
    serialize_model,
    summarize_model,
)
from ooc_boost.model.xgboost_format import json_format
from tests.model.forests import (
    EXTREME,
    LARGE,
    ORDINARY,
    make_categorical_ensemble,
    make_random_ensemble,
    make_random_tree,
    make_random_values,
    make_vocabulary,
    predict_reference_leaves,
    to_dense,
)


def to_comparable(value):
    if isinstance(value, dict):
        return {node: to_comparable(codes) for node, codes in value.items()}
    return (value.dtype, value.tobytes()) if isinstance(value, np.ndarray) else value


def assert_round_trip(ensemble):
    text = serialize_model(ensemble)
    for name in ("m.json", "m.ubj"):
        save_model(ensemble, name)
        loaded = load_model(name)
        assert replace(loaded, trees=[]) == replace(ensemble, trees=[])
        for before, after in zip(ensemble.trees, loaded.trees, strict=True):
            for field in fields(before):
                assert to_comparable(getattr(before, field.name)) == to_comparable(
                    getattr(after, field.name)
                ), field.name
        assert serialize_model(loaded) == text
    return loaded


@pytest.mark.parametrize("thresholds", [ORDINARY, ORDINARY + 1e-11, EXTREME, LARGE])
@pytest.mark.parametrize("objective", ["reg:squarederror", "binary:logistic", "multi:softprob"])
def test_a_model_round_trips_bit_for_bit(rng, objective, thresholds):
    history = {"valid-auc": [0.1, 1 / 3, float("inf")]}
    assert_round_trip(make_random_ensemble(rng, objective, thresholds=thresholds, history=history))


def test_every_kind_of_float32_round_trips(rng):
    tree = make_random_tree(rng, [0], 12, split_probability=1)
    value = rng.integers(2**32, size=len(tree.left), dtype=np.uint32).view(np.float32)
    value = np.where(np.isfinite(value), value, np.float32(-0.0))
    misread = np.full(len(value), 0x15AE43FD, np.uint32).view(np.float32)
    infinite = np.full(len(value), np.inf, np.float32)
    assert_round_trip(
        make_random_ensemble(rng, trees=[replace(tree, value=value, gain=infinite, cover=misread)])
    )


@pytest.mark.parametrize("classes", [(False, True), (-1.0, 1.0), ("0", "1"), ('"\\u', "né\n")])
def test_labels_keep_their_types(rng, classes):
    loaded = assert_round_trip(make_random_ensemble(rng, "binary:logistic", classes=classes))
    assert list(map(type, loaded.classes)) == list(map(type, classes))


def test_names_that_look_like_the_file_itself(rng):
    names = ['"trees":[', "}}", "Infinity NaN", "\\u0041\t\x08", "日本"]
    schema = Schema(tuple(Column(name, "date") for name in names), label="{", offset="o", absent_is_zero=True)
    assert_round_trip(make_random_ensemble(rng, schema=schema, objective_params={"scale_pos_weight": 1 / 3}))


@pytest.mark.parametrize(
    "names",
    [[b"\xff\x00", b"", "é".encode()], [b"007", b"7", b"-0"], [b"5", b"-3", b"0"], [b"9" * 30, b"1", b"2"]],
)
def test_category_names_are_kept_as_bytes(rng, names):
    ensemble = make_categorical_ensemble(rng, "abc")
    ensemble.vocabularies[1] = Vocabulary(Strings.from_iterable(names))
    assert_round_trip(ensemble)


def test_no_trees_and_no_known_categories(rng):
    assert_round_trip(replace(make_categorical_ensemble(rng), trees=[], vocabularies={1: make_vocabulary()}))


def test_large_feature_ids_are_renumbered(rng):
    ids = [7, 2**24, 2**64 - 1]
    ensemble = make_random_ensemble(
        rng, schema=Schema(), n_features=2**64, trees=[make_random_tree(rng, ids, 5)]
    )
    assert_round_trip(ensemble)
    learner = json.loads(serialize_model(ensemble))["learner"]
    assert learner["learner_model_param"]["num_feature"] == "3"
    assert json.loads(learner["attributes"]["ooc_boost_feature_ids"]) == ids


@pytest.mark.parametrize("read_bytes", [7, 64, 1 << 20])
def test_a_reformatted_file_loads(rng, monkeypatch, read_bytes):
    monkeypatch.setattr(json_format, "_READ_BYTES", read_bytes)
    text = serialize_model(make_categorical_ensemble(rng))
    pretty = json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n")
    assert serialize_model(deserialize_model(pretty.encode("utf-8-sig"))) == text


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_saving_and_loading_never_hold_the_whole_text(rng, tmp_path, name):
    ensemble = make_random_ensemble(
        rng, trees=[make_random_tree(rng, range(5), 9, split_probability=1)] * 200
    )
    path = tmp_path / name
    tracemalloc.start()
    try:
        save_model(ensemble, path)
        saving_peak = tracemalloc.get_traced_memory()[1]
        loaded = load_model(path)
        retained_bytes, loading_peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(loaded.trees) == 200
    assert max(saving_peak, loading_peak - retained_bytes) < path.stat().st_size / 3


def test_a_failed_save_leaves_the_old_model(rng, tmp_path):
    ensemble = make_random_ensemble(rng)
    path = tmp_path / "model.json"
    save_model(ensemble, path)
    broken = replace(ensemble, trees=[*ensemble.trees, replace(ensemble.trees[0], gain="?")])
    with pytest.raises(ValueError, match="could not convert"):
        save_model(broken, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == serialize_model(ensemble)


@pytest.mark.parametrize(
    "text", [b"", b"1 1:0.5\n", b"PAR1\xff", b"{}", b"[]", b'{"learner":3}', b'{"a":' * 10**5], ids=len
)
def test_other_files_are_rejected(text):
    with pytest.raises(InputError, match=r"m\.json is damaged or not a model"):
        deserialize_model(text, "m.json")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the model .*absent\.json: No such file"):
        load_model(tmp_path / "absent.json")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("left_children", 0, "child index is out of range"),
        ("left_children", 2**32 + 1, "child index is out of range"),
        ("left_children", 3, "right child does not follow"),
        ("left_children", 1.5, "not of integers"),
        ("split_indices", 3, "feature is out of range"),
        ("split_indices", -1, "feature id is negative"),
        ("categories", 2**24, "code is out of range"),
        ("categories", 9, "has no name"),
        ("categories_sizes", 10**6, "category lists do not match"),
        ("categories_nodes", 10**6, "category lists do not match"),
    ],
)
def test_a_corrupt_tree_is_rejected(rng, key, value, message):
    document = json.loads(serialize_model(make_categorical_ensemble(rng)))
    document["learner"]["gradient_booster"]["model"]["trees"][0][key][0] = value
    with pytest.raises(InputError, match=message):
        deserialize_model(json.dumps(document).encode())


def test_a_newer_format_asks_for_an_upgrade(rng):
    text = serialize_model(make_random_ensemble(rng)).replace(b'format\\": 1', b'format\\": 2')
    with pytest.raises(InputError, match="Upgrade"):
        deserialize_model(text)


@pytest.mark.parametrize("name", ["m.json", "m.ubj"])
def test_any_corruption_gives_a_traversable_model_or_a_clear_error(rng, name):
    ensemble = make_categorical_ensemble(rng)
    ensemble.trees[2:] = [make_random_tree(rng, [0], 2, LARGE)]
    save_model(ensemble, name)
    text = Path(name).read_bytes()
    rows = to_dense(make_random_values(rng, 9, 3, np.arange(4.0)))
    fragments = [
        b"",
        b"-",
        b"9",
        b"1",
        b"99999999999",
        b"[",
        b"]",
        b"{",
        b"}",
        b'"',
        b",",
        b"null",
        b"e9",
        b"\xff",
    ]
    n_loaded = 0
    for trial in range(1500):
        offset = rng.integers(len(text))
        suffix = (
            fragments[rng.integers(len(fragments))] + text[offset + rng.integers(3) :] if trial % 10 else b""
        )
        try:
            loaded = deserialize_model(text[:offset] + suffix)
            leaves = Predictor(loaded.trees, loaded.vocabularies).predict_leaves(rows)
        except InputError:
            continue
        n_loaded += 1
        np.testing.assert_array_equal(leaves, predict_reference_leaves(loaded.trees, rows))
        json.dumps([summarize_model(loaded), format_tree(loaded, 0)], allow_nan=False)
    assert 30 < n_loaded < 1000
