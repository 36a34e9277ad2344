import pytest

from ooc_boost.runtime.thread_pool import ThreadPool
from tests.model.conftest import rng

__all__ = ["rng"]


@pytest.fixture
def workers():
    with ThreadPool(3) as workers:
        yield workers
