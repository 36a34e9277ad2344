"""Checkpoints: the trees so far, the state between rounds, and a fingerprint of the run."""

import hashlib
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.fileio.atomic_write import open_atomic, remove_temporary_files
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.output_guard import OutputKind, validate_replacement
from ooc_boost.fileio.paths import path_exists
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.ingestion.fingerprints import get_identity_fields
from ooc_boost.model import Ensemble
from ooc_boost.model.sizes import require_model_memory
from ooc_boost.model.xgboost_format.loading import ModelFile
from ooc_boost.model.xgboost_format.saving import compute_model_digest, write_model
from ooc_boost.runtime.memory import Budget
from ooc_boost.runtime.progress import Reporter
from ooc_boost.store.shard_directories import list_matching

_MAGIC = b"ooc_boost checkpoint 1\n"
_DIGEST_BYTES = 17  # in hexadecimal, and a newline
_VERSION_1_MAX_CAT_TO_ONEHOT = 4  # In a fingerprint, it represents the default.
# The parameters that a fingerprint covers even at their defaults.
_VERSION_1_PARAMS = (
    "objective",
    "eta",
    "max_depth",
    "max_bin",
    "reg_lambda",
    "reg_alpha",
    "gamma",
    "min_child_weight",
    "max_delta_step",
    "base_score",
    "tree_method",
    "proposal",
    "sketch_eps",
    "subsample",
    "sampling_method",
    "colsample_bytree",
    "colsample_bylevel",
    "colsample_bynode",
    "monotone_constraints",
    "interaction_constraints",
    "max_cat_to_onehot",
    "max_cat_threshold",
    "max_categories",
    "num_class",
    "scale_pos_weight",
    "tweedie_variance_power",
    "quantile_alpha",
    "huber_slope",
    "lambdarank_num_pair_per_sample",
    "eval_metric",
    "valid_fraction",
    "fold_by",
    "early_stopping_rounds",
    "seed",
)


@dataclass(frozen=True)
class TrainingState:
    """All that is needed to resume after a round."""

    models: list[Ensemble]
    round_state: Any  # JSON from `TrainingRows`; None before the first round


def compute_fingerprint(spec: TrainingSpec) -> str:
    """Return a digest of everything that the trees depend on, except the number of rounds."""
    params = get_identity_fields(spec.params, _VERSION_1_PARAMS)
    params["max_cat_to_onehot"] = spec.params.max_cat_to_onehot or _VERSION_1_MAX_CAT_TO_ONEHOT
    if not spec.params.full_rounds:  # Otherwise the number of rounds decides which are sampled.
        params.pop("rounds", None)
    folds = spec.folds and [
        xxhash.xxh3_64_hexdigest(np.packbits(value).data) if isinstance(value, np.ndarray) else value
        for name, value in vars(spec.folds).items()
        if name != "rule"
    ]
    if folds and spec.folds and spec.folds.rule:
        folds.append(spec.folds.rule.description)
    key_fields = (
        spec.store.manifest.data_id,
        params,
        compute_model_digest(spec.initial_model) if spec.initial_model else "",
        [(name, source.files) for name, source in spec.validation_sources.items()],
        folds,
        spec.features,
        [metric.name for metric in spec.metrics],
    )
    return hashlib.sha256(json.dumps(key_fields, default=repr).encode()).hexdigest()


def has_checkpoint_magic(path: Path) -> bool:
    """Allow a tenth of the bytes to differ, so that a corrupt checkpoint is still recognized as one."""
    with path.open("rb") as file:
        head = file.read(len(_MAGIC))
    mismatch_count = sum(expected != actual for expected, actual in zip(_MAGIC, head, strict=False))
    return mismatch_count <= len(head) // 10


_CHECKPOINT_FILE = OutputKind("checkpoint", has_checkpoint_magic, hint="Move it, or choose another --model.")


