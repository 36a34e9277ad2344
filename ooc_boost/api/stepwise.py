"""Opening a training run whose caller starts each round."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

from ooc_boost.api.context import open_context
from ooc_boost.api.initial_model import open_initial_model
from ooc_boost.api.models import Model
from ooc_boost.api.scoring_sources import open_scoring_source
from ooc_boost.api.specs import create_spec
from ooc_boost.api.stores import Store, open_store
from ooc_boost.boosting.stepwise import (
    TRAINING_SET,
    StepwiseRun,
    StepwiseSpec,
    require_supplied_gradients,
    start_stepwise_run,
)
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array


@contextmanager
def open_stepwise_run(
    data: Store,
    settings: Mapping[str, Any],
    *,
    valid: Mapping[str, Any],
    base_margins: Mapping[str, Array],
    init_model: Model | None,
    has_supplied_gradients: bool,
    has_metrics: bool,
) -> Iterator[StepwiseRun]:
    """Yield a run on `data` for up to `settings["rounds"]` rounds.

    `valid` has the data sets to score by name, with `data` as TRAINING_SET if it is one of them.
    `base_margins` has the float32[rows, outputs] that replace the base score, by the same names.
    """
    with open_context(settings, None, quiet=True) as context, ExitStack() as stack:
        # Training on a reused sample leaves the margins of the other rows out of date.
        has_training_margins = context.settings.params.resample_interval == 1
        if not has_training_margins and (has_supplied_gradients or TRAINING_SET in base_margins):
            raise InputError(
                "A custom objective or base_margin here needs the margins of all rows in each round, "
                "which a reused sample does not compute. Set --resample-interval 1, or use ooc_boost.train."
            )
        if context.settings.params.full_rounds:
            raise InputError(
                "--full-rounds needs ooc_boost.train. Here, continue the model without --subsample."
            )
        context, load_initial_model = stack.enter_context(open_initial_model(init_model, context))
        reader = stack.enter_context(open_store(data, None, context))
        initial, context = load_initial_model()
        spec = create_spec(
            data,
            reader,
            context,
            initial_model=initial.ensemble if initial else None,
            custom_objective=require_supplied_gradients if has_supplied_gradients else None,
        )
        spec_fields = {field.name: getattr(spec, field.name) for field in fields(spec)}
        spec_fields["metrics"] = spec.metrics if has_metrics else []
        spec_fields["validation_sources"] = {
            name: open_scoring_source(
                reader.schema, reader.manifest.n_columns, rows, context, with_targets=True
            )
            for name, rows in valid.items()
            if name != TRAINING_SET or not has_training_margins
        }
        run = stack.enter_context(start_stepwise_run(StepwiseSpec(**spec_fields), context))
        for name, offsets in base_margins.items():
            if offsets.shape[1] != run.model.n_outputs:
                raise InputError(
                    f"base_margin has {offsets.shape[1]} values for each row, "
                    f"and the model has {run.model.n_outputs} outputs."
                )
            run.replace_base_margins(name, offsets)
        yield run
