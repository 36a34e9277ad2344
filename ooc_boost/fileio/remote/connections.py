"""The file system of a URL, the threads that send its requests, and its errors."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.fs

from ooc_boost.errors import AccessDeniedError, InputError, RemoteError

MAX_REQUESTS = 24  # in flight; Arrow's S3 client keeps 25 connections
_DEFAULT_ATTEMPTS = 7  # With the AWS library's backoff, the last is about half a minute after the first.
_CONNECT_TIMEOUT_SECONDS = 10
_READ_TIMEOUT_SECONDS = 60
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|HF)_.*(KEY|SECRET|TOKEN|PASSWORD).*")
_MIN_SECRET_LENGTH = 8
_INVALID_RANGE = re.compile(r"InvalidRange|HTTP status 416")
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|PERMISSION_DENIED|\b403 Forbidden|HTTP status 403"
)


def get_s3_endpoint() -> str | None:
    """Return the URL of the S3-compatible server that the environment names, if any."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def resolve_url(url: str) -> tuple[Any, str]:
    """Return the file system of `url`, and its path there. A key is literal, not percent-encoded."""
    scheme, _, remainder = url.partition("://")
    authority, _, key = remainder.partition("/")
    environment = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    try:
        file_system, root = _connect(scheme, authority, environment)
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        raise InputError(
            f"Cannot open {url}: {describe_error(error)}. Supported schemes include s3, gs, abfs and hdfs."
        ) from None
    return file_system, f"{root.rstrip('/')}/{key}".rstrip("/") if root else key


@lru_cache(maxsize=64)
def _connect(scheme: str, authority: str, environment: frozenset[tuple[str, str]]) -> tuple[Any, str]:
    """`environment` is part of the cache key, since a client keeps the credentials that it started with."""
    if scheme not in ("s3", "s3a"):
        file_system, root = pa.fs.FileSystem.from_uri(f"{scheme}://{authority}/")
        return file_system, root
    endpoint = get_s3_endpoint()
    attempt_count = int(os.environ.get("AWS_MAX_ATTEMPTS", _DEFAULT_ATTEMPTS))
    return pa.fs.S3FileSystem(
        endpoint_override=endpoint,
        region=None if endpoint else pa.fs.resolve_s3_region(authority),
        retry_strategy=pa.fs.AwsStandardS3RetryStrategy(max_attempts=attempt_count),
        connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        request_timeout=_READ_TIMEOUT_SECONDS,
        background_writes=False,  # They would queue a whole upload in memory.
    ), authority


def describe_error(error: BaseException) -> str:
    """Return a library's message on one line, without the response body or any credential."""
    message = " ".join(str(error).partition("<")[0].split())
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= _MIN_SECRET_LENGTH:
            message = message.replace(value, f"${name}")
    return message.rstrip(".: ")


@contextmanager
def translate_request_errors(action: str, url: str) -> Iterator[None]:
    """Convert a failed request to an error that says it could not `action` (a verb) `url`."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"Cannot {action} {url}: there is no such object or bucket.") from None
    except (OSError, pa.ArrowInvalid) as error:
        message = f"Cannot {action} {url}: {describe_error(error)}."
        if _DENIED.search(message):
            raise AccessDeniedError(f"{message} Check the credentials and their permissions.") from None
        if _INVALID_RANGE.search(message):
            raise InputError(f"{url} was cut short while it was being read.") from None
        raise RemoteError(f"{message} Run the command again when the server responds.") from None


def map_requests[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_in_flight: int = MAX_REQUESTS
) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, with `max_in_flight` calls waiting on the network."""
    executor = ThreadPoolExecutor(max_in_flight, thread_name_prefix="ooc-request")
    try:
        yield from executor.map(function, items, buffersize=max_in_flight)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