class Checkpoint:
    """A file beside the model: a line of magic, a checksum of the rest, a line of JSON, and the model.

    It is MODEL.checkpoint, or MODEL.run-N.checkpoint while that holds the rounds of another run. The caller
    has reserved the model's path, which keeps other runs from these files.
    """

    def __init__(
        self, model_path: Path, fingerprint: str, reporter: Reporter, permissions: Permissions
    ) -> None:
        self._model_path = model_path
        self._fingerprint = fingerprint
        self._reporter = reporter
        self._permissions = permissions
        self.path = self._get_path(1)
        validate_replacement(self.path, _CHECKPOINT_FILE)

    def _get_path(self, run_number: int) -> Path:
        infix = f".run-{run_number}" if run_number > 1 else ""
        return self._model_path.with_name(f"{self._model_path.name}{infix}.checkpoint")

    def load(self, max_rounds: int, budget: Budget) -> TrainingState | None:
        """Choose this run's file, and return its state if it has one. Other runs' files are kept."""
        name_pattern = re.compile(rf"{re.escape(self._model_path.name)}(\.run-[0-9]+)?\.checkpoint")
        paths = filter(_CHECKPOINT_FILE.matches, sorted(list_matching(self._model_path.parent, name_pattern)))
        headers = {path: read_checkpoint_header(path) for path in paths}
        resumable = {
            path: header["rounds"]
            for path, header in headers.items()
            if header and header["fingerprint"] == self._fingerprint and header["rounds"] <= max_rounds
        }
        if resumable:
            self.path = max(resumable, key=resumable.__getitem__)
        else:
            self.path = next(
                path
                for path in map(self._get_path, itertools.count(1))
                if (headers[path] is None if path in headers else not path_exists(path))
            )
        remove_temporary_files(self.path)
        consequence = "" if resumable else ", so training starts afresh"
        for path, header in headers.items():
            if header is None:
                self._reporter.warn(f"The checkpoint {path} is damaged{consequence}.")
            elif path != self.path:
                self._warn_of_other_run(path, header, consequence)
        if not resumable:
            return None
        with self.path.open("rb") as file:
            file.seek(len(_MAGIC) + _DIGEST_BYTES)
            round_state = json.loads(file.readline())["carried"]
            model_file = ModelFile(file, str(self.path))
            require_model_memory(budget, model_file.ensemble_bytes, f"resume from the checkpoint {self.path}")
            return TrainingState([model_file.read_ensemble()], round_state)

    def _warn_of_other_run(self, path: Path, header: dict[str, Any], consequence: str) -> None:
        is_same_run = header["fingerprint"] == self._fingerprint
        self._reporter.warn(
            f"The checkpoint {path} holds {header['rounds']} rounds of a run with "
            f"{'a different round count' if is_same_run else 'other data or parameters'}"
            f"{consequence}. "
            "It is kept: repeat that run to resume it, or delete the file."
        )

    def save(self, state: TrainingState) -> None:
        """Replace the file atomically."""
        header = {
            "fingerprint": self._fingerprint,
            "rounds": state.models[0].n_rounds,
            "carried": state.round_state,
        }
        with translate_write_errors(self.path), open_atomic(self.path, permissions=self._permissions) as file:
            file.write(_MAGIC + bytes(_DIGEST_BYTES) + json.dumps(header).encode() + b"\n")
            write_model(state.models[0], file)
            file.seek(len(_MAGIC) + _DIGEST_BYTES)
            digest = _compute_checksum(file)
            file.seek(len(_MAGIC))
            file.write(digest)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def read_checkpoint_header(path: Path) -> dict[str, Any] | None:
    """Return None if the file fails its checksum."""
    with path.open("rb") as file:
        head = file.read(len(_MAGIC) + _DIGEST_BYTES)
        if head != _MAGIC + _compute_checksum(file):
            return None
        file.seek(len(head))
        return dict(json.loads(file.readline()))


def _compute_checksum(file: BinaryIO) -> bytes:
    digest = xxhash.xxh3_64()
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest().encode() + b"\n"
