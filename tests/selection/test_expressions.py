import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ooc_boost import ingest, train
from ooc_boost.api.context import open_context
from ooc_boost.api.ranks import open_training_store
from ooc_boost.errors import InputError, NoRowsError
from ooc_boost.store.rebuild import to_batch
from tests.datasets import get_comparable_trees
from tests.selection.tables import create_frame, draw_expression

FRAME = create_frame()
# With a bin for each value, the cuts do not depend on the boundaries of blocks.
SETTINGS = {"rounds": 2, "max_depth": 4, "max_bin": 2048, "threads": 1}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return ingest(FRAME, tmp_path_factory.mktemp("data") / "store", label="y", weight="w", block_rows=300)


def select_rows(store, where):
    """Return the first feature of the rows that training would read."""
    with open_context({"where": where, "threads": 1}, None, quiet=True) as context:
        try:
            with open_training_store(store, None, context, overwrite=False) as view:
                batches = (
                    to_batch(view.get_block(index), np.zeros(1, np.uint64)) for index in range(view.n_blocks)
                )
                return [int(row) for batch in batches for row in batch.features.get_column(0)]
        except NoRowsError:
            return []


def test_random_expressions_select_the_rows_of_pandas(store):
    rng = np.random.default_rng(0)
    partial_count = 0
    for _ in range(300):
        where = draw_expression(rng)
        expected = FRAME.query(where, engine="python")["row"].tolist()
        assert select_rows(store, where) == expected, where
        partial_count += 0 < len(expected) < len(FRAME)
    assert partial_count > 250


@pytest.mark.parametrize("seed", range(12))
def test_a_filtered_run_learns_the_trees_of_the_rows_of_pandas(store, seed):
    rng = np.random.default_rng(seed)
    while len(rows := FRAME.query(where := draw_expression(rng), engine="python")) not in range(50, 1100):
        pass
    settings = SETTINGS | {"subsample": 0.8, "tree_method": ("hist", "exact")[seed % 2]}
    model = train(store, where=where, **settings)
    expected = train(rows.reset_index(drop=True), label="y", weight="w", **settings)
    assert get_comparable_trees(model) == get_comparable_trees(expected), where
    np.testing.assert_array_equal(model.predict(FRAME), expected.predict(FRAME))


def test_other_column_types():
    table = pa.table(
        {
            "row": [0, 1, 2, 3],
            "date": pa.array([20_000, 20_001, 20_002, None], pa.date32()),
            "utc": pa.array([0, 3600, 7200, None], pa.timestamp("s", "UTC")),
            "clock": pa.array([60, 30_600, 86_000, 0], pa.time32("s")),
            "wait": pa.array([30, 5400, 90_000, None], pa.duration("s")),
            "flag": [True, False, None, True],
            "shop": [7, 10, 9, None],
            "address": [{"zip": code} for code in (1, 2, 3, 4)],
            "y": ["a", "b", "a", "c"],
        }
    )
    store = ingest(table, "store", label="y", categorical="shop", block_rows=2)
    cases = {
        "date == '2024-10-05'": [1],
        "date > '2024-10-04 12:00'": [1, 2],
        "date in ['2024-10-04', '2024-10-06']": [0, 2],
        "date >= '2024-10'": [0, 1, 2],
        "date - utc > '20000 days'": [1, 2],
        "utc >= '1970-01-01 02:00+01:00'": [1, 2],
        "clock < '08:30'": [0, 3],
        "wait >= '90 min'": [1, 2],
        "~flag": [1],
        "flag or row == 2": [0, 2, 3],
        "shop < 9.5": [0, 2],
        "shop not in (7, 9)": [1, 3],
        "shop == '10'": [1],
        "address.zip > 3 |\n y == 'b'": [1, 3],
    }
    assert {where: select_rows(store, where) for where in cases} == cases


@pytest.mark.parametrize(
    ("where", "selected"),
    [
        ("id == 9007199254740993", None),
        ("id in [9007199254740992]", None),
        ("id - 9007199254740992 == 0", None),
        ("id > 5", [0, 1]),
        ("x > 0.123456789", None),
        ("x > 0.123456789 and row > 0", [1, 2]),
        ("x > 0.1234", [0, 1, 2]),
        ("x * 10 >= 3", None),
        ("x >= 0.3", [1, 2]),
    ],
)
def test_a_row_that_rounding_leaves_undecided_is_refused(where, selected):
    frame = pd.DataFrame({"row": range(3), "id": [2**53, 2**53 + 1, 5], "x": [0.12345679, 0.3, 2], "y": 1.0})
    store = ingest(frame, "store", label="y")
    if selected is None:
        with pytest.raises(InputError, match=r"Row [12]: --where .* cannot be decided"):
            select_rows(store, where)
    else:
        assert select_rows(store, where) == selected == frame.query(where)["row"].tolist()


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("count = 1", "not a valid expression"),
        ("cuont > 1", "Did you mean 'count'"),
        ("count > @limit", "variable"),
        ("open('created', 'w') == 1", "not supported"),
        ("[x for x in count] == 1", "not supported"),
        ("count", "not a condition"),
        ("'count' > 1", "has no column"),
        ("count == 'DE'", "cannot be compared"),
        ("country > 3", "holds text such as"),
        ("day > 20250201", "Dates, times and durations are quoted"),
        ("day > '02/01/2025'", "not a timestamp"),
        ("seen > '2025-02-01 00:00:00.000000001'", "nanoseconds"),
        ("x == None", "isna"),
        ("count in stock", "needs a list"),
        ("x" + " + 1" * 3000 + " > 0", "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_expressions(store, where, message):
    with pytest.raises(InputError, match=message):
        select_rows(store, where)


def test_values_that_ingest_has_merged_are_refused():
    frame = pd.DataFrame({"row": range(4), "x": [0, np.nan, -9, 2], "query": [1, 1, 2, 2], "y": 1.0})
    zeros = ingest(frame, "zeros", label="y", absent="zero")
    marked = ingest(frame, "marked", label="y", missing=-9, group="query")
    assert select_rows(zeros, "x != 0") == [2, 3]
    assert select_rows(marked, "x.isna()") == [1, 2]
    for store, where, message in [
        (zeros, "x.isna()", "cannot be told from zeros"),
        (marked, "x == -9", "read as missing"),
        (marked, "query > 1", "hash of each query id"),
    ]:
        with pytest.raises(InputError, match=message):
            select_rows(store, where)
