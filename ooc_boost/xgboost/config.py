"""XGBoost's global configuration, which is separate for each thread and asynchronous task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from ooc_boost.errors import InputError
from ooc_boost.params import Settings
from ooc_boost.runtime.progress import Reporter

_DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {"verbosity": 1, "nthread": 0, "use_rmm": False, "use_cuda_async_pool": False}
)
_config = ContextVar("xgboost_config", default=_DEFAULTS)


def get_config() -> dict[str, Any]:
    return dict(_config.get())


def set_config(**config: Any) -> None:
    """`verbosity=0` silences warnings about parameters, and `nthread` is the default thread count."""
    if unknown := config.keys() - _DEFAULTS.keys():
        raise InputError(f"Unknown global parameter '{min(unknown)}'. They are {', '.join(_DEFAULTS)}.")
    Settings.read(config)
    _config.set(get_config() | {key: value for key, value in config.items() if value is not None})


@contextmanager
def config_context(**config: Any) -> Iterator[None]:
    """Apply `set_config` until the context exits."""
    previous = _config.get()
    set_config(**config)
    try:
        yield
    finally:
        _config.set(previous)


def warn_of_parameter(message: str, params: Mapping[str, Any]) -> None:
    """Issue an `OocBoostWarning`, unless the verbosity in `params`, or else the global one, is 0."""
    if int(params.get("verbosity", _config.get()["verbosity"])):
        Reporter(quiet=True).warn(message)
