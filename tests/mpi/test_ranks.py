"""Ranks under a real mpiexec give the trees of a plain run. Each number of ranks is started once."""

import functools
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from tests.datasets import get_ignored_columns, make_mixed_table
from tests.marks import create_slow_param
from tests.mpi.launching import run_on_ranks
from tests.mpi.rank import run_call

ROW_COUNT = 70_000
BLOCK_ROWS = 7_000
SAMPLED = {"subsample": 0.3, "sampling_method": "gradient_based"}
LOCAL = {"tree_method": "approx", "proposal": "local", "max_bin": 16, "rounds": 2, "max_depth": 3}
INPUTS = {
    "binary": {"label": "yes"},
    "number": {"label": "y", "weight": "w"},
    "classes": {"label": "kind"},
    "queries": {"label": "kind", "group": "query"},
}
CASES = {
    "logistic": ("binary", {"valid": True, "eval_metric": ["logloss", "auc"], "max_categories": 9}),
    "early stopping": (
        "binary",
        {"valid_fraction": 0.2, "early_stopping_rounds": 1, "eta": 1.9, "rounds": 20},
    ),
    "folds in time": ("binary", {"folds": 2, "fold_by": "time", "few_categories_at_a_time": True}),
    "weighted": ("number", {"subsample": 0.7, "colsample_bynode": 0.5, "colsample_bytree": 0.5}),
    "median": ("number", {"objective": "reg:absoluteerror", **SAMPLED}),
    "quantiles": ("number", {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9]}),
    "multiclass": ("classes", {"objective": "multi:softprob", **SAMPLED}),
    "poisson": ("classes", {"objective": "count:poisson", "max_depth": 11, "rounds": 1}),
    "ranking": ("queries", {"valid": True}),
    "leaf-wise": (
        "binary",
        {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 40, "colsample_bynode": 0.5},
    ),
    "reused sample": ("queries", {**SAMPLED, "resample_interval": 2, "rounds": 6, "valid_fraction": 0.2}),
    "reused samples of folds": (
        "binary",
        {**SAMPLED, "resample_interval": 3, "rounds": 6, "full_rounds": 1, "folds": 2},
    ),
    "global approx": ("number", {"tree_method": "approx", "rounds": 2, "colsample_bytree": 0.7}),
    "local approx": ("binary", LOCAL),
}
# A reused sample is drawn by page, and the pages of files end where each rank's rows do.
FILE_CASES = [case for case, (_, settings) in CASES.items() if "resample_interval" not in settings]
# The second rank has other threads and far less memory than the rest.
UNEQUAL = {"1": {"threads": 3, "pin_pages": False, "fault": "min memory"}}
RESUMED = {"rounds": 5, "model": "model.json", "subsample": 0.5, "valid_fraction": 0.1}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mpi")
    table = make_mixed_table(ROW_COUNT)
    # Queries end where blocks do, so that files can end there too.
    queries = table["query"].to_numpy() + np.arange(ROW_COUNT) // BLOCK_ROWS
    table = table.set_column(table.schema.get_field_index("query"), "query", pa.array(queries))
    pq.write_table(make_mixed_table(40_000, seed=0), directory / "valid.parquet")
    layouts = {
        "even": [table.slice(start, BLOCK_ROWS) for start in range(0, ROW_COUNT, BLOCK_ROWS)],
        "uneven": [table.slice(0, 0), table.slice(0, 31_111), table.slice(31_111)],
        "small": [table.slice(0, 900)],
        "repeating": [table.slice(0, 900)] * 2,
        # Each file lacks a class and a column that the other has.
        "unlike": [
            pa.table({"a": np.arange(300) % 7, "kind": ["p", "q"] * 150}),
            pa.table({"b": np.arange(300) % 5, "kind": ["q", "r"] * 150}),
        ],
        "negative": [pa.table({"a": np.arange(300), "y": np.full(300, sign)}) for sign in (1, -1)],
    }
    for name, parts in layouts.items():
        (directory / name).mkdir()
        for index, part in enumerate(parts):
            pq.write_table(part, directory / name / f"{index}.parquet")
    (directory / "unlabelled").mkdir()
    (directory / "unlabelled" / "0.csv").write_text("a,y\n" + "1,\n" * 200)
    (directory / "unlabelled" / "1.csv").write_text(
        "a,y\n" + "".join(f"{n % 9},{n % 3}\n" for n in range(150))
    )
    for name in INPUTS:
        ooc_boost.ingest(directory / "even", directory / name, **get_input_options(name))
    ooc_boost.ingest(directory / "small", directory / "small store", **get_input_options("binary"))
    return directory


