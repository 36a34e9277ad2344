"""The methods of a model that write predictions and explain them."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any

from ooc_boost.api.explanation import ExplainableModel
from ooc_boost.errors import InputError
from ooc_boost.runtime.messages import convert_method_errors
lazy from ooc_boost.api.context import PathArgument, open_context
lazy from ooc_boost.api.stores import get_store_path
lazy from ooc_boost.explanation import aggregation, arrays
lazy from ooc_boost.explanation.columns import ContributionColumns, ContributionOptions
lazy from ooc_boost.explanation.explainer import Explainer
lazy from ooc_boost.explanation.shap_export import import_explanation_class, to_shap_explanation
lazy from ooc_boost.explanation.summary import ContributionSummary
lazy from ooc_boost.fileio.container import translate_write_errors
lazy from ooc_boost.fileio.locations import parse_location
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.scoring.predict_file import has_nested_columns, predict_to_file
lazy from ooc_boost.scoring.writers import WideParquetWriter
lazy from ooc_boost.sources import Rows, Source


@convert_method_errors
class PredictionMethods(ExplainableModel):
    def predict_to_file(
        self,
        data: Any,
        output: PathArgument,
        *,
        keep: Sequence[str] = (),
        margin: bool = False,
        leaves: bool = False,
        contribs: bool = False,
        dense_contribs: bool = False,
        top_contribs: int = 0,
        escape_formulas: bool = True,
        overwrite: bool = False,
        config: PathArgument | None = None,
        quiet: bool | None = None,
        **settings: Any,
    ) -> int:
        """Stream predictions to CSV or Parquet, and return how many rows there were.

        `contribs` adds all SHAP values, and `top_contribs` that many of each row's largest.
        """
        _validate_count("top_contribs", top_contribs)
        keep = [keep] if isinstance(keep, str) else keep
        location = parse_location(output)
        with open_context(settings, config, quiet) as context:
            columns, footer_bytes = None, 0
            if contribs or dense_contribs or top_contribs:
                explainer, source = self._open_explained_data(data, context, keep)
                options = ContributionOptions(contribs or dense_contribs, dense_contribs, top_contribs)
                columns = ContributionColumns(explainer, options, nested=has_nested_columns(location))
                if has_nested_columns(location):
                    footer_bytes = WideParquetWriter.estimate_min_memory(
                        len(columns.names), source.estimated_rows or 0
                    )
                scorer = explainer.scorer
                batches, memory = self._read_explained_batches(
                    explainer, source, context, columns.bytes_per_row, footer_bytes
                )
                memory += footer_bytes
            else:
                scorer, source = self._open_data(data, context, with_targets=False, keep=keep)
                batches, memory = self._read_batches(scorer, source, context)
            store = get_store_path(data)
            inputs = [file.path for file in source.files] if store is None else [str(store)]
            with (
                closing(batches),
                context.reporter.track_progress("Predicting", source.total_bytes, "byte") as advance,
                translate_write_errors(location),
            ):
                return predict_to_file(
                    scorer,
                    batches,
                    location,
                    workers=context.workers,
                    memory=memory,
                    inputs=inputs,
                    keep=keep,
                    margin=margin,
                    leaves=leaves,
                    extra_columns=columns,
                    footer_bytes=footer_bytes,
                    escape_formulas=escape_formulas,
                    overwrite=overwrite,
                    progress=advance,
                    reporter=context.reporter,
                    check_rows=lambda count: source.finish(count, "Prediction", context.reporter),
                )

    def explain(
        self, data: Any, *, config: PathArgument | None = None, quiet: bool | None = None, **settings: Any
    ) -> Any:
        """Return the SHAP values of all rows as a `shap.Explanation`, which shap's plots accept."""
        import_explanation_class()
        with open_context(settings, config, quiet) as context:
            explainer, source = self._open_explained_data(data, context)
            with self._open_scan(explainer, source, context, explainer.bytes_per_row) as scan:
                contributions = aggregation.collect_contributions(explainer, scan)
            source.finish(len(contributions.bias), "Explanation", context.reporter)
        return to_shap_explanation(explainer, contributions)

    def summarize_contribs(
        self,
        data: Any,
        *,
        sample: int | None = None,
        row: int | None = None,
        config: PathArgument | None = None,
        quiet: bool | None = None,
        **settings: Any,
    ) -> ContributionSummary:
        """Stream `data` to get the mean absolute SHAP values, and `sample` random rows for plots.

        The default `sample` is up to 2,000. With `row`, only the row with that index is explained.
        """
        with open_context(settings, config, quiet) as context:
            return self._summarize(*self._open_explained_data(data, context), context, sample, row)

    def _summarize(
        self,
        explainer: Explainer,
        source: Source,
        context: ExecutionContext,
        sample: int | None,
        row: int | None,
    ) -> ContributionSummary:
        for name, value in (("sample", sample), ("row", row)):
            _validate_count(name, 0 if value is None else value)
        if sample is None:
            sample = aggregation.choose_sample_rows(explainer) if row is None else 1
        sizes = aggregation.estimate_summary_bytes(explainer, sample)
        with self._open_scan(explainer, source, context, *sizes) as scan:
            if row is not None:
                return aggregation.summarize_batches(explainer, scan.select_row(row), sample, first_row=row)
            summary = aggregation.summarize_batches(explainer, scan, sample)
        source.finish(summary.row_count, "Explanation", context.reporter)
        return summary

    def _predict_contributions(
        self, data: Any, settings: Mapping[str, Any], *, is_dense: bool = False
    ) -> Any:
        """Return the SHAP values as float32[rows, features + 1], or [rows, outputs, features + 1].

        The last column is the bias. For a sparse matrix, and for the files of a wide model, the result is a
        `scipy.sparse.csr_array`, or a list with one for each output, unless `is_dense`.
        """
        with open_context(settings, None, quiet=None) as context:
            explainer, source = self._open_explained_data(data, context)
            is_sparse = not is_dense and (
                _is_sparse_matrix(data) or (explainer.is_wide and not source.is_dense_array)
            )
            row_bytes = arrays.estimate_row_bytes(explainer, is_sparse=is_sparse)
            with self._open_scan(explainer, source, context, row_bytes) as scan:
                if is_sparse:
                    matrices = arrays.compute_sparse_arrays(explainer, scan)
                    result, row_count = matrices if len(matrices) > 1 else matrices[0], matrices[0].shape[0]
                else:
                    result = arrays.compute_dense_array(explainer, scan)
                    row_count = len(result)
            source.finish(row_count, "Explanation", context.reporter)
            return result


def _is_sparse_matrix(data: Any) -> bool:
    features = data.features if isinstance(data, Rows) else data[0] if isinstance(data, tuple) else data
    return hasattr(features, "tocsr")


def _validate_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{name} cannot be {value!r}: it must be a whole number, 0 or more.")
