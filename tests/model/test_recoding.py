import numpy as np

from ooc_boost import train
from ooc_boost.model import Predictor
from ooc_boost.model.inference.recoding import recode_categories
from ooc_boost.sources import to_prediction_batch
from tests.datasets import get_ignored_columns, make_mixed_table


def test_sparse_and_coded_rows_reach_the_leaves_of_dense_ones():
    model = train(make_mixed_table(300).drop_columns(get_ignored_columns("y")), label="y", rounds=4).ensemble
    predictor = Predictor(model.trees, model.vocabularies)
    assert model.vocabularies.keys() <= set(predictor.feature_ids.tolist())
    # These rows have their dictionaries in another order, and cities that training did not see.
    dense = to_prediction_batch(make_mixed_table(2000, seed=5), model.schema).features
    sparse = dense.to_sparse()
    coded = [recode_categories(features, model.vocabularies) for features in (dense, sparse)]
    assert (coded[0].values[:, -2] == -1).any()
    for features in (sparse, *coded):
        np.testing.assert_array_equal(predictor.predict_leaves(features), predictor.predict_leaves(dense))
