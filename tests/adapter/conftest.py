import pytest
import xgboost

from ooc_boost import xgboost as adapter


@pytest.fixture(autouse=True)
def single_thread():
    with xgboost.config_context(nthread=1), adapter.config_context(nthread=1):
        yield
