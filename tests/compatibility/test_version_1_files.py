"""Files that version 0.1.0 (commit 9ac1677) wrote keep working. Never regenerate `golden/`.

| File | How 0.1.0 made it |
|---|---|
| store | `ingest train.csv --label y --block-rows 64` |
| model.json | `train store --rounds 4` with PARAMS; predictions.json is its output for train.csv |
| store.checkpoint | `train store` with PARAMS, interrupted after round 3 |
| continued.checkpoint | The same with `--init-model model.json`, interrupted after round 7 |
| csv.checkpoint, parquet.checkpoint | `train FILE --label y --codec none` with PARAMS, after round 3 |

The last two use no codec, since a store's identity depends on the bytes that the compressor produces.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost import ingestion
from ooc_boost.params import InputOptions
from tests.datasets import get_comparable_trees

GOLDEN = Path(__file__).with_name("golden")
PARAMS = {"max_depth": 3, "subsample": 0.8, "valid_fraction": 0.2}

# The source file of the golden store is absent.
pytestmark = pytest.mark.filterwarnings("ignore:.*source files:ooc_boost.OocBoostWarning")


@pytest.fixture(autouse=True)
def golden_copy(tmp_path):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)


def test_the_store_opens_and_trains_the_recorded_model():
    store = ooc_boost.Store("store")
    assert (store.n_rows, store.verify().n_blocks) == (200, 4)
    trained = ooc_boost.train(store, rounds=4, **PARAMS)
    assert np.array_equal(
        trained.predict("train.csv"), ooc_boost.Model.load("model.json").predict("train.csv")
    )


def test_the_store_recognises_its_source_and_accepts_new_rows():
    with pytest.warns(ooc_boost.OocBoostWarning, match="is a copy"):
        assert ooc_boost.ingest("train.csv", "store", append=True).n_rows == 200
    Path("new.csv").write_text("".join(Path("train.csv").read_text().splitlines(keepends=True)[:11]))
    assert ooc_boost.ingest("new.csv", "store", append=True).n_rows == 210


@pytest.mark.parametrize("source", ["train.csv", "train.parquet"])
def test_the_model_gives_its_recorded_predictions(source):
    model = ooc_boost.Model.load("model.json")
    assert any(tree.categories for tree in model.ensemble.trees)
    expected = json.loads(Path("predictions.json").read_text())
    np.testing.assert_allclose(model.predict(source), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "data", "settings", "expected_rounds"),
    [
        ("store", "store", {}, [4, 5, 6]),
        ("continued", "store", {"init_model": "model.json"}, [8, 9, 10]),
        ("csv", "train.csv", {"label": "y", "codec": "none"}, [4, 5, 6]),
        ("parquet", "train.parquet", {"label": "y", "codec": "none"}, [4, 5, 6]),
    ],
)
def test_the_checkpoint_resumes_to_the_trees_of_an_uninterrupted_run(name, data, settings, expected_rounds):
    Path(f"{name}.checkpoint").rename("m.json.checkpoint")
    settings = {"rounds": 6, **PARAMS, **settings}
    reports = []
    resumed = ooc_boost.train(data, model="m.json", callbacks=[reports.append], **settings)
    assert [report.round for report in reports] == expected_rounds
    assert get_comparable_trees(resumed) == get_comparable_trees(ooc_boost.train(data, **settings))


def test_a_default_store_keeps_its_name():
    assert (
        ingestion.get_default_store_path("/data/train.csv", InputOptions(label="y")).name == "train-55b2a308"
    )
