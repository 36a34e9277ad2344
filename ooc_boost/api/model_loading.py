"""Loading a model file within the memory limit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ooc_boost.runtime.memory import MIB
from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.api.context import PathArgument
lazy from ooc_boost.kernels.compiler import load_compiler
lazy from ooc_boost.model import Ensemble, Predictor
lazy from ooc_boost.model.inference.predictor import estimate_predictor_bytes
lazy from ooc_boost.model.selection import drop_unselected_features, renumber_features
lazy from ooc_boost.model.sizes import TreeCounts, batch_trees, get_metadata_bytes, require_model_memory
lazy from ooc_boost.model.xgboost_format.loading import ModelFile, open_model
lazy from ooc_boost.runtime.context import ExecutionContext
lazy from ooc_boost.scoring.scorer import Scorer, has_only_selected_features

MIN_SCORING_BYTES = 40 * MIB
# What ingesting, training or evaluating usually needs besides the model, for an error to suggest a limit.
TYPICAL_WORKING_BYTES = 128 * MIB
# A larger predictor is checked with the reader's memory before it is built, and may use the process reserve.
LARGE_PREDICTOR_BYTES = 8 * MIB
_SMALL_FILE_BYTES = 16 * MIB
_THREAD_SCRATCH_BYTES = 5 * MIB  # twice the usual maximum of `Predictor.memory_per_thread`
_MIN_SEGMENT_BYTES = 8 * MIB  # Two segments and the layout's buffers fit in MIN_SCORING_BYTES.


@contextmanager
def open_model_file(path: PathArgument, context: ExecutionContext) -> Iterator[ModelFile]:
    """Open a model file and read its header. Raises if parsing it would exceed the memory limit."""

    def check_memory(size: int, counts: TreeCounts) -> None:
        budget = context.budget.with_future_requirement(size + counts.resident_bytes + TYPICAL_WORKING_BYTES)
        require_model_memory(budget, size, f"load the model {path}")

    with open_model(path, check_memory, context.settings.resources.scratch) as model_file:
        _warn_unused_rounds(model_file, path, context.reporter)
        yield model_file


def _warn_unused_rounds(model_file: ModelFile, path: PathArgument, reporter: Reporter) -> None:
    best_count, total_count = model_file.header.best_round_count, model_file.header.round_count
    if best_count < total_count:
        reporter.warn(
            f"Using the first {best_count} of the {total_count} rounds in {path}, as its "
            "best_iteration says. "
            "To use all, call booster.set_attr(best_iteration=None) in XGBoost before saving."
        )


def load_small_ensemble(path: PathArgument) -> Ensemble | None:
    """Load a file that is too small to need a memory check, which delays start-up. Otherwise return None."""
    if not Path(path).is_file() or Path(path).stat().st_size > _SMALL_FILE_BYTES:
        return None
    with open_model(Path(path)) as model_file:
        _warn_unused_rounds(model_file, path, Reporter(quiet=True))
        return model_file.read_ensemble()


def load_ensemble(path: PathArgument, context: ExecutionContext) -> Ensemble:
    with open_model_file(path, context) as model_file:
        require_model_memory(context.budget, model_file.ensemble_bytes, f"load the model {path}")
        return model_file.read_ensemble()


def load_scorer(
    path: PathArgument, data: Any, context: ExecutionContext, get_reader_bytes: Callable[[Ensemble], int]
) -> Scorer:
    """Build the predictor from one segment of trees at a time, which needs a third of the trees' memory."""
    with open_model_file(path, context) as model_file:
        ensemble = model_file.header.ensemble
        trees = model_file.iter_trees()
        counts = model_file.counts
        if has_only_selected_features(ensemble, data):
            trees = renumber_features(trees, ensemble.selected_features or ())
            ensemble = drop_unselected_features(ensemble)
        other_bytes = get_metadata_bytes(ensemble) + model_file.decoding_bytes + MIN_SCORING_BYTES
        max_segment_count = counts.resident_bytes // _MIN_SEGMENT_BYTES + 1
        predictor_bytes = estimate_predictor_bytes(counts, ensemble, max_segment_count)
        if (
            predictor_bytes > LARGE_PREDICTOR_BYTES
            or predictor_bytes + other_bytes > context.budget.free_bytes
        ):
            other_bytes += get_reader_bytes(ensemble)
        size = predictor_bytes + other_bytes
        load_compiler()  # before memory is measured
        predictor = Predictor([], ensemble.vocabularies)
        purpose = f"apply the model {path} to this data"
        budget = require_model_memory(
            context.budget.with_future_requirement(size + _THREAD_SCRATCH_BYTES), size, purpose
        )
        for segment in batch_trees(trees, _MIN_SEGMENT_BYTES + (budget.free_bytes - size) // 3):
            predictor.append_trees(segment)
            if (
                predictor.memory + other_bytes > budget.free_bytes
            ):  # The trees use more features than estimated.
                full_bytes = predictor.memory * counts.trees // predictor.n_trees
                budget.require(full_bytes + other_bytes, purpose)
            del segment
    context.budget.release()
    return Scorer(ensemble, predictor)
