"""A user's path or URL, as a local `Path` or a `RemotePath`."""

import os
import re
from pathlib import Path

from ooc_boost.errors import InputError
lazy from ooc_boost.fileio.remote.paths import RemotePath

type Location = Path | RemotePath

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A password before the host, or a query, which holds keys and signatures.
_CREDENTIALS = re.compile(r"://[^/]*:.*@|\?[\w-]+=")


def is_url(argument: object) -> bool:
    """Return whether `argument` is the URL of a remote location."""
    return isinstance(argument, str) and bool(_SCHEME.match(argument)) and not argument.startswith("file://")


def parse_location(argument: str | os.PathLike[str] | RemotePath) -> Location:
    """Return the location that `argument` names. A URL with credentials is refused, and not repeated."""
    if isinstance(argument, os.PathLike):
        return Path(argument)
    if not isinstance(argument, str):
        return argument
    if not is_url(argument):
        return Path.from_uri(argument) if argument.startswith("file://") else Path(argument)
    if _CREDENTIALS.search(argument):
        raise InputError(
            f"The {argument.partition('://')[0]}:// URL has a password or a query. Leave it out, and set "
            "credentials and endpoints in the environment, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    return RemotePath(argument)


def require_local_path(argument: str | os.PathLike[str], name: str) -> Path:
    """Return `argument` as a path. Raise InputError, which starts with `name`, if it is a URL."""
    if is_url(argument):
        raise InputError(f"{name} must be on a local disk, so it cannot be a URL.")
    return Path(argument)
