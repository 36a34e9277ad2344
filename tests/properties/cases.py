"""One generated case of the whole product: write files, ingest, train and predict under constraints."""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.objectives.choice import LOG_LINK_NAMES
from ooc_boost.params.groups import OBJECTIVES
from ooc_boost.store.reader import StoreReader
from tests.properties.stored_values import assert_store_equals
from tests.properties.tables import TableSpec, build_features, build_targets, draw_table_spec
from tests.properties.writers import WriterSpec, draw_writer_spec, write_files

METHODS = (
    {"tree_method": "hist"},
    {"tree_method": "hist"},
    {"tree_method": "hist", "sampling_method": "gradient_based", "subsample": 0.5},
    {
        "tree_method": "hist",
        "sampling_method": "gradient_based",
        "subsample": 0.5,
        "resample_interval": 2,
        "rounds": 5,
    },
    {"tree_method": "hist", "subsample": 0.5, "resample_interval": 3, "full_rounds": 1, "rounds": 5},
    {"tree_method": "approx"},
    {"tree_method": "approx", "proposal": "local"},
    {"tree_method": "exact"},
)
GROWTH_SETTINGS = (
    {},
    {},
    {"grow_policy": "lossguide", "max_leaves": 7, "max_depth": 0},
    {"max_leaves": 5},
    {"eta_schedule": "0.9,0.3"},
    {"num_parallel_tree": 2, "colsample_bynode": 0.5},
    {"feature_weights": None, "colsample_bytree": 0.6},  # The weights depend on the number of features.
)
_MISSING_VALUE = 2  # It occurs in the integer and decimal columns.
# The only refusals that generated data can deserve, besides those about memory.
EXPECTED_REFUSALS = re.compile(
    r"no feature with a value|no feature column|cannot learn from labels with 1 distinct"
    r"|is ambiguous in the order|Nearly every value is distinct"
)
_SUGGESTED_LIMIT = re.compile(r"--memory (\d+)MiB")
_MAX_EXPLAINED_VALUES = 10**7
_MAX_ATTEMPTS = 3  # The memory for bins and category names is known only after a phase that can be refused.


@dataclass(frozen=True)
class Case:
    writer: WriterSpec
    table: TableSpec
    objective: str
    method: int  # an index into METHODS
    block_rows: int
    memory_mib: int
    threads: int
    shard_count: int
    codec: str
    has_validation: bool
    output_suffix: str
    growth: int = 0  # an index into GROWTH_SETTINGS
    has_missing_value: bool = False
    has_objective_option: bool = False  # several quantiles, or an exposure column


@dataclass(frozen=True)
class CommandResult:
    status: int
    output: str
    errors: str
    peak_mib: float = 0


@st.composite
def draw_case(draw, scale, block_rows, memory_limits):
    writer = draw(draw_writer_spec())
    return Case(
        writer,
        draw(draw_table_spec(scale, writer.types, is_text=writer.format != "parquet")),
        draw(st.sampled_from(OBJECTIVES)),
        draw(st.integers(0, len(METHODS) - 1)),
        draw(st.sampled_from(block_rows)),
        draw(st.sampled_from(memory_limits)),
        draw(st.sampled_from([1, 2, 5, 16])),
        draw(st.integers(1, 3)),
        draw(st.sampled_from(["zstd:1", "lz4", "none"])),
        draw(st.booleans()),
        draw(st.sampled_from(["parquet", "csv"])),
        draw(st.integers(0, len(GROWTH_SETTINGS) - 1)),
        draw(st.sampled_from([False, False, True])),
        draw(st.booleans()),
    )


def draw_distinct(strategy, count, random_seed):
    """Return `count` tuples that start with a `Case`.

    Hypothesis often varies one table, so those count once.
    """
    by_table_seed = {}

    @seed(random_seed)
    @settings(
        max_examples=8 * count + 50,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        deadline=None,
    )
    @given(strategy)
    def collect(arguments):
        by_table_seed[arguments[0].table.seed] = arguments

    collect()
    assert len(by_table_seed) >= count
    return list(by_table_seed.values())[-count:]


