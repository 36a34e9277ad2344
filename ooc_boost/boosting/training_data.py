"""Building the pages of a run: those of the tree method, and those of each validation set."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from ooc_boost.boosting.forecast.block_sample import BlockSample
from ooc_boost.boosting.near_duplicates import describe_near_duplicate_categories
from ooc_boost.boosting.provenance import collect_params, create_training_record
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.validation_pages import ValidationPages, write_validation_pages
from ooc_boost.gradients.updater import can_use_int64
from ooc_boost.model import Ensemble
from ooc_boost.model.tree import find_used_feature_ids
from ooc_boost.params.combinations import validate_resampling
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.scoring.scorer import check_source_width
from ooc_boost.trees.builder import BuilderConfig, TreeBuilder
from ooc_boost.trees.constraints import FeatureSelector, resolve_feature_ids
from ooc_boost.trees.registry import get_builder_class


@dataclass(frozen=True)
class TrainingData:
    """The pages of a run, and what is known once they exist. No row state is allocated yet."""

    spec: TrainingSpec
    context: ExecutionContext
    builder: TreeBuilder  # owns the training pages
    feature_selector: FeatureSelector
    model_template: Ensemble  # the schema, classes and vocabularies of the models; it has no trees
    validation_pages: Sequence[ValidationPages]


@contextmanager
def build_training_data(
    spec: TrainingSpec, context: ExecutionContext, *, rebuild: bool = False
) -> Iterator[TrainingData]:
    """Sketch and bin the store, or open its cached pages unless `rebuild`. Then page the validation sets."""
    validate_resampling(spec.params)
    store = spec.store
    config = create_builder_config(spec, context, rebuild=rebuild)
    with ExitStack() as stack:
        builder = stack.enter_context(closing(get_builder_class(spec.params).build(config)))
        if warning := describe_near_duplicate_categories(builder.vocabularies, store.schema):
            context.reporter.warn(warning)
        feature_selector = FeatureSelector(
            spec.params,
            store.schema,
            builder.feature_ids,
            spec.objective.n_outputs,
            spec.features,
            store.manifest.n_columns,
        )
        template = _create_model_template(spec, builder)
        if not isinstance(store, BlockSample):  # The models of timing trials are discarded.
            record = create_training_record(spec, context, builder.feature_ids, template.vocabularies)
            template = replace(template, params=collect_params(spec, context.settings), training=record)
        validation_context = replace(context, budget=context.budget.subtract(builder.feature_table_bytes))
        validation_pages = _build_validation_pages(spec, validation_context, template, stack)
        yield TrainingData(spec, context, builder, feature_selector, template, validation_pages)


def create_builder_config(spec: TrainingSpec, context: ExecutionContext, *, rebuild: bool) -> BuilderConfig:
    return BuilderConfig(
        store=spec.store,
        context=context,
        params=spec.params,
        scratch=spec.scratch,
        output_count=spec.objective.n_outputs,
        trees_per_round=spec.trees_per_round,
        may_use_int64=can_use_int64(
            spec.params, spec.objective, spec.objective_config.labels, spec.row_count
        ),
        initial_vocabularies=spec.initial_model.vocabularies if spec.initial_model else {},
        rebuild=rebuild,
        scale=spec.scale,
    )


def derive_model_template(data: TrainingData, spec: TrainingSpec) -> Ensemble:
    """Return the template for `spec`, which has the rows and pages of `data` but other parameters."""
    template = _create_model_template(spec, data.builder)
    params = collect_params(spec, data.context.settings)
    return replace(template, params=params, training=data.model_template.training)


def _create_model_template(spec: TrainingSpec, builder: TreeBuilder) -> Ensemble:
    initial_model = spec.initial_model
    feature_count = max(
        len(spec.store.schema.columns or ()),
        int(builder.feature_ids[-1]) + 1,
        spec.store.manifest.n_columns,
        initial_model.n_features if initial_model else 0,
    )
    return Ensemble(
        schema=spec.store.schema,
        objective=spec.objective_config.name,
        objective_params=spec.objective.saved_params,
        base_score=(0.0,) * spec.objective.n_outputs,
        n_features=feature_count,
        num_parallel_tree=spec.params.num_parallel_tree,
        classes=spec.objective_config.classes,
        vocabularies=(initial_model.vocabularies if initial_model else {}) | builder.vocabularies,
        selected_features=_get_selected_features(spec),
        category_types=initial_model.category_types if initial_model else {},
    )


def _get_selected_features(spec: TrainingSpec) -> tuple[int, ...] | None:
    """Return the ids of the only features that the model can use, or None if it may use any."""
    if spec.features is None:
        return None
    selected_ids = resolve_feature_ids(spec.features, spec.store.schema, "features").tolist()
    initial_ids = find_used_feature_ids(spec.initial_model.trees if spec.initial_model else ()).tolist()
    return tuple(dict.fromkeys([*selected_ids, *initial_ids]))


def _build_validation_pages(
    spec: TrainingSpec, context: ExecutionContext, template: Ensemble, stack: ExitStack
) -> list[ValidationPages]:
    for source in spec.validation_sources.values():
        check_source_width(source, template)
    page_sets = [
        stack.enter_context(closing(write_validation_pages(name, source, template, context, spec.scratch)))
        for name, source in spec.validation_sources.items()
    ]
    for pages in page_sets:
        for metric in spec.metrics:
            metric.validate_task(spec.objective.task, pages.has_groups)
    return page_sets
