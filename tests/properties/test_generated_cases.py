import pytest

from tests.properties.cases import draw_distinct
from tests.properties.small_cases import check_small_case, small_cases

CASE_COUNT = 50


@pytest.fixture(scope="module")
def drawn_cases():
    return draw_distinct(small_cases, CASE_COUNT, random_seed=0)


@pytest.mark.parametrize("index", range(CASE_COUNT))
def test_files_give_the_same_store_trees_and_predictions_under_any_constraints(drawn_cases, index):
    check_small_case(*drawn_cases[index])
