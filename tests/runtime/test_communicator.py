"""The collectives that are built on `allgather`."""

import numpy as np
import pytest

from tests.runtime.thread_ranks import run_on_ranks


@pytest.mark.parametrize(("n_ranks", "root"), [(1, 0), (3, 0), (3, 2)])
def test_broadcast_returns_the_data_of_the_root(n_ranks, root):
    results = run_on_ranks(
        n_ranks, lambda communicator: communicator.broadcast(b"%d" % communicator.rank, root)
    )
    assert results == [b"%d" % root] * n_ranks


@pytest.mark.parametrize("n_ranks", [1, 3])
@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_allreduce_max_is_elementwise_and_in_place(n_ranks, dtype):
    arrays = np.random.default_rng(0).integers(-99, 99, (n_ranks, 4, 5)).astype(dtype)
    expected = arrays.max(axis=0)
    run_on_ranks(n_ranks, lambda communicator: communicator.allreduce_max(arrays[communicator.rank]))
    assert (arrays == expected).all()


def test_every_rank_receives_the_arrays_of_all_ranks_in_order():
    def exchange_arrays(communicator):
        received = communicator.iter_rank_arrays([np.arange(3)] * communicator.rank)
        return [[array.tolist() for array in arrays] for arrays in received]

    assert run_on_ranks(3, exchange_arrays) == [[[], [[0, 1, 2]], [[0, 1, 2]] * 2]] * 3
