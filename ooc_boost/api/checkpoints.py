"""Reading the model in a checkpoint, to inspect it."""

from pathlib import Path

from ooc_boost.api.context import open_context
from ooc_boost.api.models import Model
from ooc_boost.boosting.checkpoint import has_checkpoint_magic, read_checkpoint_header
from ooc_boost.errors import InputError
from ooc_boost.model.sizes import require_model_memory
from ooc_boost.model.xgboost_format.loading import ModelFile

_HEADER_LINE_COUNT = 3  # the magic, the checksum and the state between rounds


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a readable regular file that starts as a checkpoint does."""
    try:
        return path.is_file() and path.stat().st_size > 0 and has_checkpoint_magic(path)
    except OSError:
        return False


def load_checkpoint_model(path: Path, memory: int | str | None) -> Model:
    """Return the model of the rounds that the checkpoint at `path` holds."""
    if read_checkpoint_header(path) is None:
        raise InputError(f"The checkpoint {path} is damaged: it fails its checksum.")
    with open_context({"memory": memory, "threads": 1}, None, quiet=True) as context, path.open("rb") as file:
        for _ in range(_HEADER_LINE_COUNT):
            file.readline()
        model_file = ModelFile(file, str(path))
        require_model_memory(context.budget, model_file.ensemble_bytes, f"load the checkpoint {path}")
        return Model(model_file.read_ensemble())
