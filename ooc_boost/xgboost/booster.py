"""XGBoost's Booster: a model, its parameters and attributes, and the run that adds rounds to it."""

import copy
import io
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ooc_boost.api import Model, Rows
from ooc_boost.errors import InputError
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.locations import Location, parse_location
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble, compute_importances
from ooc_boost.model.feature_importance import resolve_measure
from ooc_boost.model.xgboost_format.attributes import (
    CompleteModelFile,
    is_reserved_attribute,
    write_model_with_attributes,
)
from ooc_boost.runtime.messages import convert_method_errors
from ooc_boost.xgboost import prediction
from ooc_boost.xgboost.category_codes import find_code_features, index_categories_by_code
from ooc_boost.xgboost.features import get_column_names, get_column_types, rename_features, validate_names
from ooc_boost.xgboost.matrices import BorrowedDMatrix, DMatrix
from ooc_boost.xgboost.parameters import Params, get_resources, has_builtin_metrics, update_params
from ooc_boost.xgboost.session import Session

type ObjectiveFunction = Callable[[Array, DMatrix], Sequence[Any]]
type MetricFunction = Callable[[Array, DMatrix], Any]
type ModelSource = str | os.PathLike[str] | bytes | bytearray | Booster | Model

_DEFAULT_PLANNED_ROUNDS = 100  # A loop over `update` reopens its run after this many.
_MAX_INLINE_ROWS = 16  # Applying resource limits to so few rows would take longer than predicting them.
_EXPORT_HINT = "Save the model, and load it in XGBoost."
_ALTERNATIVES = {
    **dict.fromkeys(
        ("get_dump", "dump_model", "trees_to_dataframe"),
        "Use to_model().tree(index), or load the saved model in XGBoost.",
    ),
    **dict.fromkeys(("get_split_value_histogram", "get_categories"), _EXPORT_HINT),
    **dict.fromkeys(("save_config", "load_config"), "Pickling a Booster keeps its parameters."),
}


