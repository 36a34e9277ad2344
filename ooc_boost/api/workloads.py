"""Small calls of the public API that reach every kernel, so that later runs compile nothing.

A kernel compiles once for each combination of argument types. A feature with new kernels, or with new types
for existing ones, adds an entry to `WORKLOADS`. Each workload runs in an empty directory.
"""

import gzip
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from ooc_boost.api import Model, Rows, Store, cv, ingest, reshard, train
from ooc_boost.api.saved_model import SavedModel
from ooc_boost.gradients.quantizer import MIN_INT16_ROWS
from ooc_boost.params.thresholds import override_thresholds

_ROW_COUNT = 3000
_TARGETS = "value", "flag", "class", "grade", "weight", "query"
_SPILL_THRESHOLDS = {
    "optional_training_bytes": 0,
    "spool_bytes": 0,
    "category_count_bytes": 1024,
    "group_run_size": 16,
    "parquet_page_scan_bytes": 0,
}


@dataclass(frozen=True)
class Workload:
    name: str
    run: Callable[[Path], None]
    is_serving: bool = False  # whether applying a model needs it


def _create_table(label: str, *other_targets: str, has_large_values: bool = True) -> Any:
    """Return numbers, sparse columns, categories and timestamps, with the given targets."""
    random = np.random.default_rng(0)
    x, cities = random.normal(size=_ROW_COUNT), random.integers(0, 40, _ROW_COUNT)
    score = x + np.sin(cities) + random.normal(size=_ROW_COUNT)
    grades = np.digitize(score, [-0.5, 0.5])
    columns = {
        "x": pa.array(x, mask=random.random(_ROW_COUNT) < 0.1),
        "count": random.integers(0, 5, _ROW_COUNT),
        "city": [f"city {city}" for city in cities],
        "shop": [f"shop {city % 3}" for city in cities],
        **{f"one_hot_{index}": (cities % 4 == index).astype(np.float32) for index in range(4)},
        **{f"rare_{index}": pa.array(score, mask=random.random(_ROW_COUNT) > 0.02) for index in range(4)},
    }
    if has_large_values:
        columns["moment"] = (1_700_000_001 + 1000 * cities).astype("datetime64[s]")
    targets = np.exp(score / 2), score > 0, [f"class {grade}" for grade in grades], grades
    named = dict(
        zip(
            _TARGETS,
            (*targets, random.random(_ROW_COUNT), random.permutation(_ROW_COUNT // 20).repeat(20)),
            strict=True,
        )
    )
    return pa.table(columns | {name: named[name] for name in (label, *other_targets)})


def _write_files(directory: Path, table: Any) -> list[Path]:
    paths = [directory / f"rows.{suffix}" for suffix in ("parquet", "csv", "csv.gz")]
    pq.write_table(table, paths[0])
    pyarrow.csv.write_csv(table, paths[1])
    paths[2].write_bytes(gzip.compress(paths[1].read_bytes().replace(b'"city 1"', b'" city ""1"""')))
    return paths


def _write_libsvm(directory: Path, scale: float) -> Path:
    ids = np.random.default_rng(0).integers(0, 500, _ROW_COUNT)
    path = directory / "rows.libsvm"
    path.write_text("".join(f"{i % 2} 0:{(i + 1) * scale} {1 + i % 2}:1 {3 + i}:{i % 7 + 1}\n" for i in ids))
    return path


def _train_model(data: Any, directory: Path, label: str | None = None, **settings: Any) -> Model:
    """Data that is not a store is ingested to `directory / "store"` first."""
    if not isinstance(data, Store):
        data = ingest(data, directory / "store", label=label, overwrite=True, quiet=True)
    settings.setdefault("rounds", 3)
    return train(data, quiet=True, **settings)


def _predict_tables(directory: Path) -> None:
    for label, objective in (("flag", None), ("class", None), ("value", "count:poisson")):
        table = _create_table(label, has_large_values=label != "flag")
        model = _train_model(table, directory, label=label, objective=objective)
        path = directory / ("model.ubj" if label == "flag" else "model.json")
        model.save(path)
        model = Model.load(path)
        unknown_names = pa.array([f"Other {row}" for row in range(len(table))])
        unknown = table.set_column(table.schema.get_field_index("city"), "city", unknown_names)
        files = _write_files(directory, table)
        for data in (table[:1].to_pylist(), table[:1], table, unknown, Store(directory / "store"), *files):
            model.predict(data)
            model.transform(data)
        for output in ("scores.csv", "scores.parquet"):
            SavedModel(path).predict_to_file(files[0], directory / output, keep=["city"], quiet=True)


def _predict_arrays(directory: Path) -> None:
    matrix = np.random.default_rng(0).normal(size=(_ROW_COUNT, 4))
    model = _train_model(Rows(matrix, matrix[:, 0]), directory)
    for rows in (matrix[:1], matrix, matrix.astype(np.float32), np.asfortranarray(matrix)):
        model.predict(rows)
    for scale in (1.5, 1e9):
        path = _write_libsvm(directory, scale)
        model = _train_model(path, directory)
        model.predict_to_file(path, directory / "scores.csv", quiet=True)
        model.predict(Store(directory / "store"))
    random = np.random.default_rng(0)
    id_triples = (np.sort(random.choice(500, 3, replace=False)) for _ in range(_ROW_COUNT))
    path.write_text("".join(f"{a % 2} {a}:1 {b}:2 {c}:3\n" for a, b, c in id_triples))
    _train_model(path, directory, min_child_weight=0, max_depth=12).predict(Store(directory / "store"))


def _explain_predictions(directory: Path) -> None:
    for depth in (3, 12):
        for has_large_values in (False, True):
            table = _create_table("value", has_large_values=has_large_values)
            model = _train_model(table, directory, label="value", max_depth=depth)
            for data in (table[:1].to_pylist(), table, pa.concat_tables([table] * 10)):
                model.predict(data, contribs=True)
            model.predict_to_file(table, directory / "scores.csv", contribs=True, top_contribs=2, quiet=True)
    path = _write_libsvm(directory, 1.5)
    model = _train_model(path, directory)
    model.predict_to_file(path, directory / "scores.parquet", contribs=True, top_contribs=2, quiet=True)


def _train_objectives(
    targets: Sequence[str], objectives: Sequence[str], metrics: Sequence[str], directory: Path
) -> None:
    """`targets` are the label, and optionally the query ids."""
    roles: dict[str, Any] = dict(zip(("label", "group"), targets, strict=False))
    for weight in (None, "weight"):
        table = _create_table(*targets, *filter(None, [weight]))
        store = ingest(table, directory / "store", weight=weight, overwrite=True, quiet=True, **roles)
        for objective in objectives:
            settings: dict[str, Any] = {"objective": objective, "eval_metric": metrics}
            if objective == "reg:quantileerror":
                settings = {"objective": objective, "quantile_alpha": [0.1, 0.9]}
            _train_model(store, directory, valid_fraction=0.2, **settings)
            model = _train_model(store, directory, valid=table, **settings)
            for is_spilled in (False, True):
                with override_thresholds(**_SPILL_THRESHOLDS) if is_spilled else nullcontext():
                    model.evaluate(table, eval_metric=settings.get("eval_metric"), quiet=True)


def _train_variants(variants: Sequence[dict[str, Any]], directory: Path) -> None:
    """Train with each of the settings `variants` on dense and sparse rows, in memory and streamed."""
    sources: list[tuple[Any, dict[str, Any]]] = [
        (_create_table("value", "weight"), {"label": "value", "weight": "weight"}),
        (_create_table("flag", has_large_values=False), {"label": "flag"}),
        (_write_libsvm(directory, 1.5), {}),
    ]
    for data, roles in sources:
        store = ingest(data, directory / "store", block_rows=1024, overwrite=True, quiet=True, **roles)
        for settings in variants:
            _train_model(store, directory, **settings)
            with override_thresholds(**_SPILL_THRESHOLDS):
                _train_model(store, directory, pin_pages=False, threads=2, **settings)


def _maintain_stores(directory: Path) -> None:
    table = _create_table("grade", "query")
    for path in _write_files(directory, table):
        with override_thresholds(**_SPILL_THRESHOLDS):
            store = ingest(
                path, directory / "store", label="grade", group="query", overwrite=True, quiet=True
            )
    table = _create_table("class")
    store = ingest(table, store.path, label="class", overwrite=True, quiet=True)
    store = ingest(table, store.path, append=True, quiet=True)
    store.describe(quiet=True)
    store.verify(quiet=True)
    for codec in ("zstd", "none"):
        reshard(store, codec=codec, quiet=True)
        cv(store, folds=2, rounds=2, quiet=True)
    model = _train_model(store, directory, model=directory / "model.json", checkpoint_seconds=0)
    _train_model(store, directory, init_model=model, valid=table)


def _evaluate_large_data(directory: Path) -> None:
    """Reach the metrics' histograms, which replace sorting for many rows, and their spilled class scores."""
    for label in ("flag", "grade"):
        table = _create_table(label)
        if label == "grade":
            table = table.drop_columns(label).append_column(label, pa.array(np.arange(_ROW_COUNT) % 20))
        objective = "binary:logistic" if label == "flag" else "multi:softprob"
        model = _train_model(table, directory, label=label, objective=objective)
        rows = pa.concat_tables([table] * (100 if label == "flag" else 10))
        model.evaluate(rows, eval_metric=["auc", "aucpr"], quiet=True)
        model.evaluate(table, by="shop", baseline=model, quiet=True)


def _train_special_cases(directory: Path) -> None:
    table = _create_table("flag")
    _train_model(table, directory, label="flag", objective="reg:squarederror", scale_pos_weight=2)
    _train_model(table, directory, label="flag", objective="binary:logistic", scale_pos_weight=2)
    _train_model(table, directory, label="flag", objective="count:poisson", valid=table)
    path = _write_libsvm(directory, 1.5)
    _train_model(path, directory, valid=path).evaluate(path, quiet=True)


def _train_with_int16_gradients(directory: Path) -> None:
    for label in ("flag", "value"):
        table = pa.concat_tables([_create_table(label)] * (MIN_INT16_ROWS // _ROW_COUNT + 1))
        store = ingest(table, directory / "store", label=label, overwrite=True, quiet=True)
        for settings in (*_DEPTHS, *_SAMPLING, *_METHOD_VARIANTS[::2]):
            _train_model(store, directory, **settings)


def _select_rows(directory: Path) -> None:
    table = _create_table("flag")
    store = ingest(table, directory / "store", label="flag", quiet=True)
    where = "city in ('city 1', 'city 2') or x > 0 and moment > '2023-11-15'"
    model = _train_model(store, directory, where=where, valid_where="count == 1")
    for data in (store, table):
        model.evaluate(data, where=where, quiet=True)
    for settings in ({"fold_by": "stratified"}, {"fold_column": "city"}, {"time_column": "moment"}):
        cv(store, folds=2, rounds=2, quiet=True, **settings)  # type: ignore[arg-type]


_DEPTHS: list[dict[str, Any]] = [{"max_depth": depth, "min_child_weight": 0} for depth in (4, 10, 18)]
_SAMPLING: list[dict[str, Any]] = [
    {"subsample": 0.3, "sampling_method": method, "resample_interval": interval, "rounds": 5} | depth
    for method in ("uniform", "gradient_based")
    for interval in (1, 2)
    for depth in _DEPTHS[:2]
]
_HIST_VARIANTS: list[dict[str, Any]] = [
    *_DEPTHS,
    {"max_bin": 1024},
    {"max_leaves": 8, "grow_policy": "lossguide", "max_depth": 0},
    {"colsample_bytree": 0.7, "colsample_bynode": 0.7, "subsample": 0.9, "num_parallel_tree": 2},
    {"monotone_constraints": {0: 1}, "interaction_constraints": [[0, 1]], "reg_alpha": 0.1},
]
_METHOD_VARIANTS: list[dict[str, Any]] = [
    method | depth
    for method in (
        {"tree_method": "approx"},
        {"tree_method": "approx", "proposal": "local"},
        {"tree_method": "exact"},
    )
    for depth in _DEPTHS[:2]
]
_REGRESSIONS = "squarederror", "absoluteerror", "quantileerror", "pseudohubererror", "gamma", "tweedie"

WORKLOADS = (
    Workload("predicting tables", _predict_tables, is_serving=True),
    Workload("predicting arrays", _predict_arrays, is_serving=True),
    Workload("explaining", _explain_predictions, is_serving=True),
    Workload("stores", _maintain_stores),
    Workload("evaluating", _evaluate_large_data),
    Workload("special cases", _train_special_cases),
    Workload("selecting", _select_rows),
    Workload(
        "regression",
        partial(
            _train_objectives,
            ["value"],
            [*(f"reg:{name}" for name in _REGRESSIONS), "count:poisson"],
            ["rmse", "mae"],
        ),
    ),
    Workload(
        "binary",
        partial(_train_objectives, ["flag"], ["binary:logistic"], ["logloss", "error", "auc", "aucpr"]),
    ),
    Workload(
        "multiclass", partial(_train_objectives, ["class"], ["multi:softprob"], ["mlogloss", "merror", "auc"])
    ),
    Workload(
        "ranking", partial(_train_objectives, ["grade", "query"], ["rank:ndcg", "rank:pairwise"], ["ndcg@5"])
    ),
    Workload("binary ranking", partial(_train_objectives, ["flag", "query"], ["rank:map"], ["map"])),
    Workload("many rows", _train_with_int16_gradients),
    Workload("hist", partial(_train_variants, _HIST_VARIANTS)),
    Workload("sampling", partial(_train_variants, _SAMPLING)),
    Workload("approx and exact", partial(_train_variants, _METHOD_VARIANTS)),
)
