"""Check that our models are as good as XGBoost's on public data sets.

Both train with their own objectives and their default settings. After 30 and after 100 rounds, our held-out
loss may be at most 1% above XGBoost's, or our ranking score at most 1% below. Harmless changes move a loss by
2% on small sets, so each figure is a mean over five bin counts. Scores are computed from each tool's margins.

  python -m tools.quality DIRECTORY [--sets a9a housing] [--objectives reg:gamma]
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from scipy import sparse
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.datasets import load_svmlight_files

import ooc_boost
from ooc_boost.kernels.jit import Array
from ooc_boost.params.objective_tasks import get_task
from tools.bench.quality_metrics import compute_mean_ndcg

MAX_BINS = (248, 252, 256, 260, 264)
ROUND_COUNTS = (30, 100)
TOLERANCE = 0.01

# Each set's file, with {} for "train" or "test" where it comes in two, and its label column.
SETS = {
    "a9a": ("a9a.{}.libsvm", None),
    "agaricus": ("agaricus.{}.libsvm", None),
    "cocoa": ("cocoa_text.{}.libsvm", None),
    "lgb_rank": ("lgb_rank.{}", None),
    "trec": ("trec_news_2018.{}.libsvm", None),
    "higgs": ("higgs_sample.{}.tsv", "c0"),
    "covertype": ("covertype_part.csv.gz", "Cover_Type"),
    "housing": ("california_housing_raw.csv", "median_house_value"),
    "claims": ("freMTPL2freq.parquet", "ClaimNb"),
    "flights": ("flights_3m.parquet", "delay"),
}
# Their test files have about 500 rows, where noise exceeds TOLERANCE. Each bin count holds out another fold.
_CROSS_VALIDATED_SETS = ("cocoa", "higgs")
_EXPOSURE = "Exposure"
_RANKING_OBJECTIVES = ("rank:ndcg", "rank:pairwise", "rank:map")


@dataclass(frozen=True)
class Case:
    data: str
    objective: str
    settings: dict[str, Any] = field(default_factory=dict)


CASES = (
    *(Case(name, "binary:logistic") for name in ("a9a", "agaricus", "cocoa", "higgs")),
    Case("a9a", "binary:logistic", {"scale_pos_weight": 3}),
    Case("higgs", "reg:logistic"),
    *(Case("covertype", objective) for objective in ("multi:softprob", "multi:softmax")),
    *(Case(name, objective) for name in ("lgb_rank", "trec") for objective in _RANKING_OBJECTIVES),
    *(Case("housing", objective) for objective in ("reg:squarederror", "reg:gamma", "reg:absoluteerror")),
    *(Case("housing", "reg:quantileerror", {"quantile_alpha": level}) for level in (0.9, (0.05, 0.5, 0.95))),
    Case("housing", "reg:pseudohubererror", {"huber_slope": 50_000}),
    *(Case("claims", objective) for objective in ("reg:tweedie", "count:poisson")),
    Case("flights", "reg:squarederror"),
)


@dataclass(frozen=True)
class DataSplit:
    """Training or held-out rows: the `data` argument for ooc_boost, and the same rows for XGBoost."""

    data: Any
    features: Any
    label: Array
    group: Array | None = None
    offset: Array | None = None

    def to_dmatrix(self, case: Case) -> xgboost.DMatrix:
        # XGBoost's rank:map refuses graded labels, and ours reads them in this way.
        label = self.label > 0 if case.objective == "rank:map" else self.label
        return xgboost.DMatrix(
            self.features, label, qid=self.group, base_margin=self.offset, enable_categorical=True
        )


def load_libsvm_splits(case: Case, directory: Path) -> Iterator[DataSplit]:
    paths = [directory / SETS[case.data][0].format(split) for split in ("train", "test")]
    loaded = load_svmlight_files(paths, zero_based=True, query_id=True)
    for path, features, label, qid in zip(paths, loaded[::3], loaded[1::3], loaded[2::3], strict=True):
        if (sizes_file := Path(f"{path}.query")).exists():
            sizes = np.loadtxt(sizes_file, int)
            qid = np.repeat(np.arange(len(sizes)), sizes)
        if len(qid):
            yield DataSplit(path, features, label, np.cumsum(np.diff(qid, prepend=qid[0]) != 0))
        else:
            yield DataSplit(path, features, (label > 0).astype(float))


def load_table_splits(case: Case, directory: Path, work_directory: Path) -> Iterator[DataSplit]:
    pattern, label = SETS[case.data]
    if "{}" in pattern:
        paths = [directory / pattern.format(split) for split in ("train", "test")]
        tables = [pd.read_csv(path, sep="\t", header=None).add_prefix("c") for path in paths]
    else:
        table = (pd.read_parquet if pattern.endswith(".parquet") else pd.read_csv)(directory / pattern)
        table = table.drop(columns="IDpol", errors="ignore")
        table = table.astype(dict.fromkeys(table.select_dtypes(["object", "string"]), "category"))
        held_out = np.random.default_rng(0).random(len(table)) < 0.2
        tables = [table[~held_out], table[held_out]]
    for split_index, rows in enumerate(tables):
        rows.to_parquet(path := work_directory / f"{split_index}.parquet", index=False)
        features = rows.drop(columns=label)
        offset = np.log(features.pop(_EXPOSURE).to_numpy()) if case.objective == "count:poisson" else None
        for name in features.select_dtypes("datetime"):
            features[name] = (features[name] - tables[0][name].min()).dt.total_seconds()
        labels = rows[label].to_numpy(float)
        if get_task(case.objective) == "multiclass":
            labels = np.unique(tables[0][label]).searchsorted(labels)
        yield DataSplit(path, features, labels, offset=offset)


def create_fold_splits(splits: list[DataSplit], fold: int) -> list[DataSplit]:
    """Return the rows of all `splits` in memory: those outside `fold`, and those in it."""
    parts = [split.features for split in splits]
    features = sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.vstack(parts)
    label = np.concatenate([split.label for split in splits])
    is_held_out = np.random.default_rng(0).permutation(len(label)) % len(MAX_BINS) == fold
    pairs = [(features[rows], label[rows]) for rows in (~is_held_out, is_held_out)]
    return [DataSplit(pair, *pair) for pair in pairs]


def compute_score(case: Case, split: DataSplit, margin: Array) -> float:
    """The objective's loss, or for ranking NDCG@10, with binary labels for rank:map."""
    label = split.label
    margin = margin.astype(float)
    if split.group is not None:
        label = (label > 0).astype(float) if case.objective == "rank:map" else label
        return compute_mean_ndcg(label, margin, split.group, 10)
    if power := {"count:poisson": 1, "reg:tweedie": 1.5, "reg:gamma": 2}.get(case.objective):
        return float(metrics.mean_tweedie_deviance(label, np.exp(margin), power=power))
    match case.objective:
        case "reg:squarederror":
            loss = metrics.root_mean_squared_error(label, margin)
        case "reg:absoluteerror":
            loss = metrics.mean_absolute_error(label, margin)
        case "reg:quantileerror":
            quantiles = np.sort(margin.reshape(len(label), -1)).T
            pairs = zip(quantiles, np.ravel(case.settings["quantile_alpha"]), strict=True)
            loss = np.mean([metrics.mean_pinball_loss(label, values, alpha=level) for values, level in pairs])
        case "reg:pseudohubererror":
            loss = np.mean(np.hypot(1, (margin - label) / case.settings["huber_slope"]) - 1)
        case "binary:logistic" | "reg:logistic":
            loss = metrics.log_loss(label, expit(margin))
        case _:
            loss = metrics.log_loss(label, softmax(margin, axis=1), labels=range(margin.shape[1]))
    return float(loss)


