"""The checkpoint of a study: a ZIP file with the trials as JSON, and the models that are still needed."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO, cast

from ooc_boost.boosting.checkpoint import TrainingState
from ooc_boost.fileio.atomic_write import open_atomic, remove_temporary_files
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.output_guard import OutputKind, validate_replacement
from ooc_boost.fileio.paths import path_exists
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.model.xgboost_format.loading import deserialize_model
from ooc_boost.model.xgboost_format.saving import write_model
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.search.trial import Trial

_INDEX_NAME = "ooc_boost-study-1.json"  # the first member
_SIGNATURE_BYTES = 64  # They include the name of the first member.


def _has_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return _INDEX_NAME.encode() in file.read(_SIGNATURE_BYTES)


_STUDY_FILE = OutputKind("study", _has_signature, hint="Move it, or choose another --model.")


class StudyCheckpoint:
    """The file MODEL.FINGERPRINT.study, so that studies never replace each other's. Only rank 0 accesses it.

    The caller has reserved `model_path`.
    """

    def __init__(
        self, model_path: Path, fingerprint: str, context: ExecutionContext, permissions: Permissions
    ) -> None:
        self.path = model_path.with_name(f"{model_path.name}.{fingerprint[:12]}.study")
        self._context = context
        self._permissions = permissions
        self._is_root = context.communicator.rank == 0
        if self._is_root:
            validate_replacement(self.path, _STUDY_FILE)
            remove_temporary_files(self.path)

    def save(self, trials: Sequence[Trial], states: Mapping[int, TrainingState]) -> None:
        """Replace the file atomically. `states` is by trial number."""
        if not self._is_root:
            return
        index = {
            "trials": list(map(asdict, trials)),
            "states": [[number, len(state.models), state.round_state] for number, state in states.items()],
        }
        with (
            translate_write_errors(self.path),
            open_atomic(self.path, permissions=self._permissions) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            archive.writestr(_INDEX_NAME, json.dumps(index))
            for number, state in states.items():
                for fold, model in enumerate(state.models):
                    with archive.open(_get_model_name(number, fold), "w", force_zip64=True) as member:
                        write_model(model, cast(BinaryIO, member))

    def load(self) -> tuple[list[Trial], dict[int, TrainingState]]:
        """Return what was saved, or nothing if the file is absent or corrupt. This is a collective."""
        communicator = self._context.communicator
        if not communicator.broadcast(b"1" if self._is_root and self._is_readable() else b""):
            return [], {}
        index = json.loads(self._read_member(_INDEX_NAME))
        states = {}
        for number, model_count, round_state in index["states"]:
            names = (_get_model_name(number, fold) for fold in range(model_count))
            models = [deserialize_model(self._read_member(name), str(self.path)) for name in names]
            states[number] = TrainingState(models, round_state)
        return [Trial(**fields) for fields in index["trials"]], states

    def _is_readable(self) -> bool:
        if not path_exists(self.path):
            return False
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip() is None:
                    states = json.loads(archive.read(_INDEX_NAME))["states"]
                    if len(archive.namelist()) == 1 + sum(count for _, count, _ in states):
                        return True
        except zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError:
            pass
        self._context.reporter.warn(f"The checkpoint {self.path} is damaged, so the study starts afresh.")
        return False

    def _read_member(self, name: str) -> bytes:
        content = b""
        if self._is_root:
            with zipfile.ZipFile(self.path) as archive:
                content = archive.read(name)
        return self._context.communicator.broadcast(content)

    def remove(self) -> None:
        if self._is_root:
            self.path.unlink(missing_ok=True)


def _get_model_name(trial_number: int, fold: int) -> str:
    return f"trial-{trial_number}-{fold}.json"
