"""The versions and hardware that figures were measured with."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

import psutil

_PACKAGES = ("ooc-boost", "xgboost", "lightgbm", "hessboost", "ferrisboost-v3", "numba", "numpy", "pyarrow")


def format_environment() -> str:
    """Return `describe_environment` as one line."""
    return ", ".join(f"{name} {value}" for name, value in describe_environment().items())


def describe_environment() -> dict[str, str]:
    installed = {
        distribution.name.lower().replace("_", "-"): distribution for distribution in distributions()
    }
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        **{name: installed[name].version for name in _PACKAGES if name in installed},
        **{name: os.environ[name] for name in ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES") if name in os.environ},
    }