def run_checks(
    case: Case, directory: Path, work_directory: Path, n_threads: int
) -> Iterator[tuple[str, bool]]:
    """Yield a report line for each check, and whether it passed."""
    label = SETS[case.data][1]
    splits = list(
        load_libsvm_splits(case, directory)
        if label is None
        else load_table_splits(case, directory, work_directory)
    )
    training, held_out = splits
    inputs: dict[str, Any] = {
        "label": label,
        "exposure": None if training.offset is None else _EXPOSURE,
        "store": work_directory / "store",
    }
    scores = np.zeros((len(ROUND_COUNTS), 2))  # ours, and XGBoost's
    for fold, max_bin in enumerate(MAX_BINS):
        if case.data in _CROSS_VALIDATED_SETS:
            training, held_out = create_fold_splits(splits, fold)
            inputs = {}
        held_out_matrix = held_out.to_dmatrix(case)
        settings = {**case.settings, "objective": case.objective, "max_bin": max_bin, "nthread": n_threads}
        model = ooc_boost.train(training.data, rounds=max(ROUND_COUNTS), **inputs, **settings)
        if get_task(case.objective) == "multiclass":
            settings["num_class"] = model.ensemble.n_outputs
        booster = xgboost.train(settings, training.to_dmatrix(case), max(ROUND_COUNTS))
        for index, round_count in enumerate(ROUND_COUNTS):
            margins = (
                model[:round_count].predict(held_out.data, margin=True),
                booster[:round_count].predict(held_out_matrix, output_margin=True),
            )
            scores[index] += [compute_score(case, held_out, margin) / len(MAX_BINS) for margin in margins]

    direction = -1 if get_task(case.objective) == "ranking" else 1
    for round_count, (ooc_boost_score, xgboost_score) in zip(ROUND_COUNTS, scores, strict=True):
        change = ooc_boost_score / xgboost_score - 1
        yield (
            f"{round_count:3} rounds: {ooc_boost_score:<11.6g} XGBoost {xgboost_score:<11.6g} {change:+7.2%}",
            direction * change <= TOLERANCE,
        )

    # The flights' timestamps need thresholds that XGBoost's float32 cannot hold.
    if case.data != "flights":
        model.save(work_directory / "model.json")
        loaded = xgboost.Booster(model_file=work_directory / "model.json")
        features = training.features
        features = features[:, : loaded.num_features()] if label is None else features
        xgboost_margins = loaded.inplace_predict(features, predict_type="margin", base_margin=training.offset)
        ooc_margins = model.predict(training.data, margin=True)
        relative_difference = abs(xgboost_margins - ooc_margins).max() / abs(ooc_margins).max()
        yield (
            f"our model in XGBoost: margins differ by {relative_difference:.1e} of the largest, "
            "allowed 1e-05",
            relative_difference <= 1e-5,
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "directory",
        metavar="directory",
        nargs="?",
        default=os.environ.get("OOC_BOOST_DATA"),
        help="default: $OOC_BOOST_DATA",
    )
    add("--sets", nargs="+", choices=SETS, default=SETS)
    add("--objectives", nargs="+", metavar="NAME", choices=sorted({case.objective for case in CASES}))
    add("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    xgboost.set_config(nthread=options.threads)
    if options.directory is None:
        parser.error("Give the directory that holds the data sets, or set OOC_BOOST_DATA.")
    directory = (
        Path(options.directory, "data")
        if Path(options.directory, "data").is_dir()
        else Path(options.directory)
    )
    cases = [
        case
        for case in CASES
        if case.data in options.sets and case.objective in (options.objectives or [case.objective])
    ]
    if not cases:
        parser.error("None of those objectives is checked on those sets.")
    for case in cases:
        if not (path := directory / SETS[case.data][0].format("train")).exists():
            parser.error(f"{path} does not exist. Leave out '{case.data}' with --sets.")

    print(f"ooc_boost {ooc_boost.__version__} against XGBoost {xgboost.__version__}")
    outcomes = []
    for case in cases:
        print(f"\n{case.data}, {case.objective}", *(f"{key}={value}" for key, value in case.settings.items()))
        with tempfile.TemporaryDirectory() as work_directory:
            for line, passed in run_checks(case, directory, Path(work_directory), options.threads):
                print(f"  {'ok  ' if passed else 'MISS'} {line}", flush=True)
                outcomes.append(passed)
    print(f"\n{sum(outcomes)} of {len(outcomes)} checks hold.")
    return 0 if outcomes and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
