"""Fetching the first bytes of remote text files in parallel, while a source reads their layouts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from ooc_boost.sources.input_files import InputFile
lazy from ooc_boost.fileio.remote.paths import RemotePath
lazy from ooc_boost.fileio.remote.read_ahead import ReadAhead

_HEAD_BYTES = 1 << 19  # A layout takes less, unless its lines are very long.
_WINDOW_BYTES = 12 << 20


def prefetch_heads(files: Sequence[InputFile]) -> AbstractContextManager[object]:
    """Return a context in which each pass over the starts of `files` finds them fetched."""
    paths = [file.path for file in files if not isinstance(file.path, Path) and file.size]
    return ReadAhead(paths, _plan_head, _WINDOW_BYTES, None) if paths else nullcontext()


def _plan_head(path: RemotePath) -> list[list[range]]:
    return [[range(min(path.size, _HEAD_BYTES))]]
