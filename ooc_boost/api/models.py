"""The public `Model`."""

import copy
from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ooc_boost.api.context import PathArgument, open_context
from ooc_boost.api.evaluation import EvaluationMethods
from ooc_boost.api.model_loading import (
    load_ensemble,
    load_small_ensemble,
)
from ooc_boost.api.prediction import PredictionMethods
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import parse_location
from ooc_boost.kernels.jit import Array
from ooc_boost.runtime.messages import convert_method_errors
lazy from ooc_boost import model as models
lazy from ooc_boost.api.outputs import MODEL_FILE
lazy from ooc_boost.api.stores import get_store_path
lazy from ooc_boost.fileio.container import translate_write_errors
lazy from ooc_boost.fileio.output_guard import validate_output
lazy from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions
lazy from ooc_boost.model import Ensemble
lazy from ooc_boost.model.ensemble import Label
lazy from ooc_boost.model.inference.recoding import recode_categories
lazy from ooc_boost.model.selection import drop_unselected_features, renumber_features
lazy from ooc_boost.model.xgboost_format.saving import find_float64_features
lazy from ooc_boost.runtime.progress import Reporter
lazy from ooc_boost.scoring import Scorer
lazy from ooc_boost.scoring.feature_matrix import FeatureMatrixBuilder
lazy from ooc_boost.scoring.scorer import has_only_selected_features
lazy from ooc_boost.sources import CategoryMatcher, is_file_argument

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_FEATURES_SHOWN = 10


