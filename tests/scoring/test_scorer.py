import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special

from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.scoring import Scorer
from ooc_boost.sources import Rows
from tests.model.forests import (
    make_random_ensemble,
    make_random_values,
    predict_reference_margins,
    to_dense,
    to_sparse,
)


def test_the_outputs_of_a_multiclass_model(rng):
    ensemble, values = make_random_ensemble(rng, "multi:softprob"), make_random_values(rng, 50, 5)
    margins, scorer = (
        predict_reference_margins(ensemble.trees, to_dense(values), ensemble.base_score).T,
        Scorer(ensemble),
    )
    np.testing.assert_array_equal(scorer.predict(values, "margin"), margins)
    np.testing.assert_allclose(scorer.predict(values), scipy.special.softmax(margins, axis=1), rtol=1e-5)
    assert scorer.predict(values, "label").tolist() == ["abc"[best] for best in margins.argmax(axis=1)]
    assert scorer.predict(values, "leaves").shape == (50, 12)
    assert scorer.predict(values[:0]).shape == (0, 3)


@pytest.mark.parametrize(("classes", "kind"), [((-1.0, 1.0), "i"), ((0.5, 2.0), "f"), ((False, True), "b")])
def test_binary_labels_have_the_users_type(rng, classes, kind):
    scorer = Scorer(make_random_ensemble(rng, "binary:logistic", classes=classes, base_score=(0.5,)))
    values = make_random_values(rng, 50, 5)
    labels = scorer.predict(values, "label")
    assert labels.dtype.kind == kind
    np.testing.assert_array_equal(labels, np.where(scorer.predict(values, "margin") > 0, *classes[::-1]))


def test_an_offset_replaces_the_base_score(rng):
    ensemble, values = make_random_ensemble(rng, "count:poisson"), make_random_values(rng, 20, 5)
    margins = Scorer(ensemble).predict(Rows(values, offset=np.full(20, 3.0)), "margin")
    np.testing.assert_array_equal(
        margins, predict_reference_margins(ensemble.trees, to_dense(values), [3])[0]
    )


def test_large_data_of_every_kind_gives_what_small_batches_give(rng, tmp_path):
    scorer, values = Scorer(make_random_ensemble(rng, n_rounds=100)), make_random_values(rng, 30_000, 5)
    expected = np.concatenate([scorer.predict(part) for part in np.split(values, 30)])
    frame = pd.DataFrame(values, columns=[f"x{number}" for number in range(5)]).iloc[:, ::-1]
    frame.to_parquet(tmp_path / "rows.parquet")
    entries = to_sparse(to_dense(values))
    matrix = scipy.sparse.csr_array((entries.values, entries.ids.astype(int), entries.row_starts))
    for data in (values, matrix, frame, iter(np.split(values, 3)), tmp_path / "rows.parquet"):
        np.testing.assert_array_equal(scorer.predict(data, threads=3, scratch=tmp_path), expected)


@pytest.mark.parametrize("n_columns", [4, 6])
def test_an_array_of_another_width_is_refused(rng, n_columns):
    scorer = Scorer(make_random_ensemble(rng, schema=Schema()))
    for data in (np.zeros((1, n_columns)), [[0] * n_columns], np.zeros((20_000, n_columns))):
        with pytest.raises(InputError, match=f"{n_columns} columns, but the model has 5"):
            scorer.predict(data)


def test_outputs_that_do_not_exist_are_refused(rng):
    scorer = Scorer(make_random_ensemble(rng))
    with pytest.raises(InputError, match="no classes"):
        scorer.predict(np.zeros((1, 5)), "label")
    with pytest.raises(InputError, match="Did you mean 'margin'"):
        scorer.predict(np.zeros((1, 5)), "margins")
