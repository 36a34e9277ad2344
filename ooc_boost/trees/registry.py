"""Selecting the `TreeBuilder` for the parameters `tree_method` and `proposal`."""

from ooc_boost.params import TrainParams
from ooc_boost.trees.builder import TreeBuilder
from ooc_boost.trees.hist.builder import HistBuilder
from ooc_boost.trees.hist.resampled_builder import ResampledHistBuilder

# Most runs use hist, and need not import the other methods.
lazy from ooc_boost.trees.approx.builder import GlobalApproxBuilder, LocalApproxBuilder
lazy from ooc_boost.trees.exact.builder import ExactBuilder


def get_builder_class(params: TrainParams) -> type[TreeBuilder]:
    if params.tree_method == "exact":
        return ExactBuilder
    if params.tree_method == "approx":
        return LocalApproxBuilder if params.proposal == "local" else GlobalApproxBuilder
    return HistBuilder if params.resample_interval == 1 else ResampledHistBuilder
