"""Opening the data of an evaluation that has a segment column or a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ooc_boost.api.scoring_sources import open_scoring_source
from ooc_boost.api.stores import get_store_path
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError, suggest_name
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.scoring.scorer import Scorer, check_source_width
from ooc_boost.scoring.segment_keys import SegmentColumn, find_feature_id
from ooc_boost.scoring.shared_input import ModelInput, merge_schemas, validate_baseline
from ooc_boost.sources import Source, is_file_argument
from ooc_boost.sources.formats import detect_format
from ooc_boost.sources.listing import find_files
from ooc_boost.sources.matching import DeferredMatcher
from ooc_boost.store.manifest import MANIFEST, Manifest

# What segments, a baseline's margins and AUC usually need beyond MIN_SCORING_BYTES.
_SEGMENT_ALLOWANCE_BYTES = 48 << 20


@dataclass(frozen=True)
class SharedSource:
    """One source for all models. Its batches keep their category names, which each model matches itself."""

    source: Source
    inputs: Sequence[ModelInput]
    segment_column: SegmentColumn | None


def open_shared_source(
    scorer: Scorer, baseline: Scorer | None, by: str | None, data: Any, context: ExecutionContext
) -> SharedSource:
    """Open `data` with the features of `scorer` and `baseline`, and the column `by`."""
    options = context.settings.inputs
    schema = scorer.ensemble.schema
    scorers = [scorer]
    if baseline is not None:
        validate_baseline(scorer, baseline)
        schema = merge_schemas(schema, baseline)
        scorers.append(baseline)
    column = None
    if by is not None:
        schema = _add_stored_column(schema, by, data)
        column = SegmentColumn(by, schema, options)
    inputs = [ModelInput(item, schema, options) for item in scorers]
    feature_ids = frozenset().union(*(model_input.shared_ids for model_input in inputs))
    if column is not None and column.feature_id is not None:
        feature_ids |= {column.feature_id}
    kept_names = [column.name] if column is not None and column.is_kept else []
    feature_count = len(schema.columns or ()) or scorer.ensemble.n_features
    try:
        source = open_scoring_source(
            schema, feature_count, data, context, with_targets=True, keep=kept_names, columns=feature_ids
        )
    except InputError as error:
        # The readers report a kept column under the name of the flag of `predict`.
        if not kept_names or not ("--keep" in str(error) or "for 'keep'" in str(error)):
            raise
        if "which --keep names" in str(error):
            raise InputError(str(error).replace("--keep", "--by")) from None
        hint = "a feature by its name" if schema.columns else "a feature by its index, such as f0,"
        raise InputError(f"The data has no named columns, so --by takes {hint} or the label.") from None
    for item in scorers:
        check_source_width(source, item.ensemble)
    if column is not None:
        if schema.columns is None and 0 < source.n_columns <= (column.feature_id or 0):
            raise InputError(f"The data has {source.n_columns} columns, so there is no feature {by!r}.")
        if column.is_kept and is_file_argument(data):
            column.has_text_cells = detect_format(find_files(data), options) != "parquet"
    source.matcher = DeferredMatcher([item.matcher for item in scorers])
    return SharedSource(source, inputs, column)


def estimate_input_bytes(data: Any, context: ExecutionContext, ensemble: Ensemble) -> int:
    """Return the memory to leave for reading `data` and for segments, while `ensemble` is still loading."""
    if get_store_path(data) is None and not is_file_argument(data):
        return _SEGMENT_ALLOWANCE_BYTES  # Opening a stream would consume its first batch.
    source = open_scoring_source(ensemble.schema, ensemble.n_features, data, context, with_targets=False)
    return source.min_memory + _SEGMENT_ALLOWANCE_BYTES


def _add_stored_column(schema: Schema, name: str, data: Any) -> Schema:
    """If `data` is a store, return `schema` with the store's column `name` as a feature."""
    path = get_store_path(data)
    if path is None or find_feature_id(schema, name) is not None or name in (schema.label, schema.weight):
        return schema
    stored = Manifest.load(path / MANIFEST).schema
    columns = {column.name: column for column in stored.columns or ()}
    if name not in columns:
        raise InputError(
            f"The store {path} has no feature {name!r}.{suggest_name(name, columns)} On a store, --by takes "
            "a feature, the label or the weight. For another column, evaluate the source files."
        )
    return schema if schema.columns is None else replace(schema, columns=(*schema.columns, columns[name]))