def get_input_options(name):
    return {**INPUTS[name], "ignore": get_ignored_columns(*INPUTS[name].values()), "block_rows": BLOCK_ROWS}


def make_call(directory, case, data=None, **changes):
    """From the case's store, or from the files of `data`."""
    name, settings = CASES[case]
    settings = {
        "data": directory / (data or name),
        **get_input_options(name),
        "rounds": 3,
        "max_depth": 5,
        **settings,
    }
    return settings | ({"valid": directory / "valid.parquet"} if "valid" in settings else {}) | changes


def make_calls(directory, rank_count):
    calls = {case: make_call(directory, case, on=UNEQUAL, scratch="scratch") for case in CASES}
    if rank_count == 1:
        return {case: calls[case] for case in ("logistic", "global approx")}
    calls |= {f"{case} from files": make_call(directory, case, "even", on=UNEQUAL) for case in FILE_CASES}
    few = {"data": directory / "unlike", "label": "kind", "rounds": 2}
    for data_name in ("small store", "small"):
        calls |= {
            f"{case} from {data_name}": make_call(directory, case, data_name, rounds=2)
            for case in ("logistic", "local approx", "early stopping")
        }
        calls[f"approx from {data_name}"] = make_call(
            directory, "logistic", data_name, tree_method="approx", **SAMPLED
        )
        calls[f"sampled from {data_name}"] = make_call(directory, "logistic", data_name, **SAMPLED)
    if rank_count == 3:
        return calls | {
            "uneven": make_call(directory, "logistic", "uneven"),
            "uneven again": make_call(
                directory, "logistic", "uneven", store="new", on={"2": {"fault": "slow"}}
            ),
        }
    stopped = make_call(directory, "weighted", **RESUMED)
    return calls | {
        "cached pages": make_call(directory, "logistic"),
        "uncached pages in the shards": make_call(directory, "logistic", max_bin=33),
        "cached pages of files": make_call(directory, "logistic", "even"),
        "unlike files": few,
        "unlabelled": {"data": directory / "unlabelled", "label": "y", "drop_unlabelled": True, "rounds": 2},
        "damage": make_call(directory, "weighted", on={"1": {"fault": "damage"}}),
        "callback": make_call(directory, "weighted", on={"1": {"stop_after": 2}}),
        "fault": stopped | {"on": {"1": {"fault": "disk fault"}}},
        "resumed": stopped,
        "exact": few | {"tree_method": "exact"},
        "other parameters": few | {"on": {"1": {"eta": 0.1}}},
        "other stores": make_call(directory, "logistic", on={"1": {"data": directory / "small store"}}),
        "other files": few | {"on": {"1": {"data": directory / "unlike" / "0.parquet"}}},
        "bad label": {"data": directory / "negative", "label": "y", "objective": "count:poisson"},
        "repeated queries": make_call(directory, "ranking", "repeating"),
        "in memory": {"data": [[1.0], [2.0]]},
    }


@pytest.fixture(scope="module")
def run_without_mpi(directory):
    """The outcome of a call without MPI. Running these first compiles the kernels for the ranks."""
    known = {}

    def run(given):
        given = {name: value for name, value in given.items() if name not in ("on", "scratch", "model")}
        if (key := repr(given)) not in known:
            store = (
                {} if (given["data"] / "ooc-store.json").exists() else {"store": directory / f"{len(known)}"}
            )
            known[key] = run_call(given | store)
            assert "error" not in known[key], known[key]
        return known[key]

    for case in CASES:
        run(make_call(directory, case))
    return run


@pytest.fixture(scope="module")
def run_with_mpi(directory, run_without_mpi):
    return functools.cache(
        lambda count: run_on_ranks(count, make_calls(directory, count), directory / f"{count} ranks")
    )


def get_tree_digests(result):
    assert "error" not in result, result["error"]
    return [model["trees"] for model in result["models"]]


@pytest.mark.parametrize(
    ("rank_count", "case"),
    [
        (1, "logistic"),
        (1, "global approx"),
        *((2, case) for case in CASES),
        *(create_slow_param(3, case) for case in CASES),
    ],
)
def test_one_store_gives_the_trees_and_scores_of_a_plain_run(
    directory, run_without_mpi, run_with_mpi, rank_count, case
):
    assert run_with_mpi(rank_count)[case] == [run_without_mpi(make_call(directory, case))] * rank_count


