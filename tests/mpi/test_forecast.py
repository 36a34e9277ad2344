"""The forecast under mpiexec: one rank measures, and rank 0 prints it once."""

import numpy as np

import ooc_boost
from tests.mpi.launching import start_ranks, wait_for_ranks

# Rank 1 alone has a read limit, and no rank waits for it.
SCRIPT = """
import os
import ooc_boost
from ooc_boost.pipeline.page_file import RateLimiter

RateLimiter.wait_until = lambda *_: None
read_limit = 1000 if os.environ["PMI_RANK"] == "1" else None
ooc_boost.train("store", mpi=True, quiet=False, rounds=2, max_depth=2, pin_pages=False, read_limit=read_limit)
"""


def test_the_forecast_is_that_of_the_slowest_rank():
    values = np.random.default_rng(0).random((131_072, 4), np.float32)
    ooc_boost.ingest((values, values[:, 0]), "store")
    status, _, err = wait_for_ranks(start_ranks(2, "-c", SCRIPT))
    assert status == 0, err
    assert err.count("Predicted: 9 min a round") == 1  # 2 passes over half of the rows, at 4 bytes each
    assert "These figures are for rank 1," in err
