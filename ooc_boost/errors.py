"""Errors for users. Each message gives the cause, the location and a hint in a sentence or two."""

from collections.abc import Iterable
lazy from difflib import get_close_matches


class OocBoostError(Exception):
    """A failure that the command line reports without a traceback."""

    exit_status = 1


class InputError(OocBoostError, ValueError):
    """Wrong usage, parameters or input data."""

    exit_status = 2


class MemoryLimitError(InputError):
    """The memory limit is too small for the operation."""


class NoRowsError(InputError):
    """The data has no labelled rows."""


class AccessDeniedError(InputError):
    """Object storage refused the credentials, or they lack a permission."""


class RemoteError(OocBoostError):
    """A request to object storage failed, after its retries."""


class StoreError(OocBoostError):
    """A store is incomplete, locked, or out of disk space."""


class CorruptionError(StoreError):
    """Stored bytes are not the ones that were written."""


class OutputBusyError(OocBoostError):
    """Another run is writing the same output path."""


class OocBoostWarning(UserWarning):
    """A condition that does not stop the operation, but may make its result unexpected."""


def suggest_name(name: str, known: Iterable[str], min_similarity: float = 0.6) -> str:
    """Return a sentence that suggests the closest of `known` to `name`, or "" if none is close."""
    nearest = get_close_matches(name, list(known), n=1, cutoff=min_similarity)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