def test_early_stopping_stopped(directory, run_without_mpi):
    result = run_without_mpi(make_call(directory, "early stopping"))
    assert result["models"][0]["rounds"] < len(result["reported_rounds"]) < 20


@pytest.mark.parametrize("case", FILE_CASES)
@pytest.mark.parametrize("rank_count", [2, create_slow_param(3)])
def test_files_that_end_with_blocks_give_the_plain_trees(
    directory, run_without_mpi, run_with_mpi, rank_count, case
):
    expected = run_without_mpi(make_call(directory, case))
    for result in run_with_mpi(rank_count)[f"{case} from files"]:
        assert get_tree_digests(result) == get_tree_digests(expected)
        for model, other in zip(result["models"], expected["models"], strict=True):
            assert model["vocabularies"] == other["vocabularies"]
            assert model["history"] == {
                name: pytest.approx(curve) for name, curve in other["history"].items()
            }


def test_each_rank_ingests_only_its_files_onto_its_local_disk(directory, run_with_mpi):
    run_with_mpi(2)
    for rank in range(2):
        stores = list((directory / "2 ranks" / f"disk-{rank}").glob("ooc-stores/even-*/*"))
        assert {store.name for store in stores} == {f"rank-{rank}-of-2"}
        assert {ooc_boost.Store(store).n_rows for store in stores} == {ROW_COUNT // 2}


@pytest.mark.slow
def test_any_files_give_trees_that_do_not_depend_on_timing(directory, run_without_mpi, run_with_mpi):
    first = run_with_mpi(3)["uneven"]
    second = run_with_mpi(3)["uneven again"]
    assert first == second == [first[0]] * 3
    losses = [
        result["models"][0]["history"]["valid-logloss"]
        for result in (first[0], run_without_mpi(make_call(directory, "logistic")))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.005)


@pytest.mark.parametrize("case", ["logistic", "local approx", "early stopping", "approx", "sampled"])
@pytest.mark.parametrize("data_name", ["small store", "small"])
@pytest.mark.parametrize("rank_count", [2, create_slow_param(3)])
def test_ranks_without_rows(directory, run_without_mpi, run_with_mpi, rank_count, data_name, case):
    expected = run_without_mpi(make_calls(directory, rank_count)[f"{case} from small store"])
    assert run_with_mpi(rank_count)[f"{case} from {data_name}"] == [expected] * rank_count


@pytest.mark.parametrize(
    "name",
    ["cached pages", "uncached pages in the shards", "cached pages of files", "unlike files", "unlabelled"],
)
def test_other_ways_to_the_plain_trees(directory, run_without_mpi, run_with_mpi, name):
    assert (
        list(map(get_tree_digests, run_with_mpi(2)[name]))
        == [get_tree_digests(run_without_mpi(make_calls(directory, 2)[name]))] * 2
    )


def test_all_ranks_start_over_after_a_damaged_page(directory, run_without_mpi, run_with_mpi):
    assert run_with_mpi(2)["damage"] == [run_without_mpi(make_call(directory, "weighted"))] * 2


def test_a_callback_on_any_rank_stops_all(run_with_mpi):
    assert [result["reported_rounds"] for result in run_with_mpi(2)["callback"]] == [[1, 2]] * 2


def test_all_resume_from_a_checkpoint_that_only_the_first_rank_sees(directory, run_without_mpi, run_with_mpi):
    assert run_with_mpi(2)["fault"] == [
        {"error": "Rank 1: The disk is gone."},
        {"error": "The disk is gone."},
    ]
    expected = run_without_mpi(make_calls(directory, 2)["resumed"])
    assert run_with_mpi(2)["resumed"] == [expected | {"reported_rounds": [3, 4, 5]}] * 2
    written = [sorted(Path(directory, "2 ranks", f"disk-{rank}").glob("model*")) for rank in range(2)]
    assert [list(map(os.path.basename, paths)) for paths in written] == [["model.json"], []]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("exact", "exact needs each column sorted over all rows"),
        ("other parameters", "Ranks 0 and 1 have different parameters"),
        ("other stores", "Ranks 0 and 1 have different rows in their stores"),
        ("other files", "Ranks 0 and 1 have different source files"),
        ("bad label", "1.parquet, row 1"),
        ("repeated queries", "this query id comes back"),
        ("in memory", "not data in memory"),
    ],
)
def test_every_rank_learns_the_cause(run_with_mpi, name, cause):
    for result in run_with_mpi(2)[name]:
        assert cause in result["error"]
        assert "Traceback" not in result["error"]
