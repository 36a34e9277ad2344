"""The directory for temporary files outside a store."""

from contextvars import ContextVar
from pathlib import Path

lazy import platformdirs

lazy from ooc_boost.fileio.container import translate_write_errors

# The value of --scratch in the running public function.
scratch_setting: ContextVar[Path | None] = ContextVar("scratch_setting", default=None)


def create_scratch_directory() -> Path:
    """Return --scratch, or else a directory in the user's cache. The system's default may be in RAM."""
    directory = scratch_setting.get() or platformdirs.user_cache_path("ooc_boost") / "scratch"
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    return directory
