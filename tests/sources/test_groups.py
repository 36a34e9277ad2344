import numpy as np
import pytest

from ooc_boost.data.schema import MAX_GROUP_ROWS
from ooc_boost.sources import Rows
from tests.sources.reading import get_error_message, read, write_parquet_file


def build_grouped_rows(keys):
    return Rows(np.zeros((len(keys), 1), np.float32), np.zeros(len(keys)), group=keys)


def test_a_query_may_span_files_but_not_come_back(tmp_path):
    write_parquet_file(tmp_path, {"x": [0, 0], "y": [0, 0], "q": [9, -5]}, "1.parquet")
    write_parquet_file(tmp_path, {"x": [0, 0], "y": [0, 0], "q": [-5.0, 3.0]}, "2.parquet")
    assert read(tmp_path, label="y", group="q").get_target("group") == [9, 2**64 - 5, 2**64 - 5, 3]
    last = write_parquet_file(tmp_path, {"x": [0, 0], "y": [0, 0], "q": [3, 9]}, "3.parquet")
    for start in ((0, 0), (2, 1)):
        assert f"{last}, row 2: this query id comes back" in get_error_message(
            tmp_path, label="y", group="q", start=start
        )


@pytest.mark.parametrize("n_groups", [3, 300_000])
def test_a_repeat_is_found_at_any_distance(n_groups):
    keys = np.random.default_rng(0).permutation(n_groups)
    assert read(build_grouped_rows(keys)).n_rows == n_groups
    assert f"Row {n_groups + 1}: this query id" in get_error_message(
        build_grouped_rows(np.append(keys, keys[0]))
    )


def test_the_largest_group():
    keys = np.repeat([1, 2, 3], [10, MAX_GROUP_ROWS, 10])
    assert read(build_grouped_rows(keys)).n_rows == len(keys)
    keys[9] = 2
    assert f"Row {MAX_GROUP_ROWS + 10}: the query has more than" in get_error_message(
        build_grouped_rows(keys)
    )