def check_case(case, directory, run_command):
    """`run_command(argv)` runs the command line under the constraints. The reference run has none.

    Returns the outcome, or raises `AssertionError`.
    """
    data = directory / "data"
    data.mkdir()
    row_count, is_table = case.table.row_count, case.writer.format != "libsvm"
    features = build_features(case.table)
    targets = build_targets(case.objective, row_count, case.table.seed)
    if is_table and case.has_objective_option and case.objective in LOG_LINK_NAMES:
        targets["exposure"] = 1 + np.arange(row_count) % 4 / 4
    table = pa.table(
        {
            "row": np.arange(row_count),
            **dict(zip(features.column_names, features.columns, strict=True)),
            **targets,
        }
    )
    references = write_files(table, case.writer, data)
    roles = {"label": "y", "ignore": "row", "group": "qid", "exposure": "exposure"}
    inputs = {role: name for role, name in roles.items() if is_table and name in table.column_names}
    if case.has_missing_value:
        inputs["missing"] = _MISSING_VALUE
    params = _get_params(case, data, directory, inputs)
    has_text = any(
        "text" in name or name.startswith(("binary", "dictionary", "struct"))
        for name in features.column_names
    )
    if has_text and params["tree_method"] == "exact":
        params["tree_method"] = "hist"
    keep = ["row", *[name for name in features.column_names if "text" in name][:1]] if is_table else []
    del table, features

    expected, refusal = _run_reference(data, directory, case, inputs | params)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (inputs | params).items()]
    flags += [f"--shard={directory / f'shard{index}'}" for index in range(case.shard_count)]
    flags += [
        f"--codec={case.codec}",
        f"--block-rows={case.block_rows}",
        *[f"--valid={data}"] * case.has_validation,
    ]
    model_path, store_path = directory / "model.json", directory / "store"
    result = _run_within_limit(
        case, run_command, ["train", data, f"--store={store_path}", f"--model={model_path}", *flags]
    )
    if refusal is not None:
        assert result.status == 2 and refusal in result.errors, result.errors
        return f"refused as expected: {refusal}"
    assert result.status == 0, result.errors
    assert_store_equals(
        store_path,
        references,
        [name for name in ("row", "qid", "exposure") if is_table and name in references[0].column_names],
        inputs.get("missing"),
    )
    assert _read_trees(model_path) == _read_trees(directory / "reference.json")

    output = directory / f"predictions.{case.output_suffix}"
    argv = [
        "predict",
        model_path,
        data,
        f"--output={output}",
        "--margin",
        *(f"--keep={name}" for name in keep),
        *["--top-contribs=2"] * case.has_validation,
    ]
    result = _run_within_limit(case, run_command, argv)
    assert result.status == 0, result.errors
    assert json.loads(result.output)["rows"] == row_count
    _assert_predictions_equal(output, expected, has_row_ids=is_table)
    return "passed"


def _get_params(case, data, directory, inputs):
    params = {"objective": case.objective, "rounds": 2, "max_depth": 3}
    params |= METHODS[case.method] | GROWTH_SETTINGS[case.growth]
    if "resample_interval" in params:
        params.pop("num_parallel_tree", None)
    if case.has_objective_option and case.objective == "reg:quantileerror":
        params["quantile_alpha"] = "0.1,0.5,0.9"
    if case.has_objective_option and case.objective == "count:poisson":
        params["eval_metric"] = "poisson-deviance"
    if "feature_weights" in params:
        feature_count = 1  # If the ingest is refused, so are both runs.
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            ooc_boost.ingest(data, directory / "reference", block_rows=case.block_rows, **inputs)
            with StoreReader(directory / "reference") as store:
                feature_count = (
                    len(store.schema.columns or ()) or sum(group.count for group in case.table.groups) + 1
                )
        params["feature_weights"] = ",".join(str(index % 3 + 0.5) for index in range(feature_count))
    return params


def _run_reference(data, directory, case, arguments):
    """Return the margins of an unconstrained run, or the cause for which it is refused."""
    with warnings.catch_warnings(action="ignore"):
        try:
            store, path = directory / "reference", directory / "reference.json"
            model = ooc_boost.train(
                data, store=store, model=path, block_rows=case.block_rows, threads=1, **arguments
            )
        except InputError as error:
            cause = EXPECTED_REFUSALS.search(str(error))
            assert cause, error
            return None, cause[0]
        margins = model.predict(data, margin=True)
        if margins.size * model.n_features <= _MAX_EXPLAINED_VALUES:
            _assert_contributions_sum_to(margins, model.predict(data, contribs=True))
        return margins, None


def _assert_contributions_sum_to(margins, contributions):
    """Several outputs of a sparse model are a list of matrices."""
    is_list = isinstance(contributions, list)
    sums = (
        np.column_stack([one.sum(axis=-1) for one in contributions])
        if is_list
        else contributions.sum(axis=-1)
    )
    np.testing.assert_allclose(sums, margins, atol=1e-4 * max(1, np.abs(margins).max()))


def _run_within_limit(case, run_command, argv):
    """Run a command, and again with the limit that it suggests, as long as it is refused for memory."""
    limit = case.memory_mib
    for _ in range(_MAX_ATTEMPTS):
        result = run_command([*map(str, argv), f"--memory={limit}MiB", f"--threads={case.threads}", "--json"])
        assert "Traceback" not in result.errors and result.status in (0, 2), result.errors
        assert result.peak_mib <= limit, f"{argv[0]} took {result.peak_mib:.0f} of {limit} MiB"
        if result.status == 0 or not (suggestion := _SUGGESTED_LIMIT.search(result.errors)):
            break
        assert int(suggestion[1]) > limit, result.errors
        limit = int(suggestion[1])
    return result


def _read_trees(path):
    learner = json.loads(path.read_bytes())["learner"]
    return learner["learner_model_param"], learner["gradient_booster"]["model"]["trees"]


def _assert_predictions_equal(path, expected, has_row_ids):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
    else:
        table = pa.csv.read_csv(
            path, pa.csv.ReadOptions(block_size=64 << 20), pa.csv.ParseOptions(newlines_in_values=True)
        )
    margins = [
        table[name].to_numpy().astype(np.float32) for name in table.column_names if name.startswith("margin")
    ]
    np.testing.assert_array_equal(np.column_stack(margins), expected.reshape(len(expected), -1))
    if has_row_ids:
        np.testing.assert_array_equal(table["row"].cast(pa.int64()), np.arange(len(expected)))
