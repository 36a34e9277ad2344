"""Opening the model that a run continues."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ooc_boost.api.context import PathArgument
from ooc_boost.api.model_loading import (
    TYPICAL_WORKING_BYTES,
    open_model_file,
)
from ooc_boost.api.models import Model
from ooc_boost.fileio.locations import parse_location
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.model.sizes import (
    get_metadata_bytes,
    get_tree_bytes,
    require_model_memory,
    reserve_model_memory,
)
from ooc_boost.runtime.context import ExecutionContext


@contextmanager
def open_initial_model(
    model: Model | PathArgument | None, context: ExecutionContext
) -> Iterator[tuple[ExecutionContext, Callable[[], tuple[Model | None, ExecutionContext]]]]:
    """Yield `context` with the initial model's schema, and a function that loads the model after ingest.

    The function returns the model, and `context` with the model's memory taken from its budget.
    """

    def reserve(loaded: Model | None) -> tuple[Model | None, ExecutionContext]:
        if loaded is None:
            return None, context
        size = get_tree_bytes(loaded.ensemble.trees) + get_metadata_bytes(loaded.ensemble)
        return loaded, replace(context, budget=reserve_model_memory(context.budget, size))

    if model is None or isinstance(model, Model):
        context = replace(context, base_schema=None if model is None else model.ensemble.schema)
        yield context, lambda: reserve(model)
        return
    with open_model_file(model, context) as model_file:
        size = model_file.ensemble_bytes
        purpose = f"continue the model {model}"
        budget = context.budget.with_future_requirement(size + TYPICAL_WORKING_BYTES)

        def load() -> tuple[Model | None, ExecutionContext]:
            require_model_memory(budget, size, purpose)
            return reserve(
                Model(model_file.read_ensemble(), permissions=Permissions.from_paths([parse_location(model)]))
            )

        require_model_memory(budget, size, purpose)
        context = replace(context, base_schema=model_file.header.ensemble.schema)
        yield context, load
