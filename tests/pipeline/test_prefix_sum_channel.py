"""Tasks receive the carries of their predecessors, and a failure leaves none of them waiting."""

import pytest

from ooc_boost.pipeline.prefix_sum_channel import PrefixSumChannel
from ooc_boost.runtime.thread_pool import ThreadPool


def compute_prefix_sums(channel, n_items, failing=None):
    totals = [None] * n_items

    def add_item(_, item):
        if item == failing:
            raise OSError("unreadable")
        totals[item] = item + (channel.receive(item) if item else 0)
        channel.send(item + 1, totals[item])

    channel.parallel_for(add_item, n_items)
    return totals


@pytest.mark.parametrize("failing", [0, 17, 49])
def test_a_failure_ends_the_pass_and_does_not_affect_the_next(failing):
    with ThreadPool(6) as workers:
        channel = PrefixSumChannel(workers)
        with pytest.raises(OSError, match="unreadable"):
            compute_prefix_sums(channel, 50, failing)
        assert compute_prefix_sums(channel, 50) == [item * (item + 1) // 2 for item in range(50)]
