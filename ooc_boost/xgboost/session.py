"""The run that a Booster keeps open between rounds, and the matrices that it covers."""

from collections.abc import Mapping, Sequence
from typing import Any

from ooc_boost.api import Model
from ooc_boost.api.stepwise import open_stepwise_run
from ooc_boost.boosting.stepwise import TRAINING_SET
from ooc_boost.model import Ensemble
from ooc_boost.xgboost.features import get_column_names, rename_features
from ooc_boost.xgboost.matrices import DMatrix
from ooc_boost.xgboost.parameters import create_settings, has_builtin_metrics, validate_labels
from ooc_boost.xgboost.resources import OpenContext


class Session:
    """A `StepwiseRun` on `dtrain`, which also keeps the margins of `eval_matrices`."""

    def __init__(
        self,
        params: Mapping[str, Any],
        dtrain: DMatrix,
        eval_matrices: Sequence[DMatrix],
        model: Ensemble | None,
        round_count: int,
        *,
        has_supplied_gradients: bool,
    ) -> None:
        settings = create_settings(params, dtrain, model) | {"rounds": round_count}
        self._ingested = ingested = dtrain.ingest(settings)  # This reference keeps a temporary store.
        validate_labels(ingested.labels, settings)
        self.dtrain = dtrain
        self.has_supplied_gradients = has_supplied_gradients
        self._names = {dtrain: TRAINING_SET}
        for matrix in eval_matrices:
            self._names.setdefault(matrix, f"eval{len(self._names)}")
        self._versions = {matrix: matrix.version for matrix in self._names}
        # With a reused sample, the training rows have current margins only as a validation set.
        if int(settings.get("resample_interval", 1)) > 1 and dtrain not in eval_matrices:
            del self._names[dtrain]
        if model is not None:
            model = rename_features(model, get_column_names(ingested.schema))
        context = open_stepwise_run(
            ingested.store,
            {name: value for name, value in settings.items() if name not in ("codec", "block_rows")},
            valid={
                self._names[matrix]: matrix.to_labelled_input(ingested.schema) for matrix in eval_matrices
            },
            base_margins={
                self._names.get(matrix, TRAINING_SET): matrix.targets.base_margin
                for matrix in self._versions
                if matrix.targets.base_margin is not None
            },
            init_model=None if model is None else Model(model),
            has_supplied_gradients=has_supplied_gradients,
            has_metrics=has_builtin_metrics(params),
        )
        self._context = OpenContext(context)
        self.run = self._context.value

    def get_set_name(self, matrix: DMatrix) -> str | None:
        """Return the name of `matrix` in the run, or None if it is not there or has changed since."""
        is_current = self._versions.get(matrix) == matrix.version
        return self._names.get(matrix) if is_current else None

    def can_continue(self, dtrain: DMatrix, *, has_supplied_gradients: bool) -> bool:
        return (
            dtrain is self.dtrain
            and has_supplied_gradients == self.has_supplied_gradients
            and self.run.remaining_round_count > 0
            and all(matrix.version == version for matrix, version in self._versions.items())
        )

    def close(self) -> None:
        self._context.close()
