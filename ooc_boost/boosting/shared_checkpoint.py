"""A checkpoint for any number of ranks, of which only rank 0 accesses the file."""

import json
from pathlib import Path

from ooc_boost.boosting.checkpoint import Checkpoint, TrainingState, compute_fingerprint
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.model import serialize_model
from ooc_boost.model.xgboost_format.loading import deserialize_model
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.runtime.memory import Budget


class SharedCheckpoint:
    """All ranks call each method. `file` is None on every rank but 0."""

    def __init__(self, file: Checkpoint | None, communicator: Communicator) -> None:
        self._file = file
        self._communicator = communicator

    @property
    def path(self) -> Path | None:
        """The file's path on rank 0, which is the only rank that prints messages."""
        return self._file.path if self._file else None

    def load(self, max_rounds: int, budget: Budget) -> TrainingState | None:
        """Load the state on rank 0, and broadcast it."""
        state = self._file.load(max_rounds, budget) if self._file else None
        if self._communicator.size == 1:
            return state
        round_state = self._communicator.allgather(json.dumps(state.round_state).encode() if state else b"")[
            0
        ]
        model = self._communicator.allgather(serialize_model(state.models[0]) if state else b"")[0]
        if state or not model:
            return state
        return TrainingState([deserialize_model(model)], json.loads(round_state))

    def save(self, state: TrainingState) -> None:
        if self._file:
            self._file.save(state)

    def remove(self) -> None:
        if self._file:
            self._file.remove()


def create_checkpoint(
    model_path: Path, spec: TrainingSpec, context: ExecutionContext, permissions: Permissions
) -> SharedCheckpoint | None:
    """Return the checkpoint beside `model_path`, or None if a later run could not be identified as the same.

    A fingerprint covers files and stores, but not a custom objective or validation data in memory.
    """
    if not spec.is_identifiable:
        return None
    file = None
    if context.communicator.rank == 0:
        file = Checkpoint(model_path, compute_fingerprint(spec), context.reporter, permissions)
    return SharedCheckpoint(file, context.communicator)
