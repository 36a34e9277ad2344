"""`approx` takes the best split among its candidates, and those are quantiles of the hessians."""

import numpy as np
import pytest
import xgboost

import ooc_boost
from ooc_boost.gradients.updater import FLOAT_GRADIENTS
from ooc_boost.trees.approx import builder
from ooc_boost.trees.approx.local_proposals import LocalFinder
from tests.datasets import get_comparable_trees, make_mixed_matrix
from tests.reference.candidates import compute_max_bin_fraction
from tests.reference.trainer import list_cut_candidates
from tests.trees.checking import (
    SETTINGS,
    format_settings_id,
    make_table_with_categories,
    train_checked,
    use_int16_gradients,
)

EPS = 0.1
# The sketch's error, and one bin for missing values or zero, add to eps.
MAX_BIN_FRACTION = 1.3 * EPS


def read_hessians(rows):
    return np.concatenate(
        [rows.state.read_field(page, FLOAT_GRADIENTS)[1] for page in range(rows.state.n_pages)], axis=1
    )


def train_approx_checked(monkeypatch, proposal, data, matrix, category_sizes=None, **settings):
    """Check the cuts that training proposes, and give them to the reference as its candidates."""
    proposals = {}
    propose_global = builder.SketchProposer.propose
    propose_local = LocalFinder._propose_cuts

    def record_global_cuts(self, round_mask):
        result = propose_global(self, round_mask)
        weights = read_hessians(self._rows).sum(axis=0)
        for feature in set(range(matrix.shape[1])) - set(category_sizes or ()):
            proposals[feature] = cuts = result[0].cuts.get_feature_cuts(feature).astype(float)
            assert (len(cuts) > 0) == (round_mask is None or round_mask[feature])
            assert len(cuts) <= 1 / EPS
            assert (
                len(cuts) == 0
                or compute_max_bin_fraction(matrix[:, feature], weights, cuts) <= MAX_BIN_FRACTION
            )
        return result

    def record_local_cuts(self, frontier, batch):
        bins = propose_local(self, frontier, batch)
        state = self._rows.state
        nodes = np.hstack([state.read_field(page, "node") for page in range(state.n_pages)])
        hessians = read_hessians(self._rows)
        for pair, key in enumerate(bins.keys.tolist()):
            node_index, feature = divmod(key, len(self.feature_ids))
            node = frontier.nodes[node_index]
            cuts = bins.cuts[bins.starts[pair] : bins.starts[pair + 1]]
            node_rows = np.flatnonzero((nodes[node["tree"]] == node["id"]) & (hessians[node["tree"]] > 0))
            values = matrix[node_rows, feature]
            assert len(cuts) <= 1 / EPS and np.isin(cuts[cuts != 0], values).all()
            assert (
                compute_max_bin_fraction(values, hessians[node["tree"], node_rows], cuts) <= MAX_BIN_FRACTION
            )
            proposals[int(node["tree"]), feature, node_rows.tobytes()] = cuts
        return bins

    def list_candidates(grower, feature, values, node, output):
        if proposal == "global":
            return list_cut_candidates(values, proposals[feature], grower.split_params.absent_is_zero)
        cuts = proposals.get((output, feature, node.rows.tobytes()))
        return [] if cuts is None else list_cut_candidates(values, cuts, grower.split_params.absent_is_zero)

    monkeypatch.setattr(builder.SketchProposer, "propose", record_global_cuts)
    monkeypatch.setattr(LocalFinder, "_propose_cuts", record_local_cuts)
    settings |= {"tree_method": "approx", "proposal": proposal, "sketch_eps": EPS, "block_rows": 300}
    return train_checked(monkeypatch, data, matrix, list_candidates, category_sizes, **settings).model


@pytest.fixture(params=["global", "local"])
def proposal(request):
    return request.param


@pytest.mark.parametrize("settings", SETTINGS, ids=format_settings_id)
def test_numeric_features(monkeypatch, proposal, settings):
    if len(settings) % 2:
        use_int16_gradients(monkeypatch)
    matrix, signal = make_mixed_matrix(1000)
    model = train_approx_checked(monkeypatch, proposal, (matrix, signal > 0), matrix, eta=0.8, **settings)
    assert sum(len(tree.splits) for tree in model.ensemble.trees) >= 2


@pytest.mark.parametrize(
    "settings", [{"label": "y", "weight": "w"}, {"label": "kind", "objective": "multi:softprob"}]
)
def test_categories_weights_and_classes(monkeypatch, proposal, settings):
    table, matrix, category_sizes, settings = make_table_with_categories(800, **settings)
    model = train_approx_checked(
        monkeypatch, proposal, table, matrix, category_sizes, max_depth=3, **settings
    )
    assert any(tree.categories for tree in model.ensemble.trees)


def test_candidates_follow_the_hessians(proposal):
    """Only the hessians show that the top hundredth of the column matters."""
    column = np.arange(10_000, dtype=np.float32)

    def compute_gradients(margin, label, *_):
        hessian = np.where(column >= 9900, 1000.0, 0.001)
        return (margin - label) * hessian, hessian

    model = ooc_boost.train(
        (column[:, None], (column >= 9950) * 2.5),
        custom_objective=compute_gradients,
        objective="reg:squarederror",
        tree_method="approx",
        proposal=proposal,
        sketch_eps=0.1,
        rounds=1,
        max_depth=1,
    )
    assert abs(model.ensemble.trees[0].threshold[0] - 9950) <= 6


def test_local_proposals_get_finer_with_depth():
    column = np.arange(4096, dtype=np.float32)[:, None]
    settings = {"tree_method": "approx", "sketch_eps": 0.25, "rounds": 1, "max_depth": 5, "reg_lambda": 0}
    trees = [
        ooc_boost.train((column, column[:, 0]), proposal=proposal, **settings).ensemble.trees[0]
        for proposal in ("global", "local")
    ]
    assert [len(tree.splits) for tree in trees] == [3, 31]


def test_the_loss_is_that_of_xgboost(proposal):
    matrix, signal = make_mixed_matrix(6000)
    settings = {"tree_method": "approx", "max_depth": 4, "max_bin": 64}
    predictions = ooc_boost.train((matrix, signal), proposal=proposal, rounds=15, **settings).predict(matrix)
    xgboost_model = xgboost.train({**settings, "nthread": 1}, xgboost.DMatrix(matrix, signal), 15)
    ratio = np.std(predictions - signal) / np.std(xgboost_model.inplace_predict(matrix) - signal)
    assert 0.95 < ratio < 1.02


def test_sketches_that_do_not_fit_are_built_in_batches(monkeypatch):
    table, _, _, settings = make_table_with_categories(1000, label="kind", objective="multi:softprob")
    settings |= {"tree_method": "approx", "proposal": "local", "sketch_eps": 0.2, "rounds": 1, "max_depth": 3}
    expected = ooc_boost.train(table, **settings)
    create_finder = builder.LocalApproxBuilder.create_split_finder

    def create_finder_with_min_memory(self, rows, granted):
        return create_finder(
            self,
            rows,
            {request.name: request.min_bytes for request in self.estimate_memory(rows.workers.n_threads)},
        )

    monkeypatch.setattr(builder.LocalApproxBuilder, "create_split_finder", create_finder_with_min_memory)
    assert get_comparable_trees(ooc_boost.train(table, **settings)) == get_comparable_trees(expected)
