"""Run the command line with one memory grant fixed: a `wrapper` for `training_run.train`.

python fixed_grant.py "pinned pages" 0.5 python -m ooc_boost train ...
"""

import runpy
import sys
from bisect import bisect_left
from collections.abc import Sequence

from ooc_boost.runtime import memory
from ooc_boost.runtime.memory import MemoryRequest, allocate_memory


def fix_grant(name: str, fraction: float) -> None:
    """Make the planner grant the request `name` its minimum and `fraction` of the rest of its preferred size.

    Pinned pages are served last, so all grants are then those of the memory limit that gives this one.
    """

    def allocate_with_fixed_grant(requests: Sequence[MemoryRequest], free_bytes: int) -> dict[str, int]:
        request = next(request for request in requests if request.name == name)
        size = request.min_bytes + int(fraction * (request.preferred_bytes - request.min_bytes))
        if name == "pinned pages":
            free_bytes = bisect_left(
                range(free_bytes), size, key=lambda limit: allocate_memory(requests, limit)[name]
            )
        return allocate_memory(requests, free_bytes) | {name: size}

    memory.allocate_memory = allocate_with_fixed_grant


if __name__ == "__main__":
    _, grant_name, grant_fraction, _, _, *sys.argv = sys.argv
    fix_grant(grant_name, float(grant_fraction))
    runpy.run_module(sys.argv[0], run_name="__main__")
