"""The training data of a trial, derived from that of the study without copying any page."""

from collections.abc import Sequence
from dataclasses import replace

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.training_data import TrainingData, create_builder_config, derive_model_template
from ooc_boost.pipeline.shared_passes import SharedPages
from ooc_boost.trees.constraints import FeatureSelector
from ooc_boost.trees.hist.builder import HistBuilder


def create_trial_data(
    data: TrainingData, spec: TrainingSpec, shared_pages: Sequence[SharedPages | None] = ()
) -> TrainingData:
    """Return `data` for the trial `spec`.

    `shared_pages` has the training pages and then each validation set's. Planning memory needs none.
    """
    assert isinstance(data.builder, HistBuilder)
    training_pages, *validation_pages = shared_pages or [None] * (1 + len(data.validation_pages))
    config = create_builder_config(spec, data.context, rebuild=False)
    builder = data.builder.with_config(config, training_pages)
    feature_selector = FeatureSelector(
        spec.params,
        spec.store.schema,
        builder.feature_ids,
        spec.objective.n_outputs,
        spec.features,
        spec.store.manifest.n_columns,
    )
    return replace(
        data,
        spec=spec,
        builder=builder,
        feature_selector=feature_selector,
        model_template=derive_model_template(data, spec),
        validation_pages=[
            replace(pages, shared_pages=shared)
            for pages, shared in zip(data.validation_pages, validation_pages, strict=True)
        ],
    )