@convert_method_errors
class Model(PredictionMethods, EvaluationMethods):
    """Made by `train`, `cv` or `Model.load`. It can be pickled, and threads may share it."""

    _last_selection: tuple[range, Model] | None = None

    def __init__(
        self,
        ensemble: Ensemble,
        *,
        timing: dict[str, Any] | None = None,
        permissions: Permissions = UNRESTRICTED,
    ) -> None:
        self.ensemble = ensemble
        self.permissions = permissions  # of the files that it was made from; `save` allows no more
        self.timing = timing  # the timing report of its training, which is not saved

    @classmethod
    def load(cls, path: PathArgument, *, memory: int | str | None = None) -> Model:
        """A JSON or UBJSON model that ooc_boost or XGBoost saved. Raises if it exceeds `memory`."""
        if memory is not None or (ensemble := load_small_ensemble(path)) is None:
            with open_context({"memory": memory, "threads": 1}, None, quiet=True) as context:
                ensemble = load_ensemble(path, context)
        return cls(ensemble, permissions=Permissions.from_paths([parse_location(path)]))

    def save(self, path: PathArgument, *, overwrite: bool = False) -> None:
        """Write UBJSON if `path` ends in .ubj, and else JSON.

        Replacing a file that ooc_boost did not write needs `overwrite`.
        """
        location = parse_location(path)
        validate_output(location, MODEL_FILE, overwrite=overwrite)
        with translate_write_errors(location):
            models.save_model(self.ensemble, location, self.permissions)
        if names := find_float64_features(self.ensemble):
            shown = ", ".join(map(repr, names[:_MAX_FEATURES_SHOWN]))
            if len(names) > _MAX_FEATURES_SHOWN:
                shown += f" and {len(names) - _MAX_FEATURES_SHOWN} more"
            Reporter(quiet=True).warn(
                f"XGBoost may predict differently from {path}: it rounds to float32, which cannot hold the "
                f"thresholds on {shown}. Predictions with ooc-boost are not affected. For equal results, "
                "shift or rescale those features to below 16,777,216 before training."
            )

    def __repr__(self) -> str:
        return f"<ooc_boost.Model: {self.objective}, {self.n_rounds} rounds, {self.n_features} features>"

    def __getstate__(self) -> bytes:
        return models.serialize_model(self.ensemble)

    def __setstate__(self, text: bytes) -> None:
        self.ensemble = models.deserialize_model(text)
        self.timing = None
        self.permissions = UNRESTRICTED

    @property
    def objective(self) -> str:
        return self.ensemble.objective

    @property
    def classes(self) -> tuple[Label, ...] | None:
        """A classifier's labels, in the order of its probabilities."""
        return None if self._scorer.classes is None else tuple(self._scorer.class_labels.tolist())

    @property
    def n_features(self) -> int:
        return self.ensemble.n_features

    @property
    def feature_names(self) -> list[str] | None:
        """None if the features have only indices."""
        columns = self.ensemble.schema.columns
        return None if columns is None else [column.name for column in columns]

    @property
    def params(self) -> dict[str, Any]:
        """The parameters of training. Empty if the model does not record them."""
        return copy.deepcopy(self.ensemble.params)

    @property
    def n_rounds(self) -> int:
        return self.ensemble.n_rounds

    @property
    def best_iteration(self) -> int:
        """The index of the last round. After early stopping that is the best, as later ones are dropped."""
        return self.n_rounds - 1

    def __getitem__(self, rounds: int | slice) -> Model:
        """A model of the base score and these rounds, counted from 0. It shares the trees."""
        if isinstance(rounds, slice):
            selected = range(self.n_rounds)[rounds]
        elif -self.n_rounds <= rounds < self.n_rounds:
            selected = range(rounds % self.n_rounds, rounds % self.n_rounds + 1)
        else:
            raise IndexError(f"There is no round {rounds}. The model has {self.n_rounds}, numbered from 0.")
        return Model(self.ensemble.select_rounds(selected), permissions=self.permissions)

    def _select_iterations(self, iteration_range: tuple[int, int]) -> Model:
        """Return the model of the rounds `iteration_range`. The last one is cached with its predictor."""
        start, stop = iteration_range
        rounds = range(start, stop or self.n_rounds)
        if not 0 <= rounds.start <= rounds.stop <= self.n_rounds:
            raise InputError(
                f"iteration_range cannot be ({start}, {stop}): the model has {self.n_rounds} rounds."
            )
        if len(rounds) == self.n_rounds:
            return self
        selection = self._last_selection
        if selection is None or selection[0] != rounds:
            selection = self._last_selection = rounds, self[rounds.start : rounds.stop]
        return selection[1]

    @property
    def history(self) -> dict[str, list[float]]:
        """Each validation metric by round, such as "valid-auc"."""
        return self.ensemble.history

    @property
    def scores(self) -> dict[str, float]:
        """The validation metrics of the last round that was kept."""
        last = -1 - self.ensemble.n_dropped_rounds
        scores = {name: curve[last] for name, curve in self.history.items() if len(curve) >= -last}
        return scores or self.ensemble.initial_scores

    def importance(self, by: str = "total_gain") -> dict[str, float]:
        """By feature name, the greatest first. `by` is total_gain, gain, total_cover, cover or count."""
        return models.compute_importance_by_name(self.ensemble, by)

    def summary(self, by: str = "total_gain", top: int | None = None) -> dict[str, Any]:
        """What `inspect --json` prints."""
        return models.summarize_model(self.ensemble, by, top)

    def tree(self, number: int, max_depth: int | None = None) -> str:
        """One tree as an outline."""
        return models.format_tree(self.ensemble, number, max_depth)

    def plot_importance(
        self, path: PathArgument | None = None, *, by: str = "total_gain", top: int = 20
    ) -> Figure:
        """Draw the importance of the `top` features, and save it to `path` if given."""
        return _save_figure(models.plot_importance(self.ensemble, by, top), path)

    def plot_history(self, path: PathArgument | None = None) -> Figure:
        """Draw the learning curves, and save them to `path` if given."""
        return _save_figure(models.plot_learning_curves(self.ensemble), path)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.ensemble)

    @cached_property
    def _selection_scorer(self) -> Scorer:
        """For data that has only the features that training was limited to."""
        ensemble = drop_unselected_features(self.ensemble)
        trees = renumber_features(self.ensemble.trees, self.ensemble.selected_features or ())
        return Scorer(ensemble, models.Predictor(list(trees), ensemble.vocabularies))

    def _get_scorer(self, data: Any, *_: object) -> Scorer:
        return self._selection_scorer if has_only_selected_features(self.ensemble, data) else self._scorer

    def predict(
        self,
        data: Any,
        *,
        margin: bool = False,
        leaves: bool = False,
        labels: bool = False,
        contribs: bool = False,
        iteration_range: tuple[int, int] | None = None,
        **settings: Any,
    ) -> Array:
        """Responses or probabilities, unless a flag says otherwise; with a column for each class or tree.

        A dict or a Series is one row, and a list of them is several. `contribs` gives SHAP values, with the
        bias last. `iteration_range` limits the rounds to [start, stop); a stop of 0 means the last round.
        """
        if iteration_range is not None:
            model = self._select_iterations(iteration_range)
            return model.predict(
                data, margin=margin, leaves=leaves, labels=labels, contribs=contribs, **settings
            )
        if margin + leaves + labels + contribs > 1:
            raise InputError("Ask for only one of margin, leaves, labels and contribs.")
        if contribs:
            contributions: Array = self._predict_contributions(data, settings)
            return contributions
        output = "leaves" if leaves else "margin" if margin else "label" if labels else "response"
        if not settings and (result := self._get_scorer(data).predict_rows(data, output)) is not None:
            return result
        needs_source = any(map(settings.get, ("where", "offset", "exposure")))
        in_memory = not is_file_argument(data) and get_store_path(data) is None and not needs_source
        if in_memory and not settings:
            return self._get_scorer(data).predict(data, output)
        with open_context(settings, None, quiet=None) as context:
            if in_memory:
                return self._get_scorer(data).predict(
                    data,
                    output,
                    options=context.settings.inputs,
                    threads=context.workers.n_threads,
                    memory=context.budget.free_bytes,
                )
            scorer, source = self._open_data(data, context, with_targets=False)
            batches, memory = self._read_batches(scorer, source, context)
            memory -= scorer.predictor.memory
            with closing(batches):
                result = scorer.predict_batches(batches, output, workers=context.workers, memory=memory)
            source.finish(len(result), "Prediction", context.reporter)
            return result

    def transform(self, data: Any, **settings: Any) -> Any:
        """Return the float32 matrix that XGBoost, treelite and shap take with this model's file.

        Categories become codes, and dates numbers. Sparse rows without feature names give a CSR array.
        """
        with open_context(settings, None, quiet=None) as context:
            scorer = self._get_scorer(data)
            ensemble = scorer.ensemble
            source = self._open_source(ensemble, data, context, with_targets=False)
            source.matcher = CategoryMatcher(ensemble.schema, ensemble.vocabularies)
            selected_ids = None if ensemble is self.ensemble else self.ensemble.selected_features
            batches, _ = self._read_batches(scorer, source, context)
            with closing(batches):
                features = (recode_categories(part.batch.features, {}) for part in batches)
                matrix = FeatureMatrixBuilder(self.ensemble, selected_ids).build_matrix(
                    features, context.reporter
                )
            source.finish(matrix.shape[0], "Transformation", context.reporter)
            return matrix


def _save_figure(figure: Figure, path: PathArgument | None) -> Figure:
    if path is not None:
        models.save_figure(figure, path)
    return figure
