"""What each rank of a test runs: a batch of calls, some with an injected fault on one rank."""

import hashlib
import itertools
import json
import os
import sys
import time
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np

import ooc_boost
from ooc_boost.binning import categories
from ooc_boost.boosting import memory_plan
from ooc_boost.errors import OocBoostError
from ooc_boost.pipeline.page_file import CorruptPageError
from ooc_boost.pipeline.page_loader import PageLoader
from ooc_boost.runtime import mpi
from ooc_boost.runtime.memory import allocate_memory
from tests.datasets import get_comparable_trees


def summarize_model(model):
    vocabularies = {
        str(feature): [name.decode() for name in vocabulary.names.tolist()]
        for feature, vocabulary in model.ensemble.vocabularies.items()
    }
    return {
        "trees": hashlib.sha256(repr(get_comparable_trees(model)).encode()).hexdigest(),
        "rounds": model.n_rounds,
        "history": model.history,
        "vocabularies": vocabularies,
    }


def limit_memory(stack):
    """Each use of memory gets only its minimum."""
    stack.enter_context(
        mock.patch.object(
            memory_plan,
            "allocate_memory",
            lambda requests, _: allocate_memory(requests, sum(request.min_bytes for request in requests)),
        )
    )


def inject_delays(stack):
    each = PageLoader.for_each_page
    rng = np.random.default_rng()

    def run_delayed(*arguments):
        time.sleep(rng.random() / 100)
        each(*arguments)

    stack.enter_context(mock.patch.object(PageLoader, "for_each_page", run_delayed))


def fail_at_pass(pass_number, error):
    def inject_failure(stack):
        count_pass = PageLoader.count_pass
        passes = itertools.count(1)

        def count_or_fail(*arguments):
            if next(passes) == pass_number:
                raise error
            count_pass(*arguments)

        stack.enter_context(mock.patch.object(PageLoader, "count_pass", count_or_fail))

    return inject_failure


FAULTS = {
    "min memory": limit_memory,
    "slow": inject_delays,
    "damage": fail_at_pass(8, CorruptPageError("A page is damaged.")),
    "disk fault": fail_at_pass(14, OSError("The disk is gone.")),
}


def run_call(call, rank=None):
    """`rank` is None for a plain run. A call's "on" has, by rank, further arguments and a fault."""
    call = dict(call)
    call |= call.pop("on", {}).get(str(rank), {})
    reported_rounds = []
    last_round = call.pop("stop_after", None)

    def record_round(report):
        reported_rounds.append(report.round)
        return report.round == last_round

    with ExitStack() as stack:
        if fault := call.pop("fault", None):
            FAULTS[fault](stack)
        if call.pop("few_categories_at_a_time", False):
            stack.enter_context(mock.patch.object(categories, "_RUNS_IN_MEMORY", 1 << 20))
        run = ooc_boost.cv if "folds" in call else ooc_boost.train
        try:
            result = run(**call, callbacks=[record_round], mpi=rank is not None)
        except (OocBoostError, OSError) as error:
            return {"error": str(error)}
    return {
        "models": list(map(summarize_model, getattr(result, "models", [result]))),
        "reported_rounds": reported_rounds,
    }


def main(directory):
    rank = mpi.get_rank()
    results = {}
    mpi.ABORT_TIMEOUT_SECONDS = 120  # A rank may be compiling, on a busy machine.
    # Each rank has a separate directory, as if on another machine.
    (directory / f"disk-{rank}").mkdir(exist_ok=True)
    os.chdir(directory / f"disk-{rank}")
    for name, call in json.loads((directory / "calls.json").read_text()).items():
        try:
            results[name] = run_call(call, rank)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    (directory / f"rank-{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
