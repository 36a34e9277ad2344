"""A run with other sampling settings, on the same `hist` pages."""

from dataclasses import replace
from typing import Any

from ooc_boost.boosting.training_data import TrainingData, create_builder_config
from ooc_boost.params import TrainParams
from ooc_boost.trees.hist.builder import HistBuilder
from ooc_boost.trees.registry import get_builder_class

UNSAMPLED_SETTINGS: dict[str, Any] = {
    "sampling_method": "uniform",
    "subsample": 1.0,
    "resample_interval": 1,
    "full_rounds": 0,
}


def has_row_sample(params: TrainParams) -> bool:
    """Return whether the trees grow on a copy of sampled rows, and not on the pages."""
    is_gradient_based = params.sampling_method == "gradient_based" and params.subsample < 1
    return params.tree_method == "hist" and (is_gradient_based or params.resample_interval > 1)


def create_variant(data: TrainingData, **settings: Any) -> TrainingData:
    """Return `data` under `settings` that do not affect its pages. Its builder must not be closed."""
    spec = data.spec.with_params(**settings)
    builder_class = get_builder_class(spec.params)
    assert isinstance(data.builder, HistBuilder) and issubclass(builder_class, HistBuilder)
    reader = data.builder.page_reader
    config = create_builder_config(spec, data.context, rebuild=False)
    return replace(data, spec=spec, builder=builder_class(config, reader.pages, reader.page_indices))


def count_local_rows(data: TrainingData) -> float:
    """Return the training rows of this rank, extrapolated if `data` is a sample."""
    offsets = data.builder.page_row_offsets
    return float(offsets[-1] - offsets[0]) * data.spec.scale