@convert_method_errors
class Booster:
    """`cache` lists the matrices whose margins are kept up to date during training."""

    def __init__(
        self,
        params: Params = None,
        cache: Sequence[DMatrix] | None = None,
        model_file: ModelSource | None = None,
    ) -> None:
        self.feature_types: list[str] | None = None
        self.planned_round_count = _DEFAULT_PLANNED_ROUNDS  # that a run plans its memory for
        self._feature_names: list[str] | None = None
        self._code_features: frozenset[int] = frozenset()  # whose categories are named by their codes
        self._params: dict[str, Any] = {}
        self._attributes: dict[str, str] = {}
        self._cache = list(cache or ())
        self._model: Model | None = None
        self._session: Session | None = None
        for matrix in self._cache:
            _require_matrix(matrix)
        if isinstance(model_file, Booster):
            self.feature_types = model_file.feature_types
            self.planned_round_count = model_file.planned_round_count
            self._feature_names = model_file._feature_names
            self._code_features = model_file._code_features
            self._params = model_file._params
            self._attributes = dict(model_file._attributes)
            self._model = model_file._model
        elif model_file is not None:
            self.load_model(model_file)
        self.set_param(params)

    def __getattr__(self, name: str) -> Any:
        if name in _ALTERNATIVES:
            raise AttributeError(f"ooc_boost.xgboost does not support Booster.{name}. {_ALTERNATIVES[name]}")
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        """`copy` uses this too. Its result shares the model, which is never modified."""
        return vars(self) | {"_cache": [], "_session": None, "_attributes": dict(self._attributes)}

    def copy(self) -> Booster:
        return copy.copy(self)

    def reset(self) -> Booster:
        """Release the threads, memory and matrices of training."""
        self._close_session()
        self._cache = []
        return self

    def _close_session(self) -> None:
        if self._session is not None:
            self._session.close()
            self._session = None

    def _get_model(self) -> Model:
        if self._model is None:
            raise InputError("This Booster has no model yet. Train it, or call load_model.")
        return self._model

    @property
    def ensemble(self) -> Ensemble:
        return self._get_model().ensemble

    def to_model(self) -> Model:
        """Return an `ooc_boost.Model` of all rounds. XGBoost has no such method."""
        ensemble = index_categories_by_code(self.ensemble, self._code_features)
        return Model(rename_features(ensemble, self._feature_names))

    def set_param(self, params: Params | str, value: Any = None) -> None:
        """Change parameters for the following rounds. A change of anything but eta reopens the run."""
        previous = self._params
        self._params = update_params(previous, {params: value} if isinstance(params, str) else params)
        changed = {name for name, item in self._params.items() if item is not previous.get(name)}
        if changed == {"eta"} and self._session is not None:
            self._session.run.set_eta(self._params["eta"])
        elif changed:
            self._close_session()

    def attr(self, key: str) -> str | None:
        return self._attributes.get(key)

    def attributes(self) -> dict[str, str]:
        return dict(self._attributes)

    def set_attr(self, **attributes: Any) -> None:
        """Set attributes, which are saved with the model as text. None deletes one."""
        for key, value in attributes.items():
            if is_reserved_attribute(key):
                raise InputError(f"The attribute {key} is reserved for the model's description.")
            if value is None:
                self._attributes.pop(key, None)
            else:
                self._attributes[key] = str(value)

    def _get_early_stopping_attribute(self, key: str) -> str:
        if key not in self._attributes:
            raise AttributeError(f"{key} is set by early stopping, which this model was trained without.")
        return self._attributes[key]

    @property
    def best_iteration(self) -> int:
        return int(self._get_early_stopping_attribute("best_iteration"))

    @best_iteration.setter
    def best_iteration(self, iteration: int) -> None:
        self.set_attr(best_iteration=iteration)

    @property
    def best_score(self) -> float:
        return float(self._get_early_stopping_attribute("best_score"))

    @best_score.setter
    def best_score(self, score: float) -> None:
        self.set_attr(best_score=score)

    @property
    def feature_names(self) -> list[str] | None:
        return None if self._feature_names is None else list(self._feature_names)

    @feature_names.setter
    def feature_names(self, names: Sequence[str] | None) -> None:
        self._feature_names = validate_names(names, self.num_features())

    def num_boosted_rounds(self) -> int:
        return 0 if self._model is None else self._model.n_rounds

    def num_features(self) -> int:
        return self._get_model().n_features

    def __getitem__(self, rounds: int | slice) -> Booster:
        """Return the Booster of these rounds, without attributes."""
        if isinstance(rounds, slice) and (rounds.stop or 0) > self.num_boosted_rounds():
            raise IndexError(
                f"The slice ends at {rounds.stop}, after all {self.num_boosted_rounds()} rounds."
            )
        if isinstance(rounds, slice) and rounds.stop == 0:  # As in iteration_range, 0 is the last round.
            rounds = slice(rounds.start, None, rounds.step)
        selected = self.copy()
        selected._model = self._get_model()[rounds]
        selected._attributes = {}
        return selected

    def __iter__(self) -> Iterator[Booster]:
        return (self[index] for index in range(self.num_boosted_rounds()))

    def _validate_feature_names(self, data: DMatrix, *, requires_names: bool = True) -> None:
        expected, actual = self._feature_names, data.feature_names
        if expected is None or expected == actual or (actual is None and not requires_names):
            return
        if actual is None:
            raise InputError(f"The data has no feature names, and the model has {_abbreviate(expected)}.")
        difference = [name for name in (*expected, *actual) if name not in expected or name not in actual]
        detail = f"only one has {_abbreviate(difference)}" if difference else "their order differs"
        raise InputError(f"feature_names mismatch between the model and the data: {detail}.")

    def _validate_category_codes(self, data: DMatrix) -> None:
        if mismatched := (data.code_features & self.ensemble.vocabularies.keys()) - self._code_features:
            raise InputError(
                f"Feature {min(mismatched)} holds category codes, and the model was trained on "
                "category names. Pass a data frame with those categories."
            )

    def open_session(self, dtrain: DMatrix, *, has_supplied_gradients: bool) -> Session:
        """Return the run on `dtrain`, which is opened unless the current one can continue."""
        session = self._session
        if session is None or not session.can_continue(dtrain, has_supplied_gradients=has_supplied_gradients):
            self._close_session()
            _require_matrix(dtrain)
            if self._feature_names is None:
                self._feature_names, self.feature_types = dtrain.feature_names, dtrain.feature_types
            eval_matrices = [matrix for matrix in self._cache if matrix.has_labels]
            for matrix in (dtrain, *eval_matrices):
                self._validate_feature_names(matrix)
                if self._model is not None:
                    self._validate_category_codes(matrix)
                elif matrix.code_features != dtrain.code_features:
                    raise InputError("Give categories as codes in both dtrain and evals, or in neither.")
            if self._model is None:
                self._code_features = dtrain.code_features
            session = self._session = Session(
                self._params,
                dtrain,
                eval_matrices,
                None if self._model is None else self._model.ensemble,
                self.planned_round_count,
                has_supplied_gradients=has_supplied_gradients,
            )
            self._model = Model(session.run.model)
        return session

    def update(self, dtrain: DMatrix, iteration: int, fobj: ObjectiveFunction | None = None) -> None:
        """Add a round. `fobj` gets the margins of all rows of `dtrain`, in order."""
        session = self.open_session(dtrain, has_supplied_gradients=fobj is not None)
        if fobj is None:
            self._add_round(session, None)
        else:
            # Any change that `fobj` makes to `dtrain` takes effect in the next round.
            self._add_round(session, fobj(self._compute_margins(dtrain, (0, 0)), dtrain) or ())

    def boost(self, dtrain: DMatrix, iteration: int, grad: Any, hess: Any) -> None:
        """Add a round with these gradients and hessians."""
        self._add_round(self.open_session(dtrain, has_supplied_gradients=True), (grad, hess))

    def _add_round(self, session: Session, gradients: Sequence[Any] | None) -> None:
        try:
            session.run.add_round(gradients)
        except BaseException:
            self._close_session()  # Its row state may be partly updated.
            raise
        self._model = Model(session.run.model)

    def compute_scores(
        self, data: DMatrix, custom_metric: MetricFunction | None = None, output_margin: bool = True
    ) -> dict[str, float]:
        """Return each metric on `data`. `custom_metric` gets all margins, or all predictions, in order."""
        _require_matrix(data)
        if self._session is not None and (set_name := self._session.get_set_name(data)):
            scores = self._session.run.compute_scores(set_name)
        else:
            scores = self._evaluate(data) if has_builtin_metrics(self._params) else {}
        if custom_metric is not None:
            for name, value in list_scores(
                custom_metric(self.predict(data, output_margin=output_margin), data)
            ):
                if name in scores:
                    raise InputError(
                        f"Two metrics are called {name}. Rename one, or set disable_default_eval_metric."
                    )
                scores[name] = float(value)
        return scores

    def _evaluate(self, data: DMatrix) -> dict[str, float]:
        self._validate_feature_names(data)
        self._validate_category_codes(data)
        model = prediction.align_model(self._get_model(), data)
        rows = data.to_labelled_input(model.ensemble.schema)
        if (offsets := data.targets.base_margin) is not None:
            if not isinstance(rows, Rows) or offsets.shape[1] > 1:
                raise InputError("With this base_margin, a DMatrix can be scored only in the evals of train.")
            rows = replace(rows, offset=offsets)
        settings = {"eval_metric": self._params.get("eval_metric"), **get_resources(self._params)}
        return dict(model.evaluate(rows, **settings).metrics)

    def eval_set(
        self,
        evals: Sequence[tuple[DMatrix, str]],
        iteration: int = 0,
        feval: MetricFunction | None = None,
        output_margin: bool = True,
    ) -> str:
        """Return the metrics on each (DMatrix, name) of `evals`, as a line of text."""
        return f"[{iteration}]" + "".join(
            f"\t{set_name}-{metric}:{value:.17f}"
            for data, set_name in evals
            for metric, value in self.compute_scores(data, feval, output_margin).items()
        )

    def eval(self, data: DMatrix, name: str = "eval", iteration: int = 0) -> str:
        return self.eval_set([(data, name)], iteration)

    def _get_prediction_options(self, data: DMatrix, iteration_range: tuple[int, int]) -> dict[str, Any]:
        resources = get_resources(self._params) if data.num_row() > _MAX_INLINE_ROWS else {}
        return {"iteration_range": iteration_range, **resources}

    def _compute_margins(self, data: DMatrix, iteration_range: tuple[int, int]) -> Array:
        session = self._session
        if session and tuple(iteration_range) == (0, 0) and (set_name := session.get_set_name(data)):
            return session.run.read_margins(set_name)
        options = self._get_prediction_options(data, iteration_range)
        return prediction.predict_margins(self._get_model(), data, options)

    def predict(
        self,
        data: DMatrix,
        *,
        output_margin: bool = False,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        approx_contribs: bool = False,
        pred_interactions: bool = False,
        validate_features: bool = True,
        training: bool = False,
        iteration_range: tuple[int, int] = (0, 0),
        strict_shape: bool = False,
    ) -> Array:
        """Use the rounds of `iteration_range`: all of them by default, even after early stopping."""
        _require_matrix(data)
        if approx_contribs or pred_interactions:
            raise InputError(f"approx_contribs and pred_interactions are not supported. {_EXPORT_HINT}")
        if pred_contribs and pred_leaf:
            raise InputError("Ask for only one of pred_contribs and pred_leaf.")
        self._validate_category_codes(data)
        if validate_features:
            self._validate_feature_names(data, requires_names=not isinstance(data, BorrowedDMatrix))
        if pred_leaf or pred_contribs:
            predict = prediction.predict_leaves if pred_leaf else prediction.predict_contributions
            options = self._get_prediction_options(data, iteration_range)
            return predict(self._get_model(), data, options, strict_shape=strict_shape)
        values = self._compute_margins(data, iteration_range)
        if not output_margin:
            values = prediction.transform_margins(self.ensemble, values)
        return values[:, np.newaxis] if strict_shape and values.ndim == 1 else values

    def inplace_predict(
        self,
        data: Any,
        *,
        iteration_range: tuple[int, int] = (0, 0),
        predict_type: str = "value",
        missing: float = np.nan,
        validate_features: bool = True,
        base_margin: Any = None,
        strict_shape: bool = False,
    ) -> Array:
        """Predict from an array, a sparse matrix or a table."""
        if predict_type not in ("value", "margin"):
            raise InputError(f"predict_type must be value or margin, not {predict_type!r}.")
        return self.predict(
            BorrowedDMatrix(data, missing=missing, base_margin=base_margin),
            output_margin=predict_type == "margin",
            validate_features=validate_features,
            iteration_range=iteration_range,
            strict_shape=strict_shape,
        )

    def get_score(self, fmap: str = "", importance_type: str = "weight") -> dict[str, float]:
        """Return the importance of each feature that a split uses, in the order of the features."""
        if fmap:
            raise InputError("fmap is not supported. Set feature_names instead.")
        measure = resolve_measure(importance_type)
        records = compute_importances(rename_features(self.ensemble, self._feature_names))
        records.sort(key=lambda record: record.feature_id)
        return {record.name: float(getattr(record, measure)) for record in records}

    def get_fscore(self, fmap: str = "") -> dict[str, float]:
        return self.get_score(fmap)

    def save_raw(self, raw_format: str = "ubj") -> bytearray:
        if raw_format not in ("json", "ubj"):
            raise InputError(f"raw_format must be json or ubj, not {raw_format!r}.")
        file = io.BytesIO()
        ensemble = self.to_model().ensemble
        write_model_with_attributes(ensemble, self._attributes, file, as_json=raw_format == "json")
        return bytearray(file.getbuffer())

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write JSON if `fname` ends in .json, and else UBJSON. Any file of that name is replaced."""
        path = _expand_location(fname)
        ensemble = self.to_model().ensemble
        with translate_write_errors(path), open_output(path) as file:
            write_model_with_attributes(ensemble, self._attributes, file, as_json=path.suffix == ".json")

    def load_model(self, fname: ModelSource) -> None:
        """Load all rounds and attributes from a path or from bytes, or adopt an `ooc_boost.Model`."""
        attributes: Mapping[str, str] = {}
        if isinstance(fname, Model | Booster):
            ensemble = fname.ensemble
        else:
            is_content = isinstance(fname, bytes | bytearray)
            content = fname if isinstance(fname, bytes | bytearray) else _read_file(_expand_location(fname))
            model_file = CompleteModelFile(io.BytesIO(content), "the buffer" if is_content else str(fname))
            ensemble, attributes = model_file.read_ensemble(), model_file.attributes
        self._close_session()
        self._attributes = dict(attributes)
        self._feature_names = get_column_names(ensemble.schema)
        self.feature_types = get_column_types(ensemble.schema)
        self._code_features = find_code_features(ensemble)
        # As in XGBoost, labels are class indices, and the model requires no targets of the data.
        options = {name: value for name, value in ensemble.schema.input_options.items() if name != "exposure"}
        schema = replace(ensemble.schema, group=None, offset=None, label_kind="number", input_options=options)
        classes = ensemble.classes and tuple(map(float, range(len(ensemble.classes))))
        self._model = Model(replace(ensemble, schema=schema, classes=classes))


def list_scores(result: Any) -> list[tuple[str, float]]:
    """A custom metric returns one pair of name and value, or a list of them."""
    return result if isinstance(result, list) else [result]


def _expand_location(name: str | os.PathLike[str]) -> Location:
    location = parse_location(name)
    return location.expanduser() if isinstance(location, Path) else location


def _read_file(path: Location) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None


def _require_matrix(data: Any) -> None:
    if not isinstance(data, DMatrix):
        raise TypeError(f"Expected a DMatrix of ooc_boost.xgboost, not {type(data).__name__}.")


def _abbreviate(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")
