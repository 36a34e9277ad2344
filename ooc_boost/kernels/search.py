"""Binary search for kernels."""

from typing import Any

from ooc_boost.kernels.jit import Array, inline, uint64


@inline
def find_upper_bound(ascending: Array, start: Any, stop: Any, value: Any) -> Any:
    """Return the first index in [start, stop) whose element exceeds `value`, or `stop` if there is none."""
    while start < stop:
        middle = (start + stop) >> 1
        if ascending[uint64(middle)] <= value:
            start = middle + 1
        else:
            stop = middle
    return start
