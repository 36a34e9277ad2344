"""Functions that run as coroutines get one pass for their requests, and end together on an error."""

import threading
from functools import partial

import pytest

from ooc_boost.pipeline.shared_passes import PassScheduler


class RecordingLoader:
    is_streaming = True
    resident_pages = ("page",)
    count_pass = None

    def __init__(self, name, passes):
        self._name = name
        self._passes = passes

    def for_each_page(self, callback, segments):
        self._passes.append((self._name, segments))
        for page_index in range(2):
            callback(0, page_index, None)


def test_requests_are_merged_and_later_loaders_wait_for_earlier_ones():
    passes, visits = [], []
    scheduler = PassScheduler()
    training, validation = (scheduler.share_loader(RecordingLoader(name, passes)) for name in "tv")

    def run_round(name, segments_by_pass):
        assert training.resident_pages is None
        for segments in segments_by_pass:
            training.for_each_page(lambda _, page_index, __: visits.append(f"{name}{page_index}"), segments)
        validation.for_each_page(lambda *_: None)

    scheduler.run_interleaved(
        [partial(run_round, "a", [None, [3]]), partial(run_round, "b", [[0], [1], [2]])]
    )
    assert passes == [("t", None), ("t", [1, 3]), ("t", [2]), ("v", None)]
    assert visits == ["a0", "b0", "a1", "b1"] * 2 + ["b0", "b1"]
    assert training.resident_pages == ("page",)


@pytest.mark.parametrize("fails_in_pass", [False, True])
def test_an_error_unwinds_every_function(fails_in_pass):
    scheduler = PassScheduler()
    pages = scheduler.share_loader(RecordingLoader("t", []))
    unwound = []

    def raise_error(*_):
        raise OSError("disk failure")

    def fail_after_one_pass():
        pages.for_each_page(raise_error if fails_in_pass else lambda *_: None)
        raise_error()

    def loop_forever():
        try:
            while True:
                pages.for_each_page(lambda *_: None)
        finally:
            unwound.append(True)

    with pytest.raises(OSError, match="disk failure"):
        scheduler.run_interleaved([loop_forever, fail_after_one_pass, loop_forever])
    assert unwound == [True, True]
    assert "ooc-task" not in [thread.name for thread in threading.enumerate()]
