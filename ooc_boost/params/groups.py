"""The declarations of all settings, in five groups."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from ooc_boost.params import values
from ooc_boost.params.values import Codec, Parser, Shard, choice, integer, list_of, number, parse_boolean

MAX_DEPTH = 30
MAX_BLOCK_ROWS = 65_536
MAX_RESAMPLE_INTERVAL = 256

OBJECTIVES = (
    "reg:squarederror",
    "reg:logistic",
    "reg:absoluteerror",
    "reg:quantileerror",
    "reg:pseudohubererror",
    "reg:gamma",
    "reg:tweedie",
    "count:poisson",
    "binary:logistic",
    "multi:softprob",
    "multi:softmax",
    "rank:ndcg",
    "rank:pairwise",
    "rank:map",
)
# XGBoost's objectives that are refused, with the reason.
UNSUPPORTED_OBJECTIVES = {
    "survival:aft": "it needs a lower and an upper bound as each row's label, and a store holds one label. "
    "For right-censored times, use count:poisson on the event indicator, with the time as --exposure.",
}
_FRACTION = number(0, 1, above=True)


@dataclass(frozen=True)
class Declaration:
    """The parser, help text and aliases of a setting. The flag of a `repeated` setting is repeatable."""

    parse: Parser
    help: str
    aliases: tuple[str, ...]
    repeated: bool


def setting(default: Any, parse: Parser, help: str, *aliases: str) -> Any:
    """Return the dataclass field of a setting with one value."""
    return field(default=default, metadata={"declaration": Declaration(parse, help, aliases, False)})


def repeated(parse_item: Parser, help: str, *aliases: str) -> Any:
    """Return the dataclass field of a setting with a tuple of values, empty by default."""
    return field(default=(), metadata={"declaration": Declaration(list_of(parse_item), help, aliases, True)})


@dataclass(frozen=True)
class InputOptions:
    """How source files are read."""

    label: str | None = setting(None, str, "The column to predict.")
    weight: str | None = setting(None, str, "A column of row weights.")
    group: str | None = setting(None, str, "A column of query ids, for ranking.")
    offset: str | None = setting(None, str, "A column added to the margin, in place of the base score.")
    ignore: tuple[str, ...] = repeated(str, "A column that is not a feature.")
    categorical: tuple[str, ...] = repeated(str, "A column whose values are categories, even if numbers.")
    format: str | None = setting(
        None,
        choice("libsvm", "parquet", "csv", "tsv"),
        "libsvm, parquet, csv or tsv. Default: from the file.",
    )
    absent: str = setting("missing", choice("missing", "zero"), "What an absent entry is: missing or zero.")
    drop_unlabelled: bool = setting(
        False, parse_boolean, "Drop and count rows with a missing or non-finite label."
    )
    delimiter: str | None = setting(None, str, "The field separator of CSV files.")
    no_header: bool = setting(False, parse_boolean, "CSV files have no header line.")
    skip_lines: int = setting(0, integer(0, 10_000), "Lines to skip at the top of each CSV file.")
    decimal: str = setting(".", choice(".", ","), "The decimal mark of CSV files, where it is ambiguous.")
    encoding: str | None = setting(None, str, "The encoding of text files, such as cp1252. Default: UTF-8.")
    na_values: tuple[str, ...] = repeated(
        str, "Another marker of a missing value in CSV files. With '', markers such as NA are names in text."
    )
    thousands: str | None = setting(
        None,
        choice(",", "."),
        "The thousands separator of CSV files, where it is ambiguous: a comma or a point.",
    )
    date_format: str | None = setting(
        None, str, "The strptime format of dates in CSV files, such as %d/%m/%Y. Default: from the cells."
    )
    quote: str | None = setting(
        None, choice('"', "'", "none"), "The quote character of CSV files, or none. Default: from the file."
    )
    escape: str | None = setting(
        None,
        choice("\\", '"'),
        "What escapes a quote within quotes: a backslash or a quote. Default: from the file.",
    )
    exposure: str | None = setting(
        None, str, "A column of positive exposures, such as time at risk. Its logarithm is the offset."
    )
    missing: float | None = setting(
        None, values.parse_missing_value, "A feature value that means missing, such as -999. NaN always does."
    )


@dataclass(frozen=True)
class SelectionOptions:
    """Which rows and columns a run uses. None of these needs a new ingest."""

    where: str | None = setting(
        None, values.parse_text, "Use only the rows for which this is true, written as for pandas' query."
    )
    feature: tuple[str, ...] = repeated(str, "A column that is a feature; the others are then left out.")
    valid_where: str | None = setting(
        None, values.parse_text, "Hold out the rows for which this is true, and score on them."
    )
    fold_column: str | None = setting(
        None, str, "A column whose equal values are held out together, such as customer ids, in any order."
    )
    time_column: str | None = setting(
        None, str, "A column of times, in any order. Held-out rows are later than the training rows."
    )


@dataclass(frozen=True)
class StoreOptions:
    """How blocks are laid out on disk."""

    shard: tuple[Shard, ...] = repeated(
        values.parse_shard,
        "DIR or DIR=WEIGHT: a directory that holds a fraction of the blocks. Default: the store.",
    )
    codec: Codec | None = setting(  # noqa: RUF009
        None, values.parse_codec, "none, lz4[:LEVEL] or zstd[:LEVEL]. Default: zstd:1."
    )
    block_rows: int | None = setting(
        None,
        integer(1, MAX_BLOCK_ROWS),
        f"The maximum rows in a block. It changes the cuts, and so the trees. Default: {MAX_BLOCK_ROWS}.",
    )


@dataclass(frozen=True)
class Resources:
    """Limits on memory, threads and I/O. None of these changes the trees."""

    memory: int | None = setting(
        None,
        values.parse_size,
        "The limit on resident memory, such as 2GiB. Default: half of what is available.",
    )
    threads: int | None = setting(
        None,
        integer(-1024, 1024),
        "Compute threads. Default: the cores this process may use.",
        "nthread",
        "n_jobs",
    )
    scratch: Path | None = setting(  # noqa: RUF009
        None, values.parse_path, "A directory for temporary files. Default: beside the store."
    )
    pin_pages: bool = setting(True, parse_boolean, "Keep pages in memory as far as the limit allows.")
    direct_io: bool | None = setting(
        None, parse_boolean, "Bypass the page cache when reading pages. Default: if they do not fit in it."
    )
    read_limit: int | None = setting(
        None, values.parse_size, "The maximum bytes per second to read from each shard."
    )
    checkpoint_seconds: float = setting(30.0, number(0), "The minimum time between two checkpoints.")
    verbose_eval: int = setting(
        0, values.parse_period, "Print the validation scores every N rounds, even if quiet; 0 is never."
    )


@dataclass(frozen=True)
class TrainParams:
    """What is learned. Names and meanings are XGBoost's."""

    rounds: int = setting(
        100, integer(0, 10**6), "Boosting rounds.", "n_estimators", "num_boost_round", "num_round"
    )
    objective: str | None = setting(
        None,
        choice(*OBJECTIVES, synonyms={"reg:linear": "reg:squarederror"}, unsupported=UNSUPPORTED_OBJECTIVES),
        f"The loss: {', '.join(OBJECTIVES)}. Default: chosen from the labels.",
    )
    eta: float = setting(0.3, number(0), "The factor on each new tree's leaves.", "learning_rate")
    eta_schedule: tuple[float, ...] = setting(
        (),
        values.parse_numbers,
        "The eta of each new round, such as 0.3,0.2,0.1. Later rounds use the last value.",
    )
    max_depth: int = setting(6, integer(0, MAX_DEPTH), "The maximum depth of a tree; 0 is no limit.")
    max_leaves: int = setting(0, integer(0, 1 << 20), "The maximum leaves of a tree; 0 is no limit.")
    grow_policy: str = setting(
        "depthwise",
        choice("depthwise", "lossguide"),
        "Which leaf splits next: the shallowest (depthwise), or the one with the highest gain (lossguide).",
    )
    num_parallel_tree: int = setting(
        1,
        integer(1, 10_000),
        "The trees that a round grows from the same gradients: a random forest.",
    )
    max_bin: int = setting(256, integer(2, 65_536), "Bins per feature; missing values take one of them.")
    reg_lambda: float = setting(1.0, number(0), "The L2 penalty on leaf weights.", "lambda")
    reg_alpha: float = setting(0.0, number(0), "The L1 penalty on leaf weights.", "alpha")
    gamma: float = setting(0.0, number(0), "The minimum gain of a split.", "min_split_loss")
    min_child_weight: float = setting(1.0, number(0), "The minimum hessian sum of a child.")
    max_delta_step: float | None = setting(
        None, number(0), "The maximum leaf weight before eta; 0 is no limit. Default: 0."
    )
    base_score: float | None = setting(
        None, number(), "The prediction before any tree. Default: from the labels."
    )
    tree_method: str = setting(
        "hist", choice("hist", "approx", "exact", synonyms={"auto": "hist"}), "hist, approx or exact."
    )
    proposal: str = setting(
        "global", choice("global", "local"), "approx: candidates per tree (global) or per node (local)."
    )
    sketch_eps: float | None = setting(
        None,
        number(1 / 65_536, 0.5),
        "approx: the fraction of hessian between candidates. Default: 1 / max_bin.",
    )
    subsample: float = setting(1.0, _FRACTION, "The fraction of rows that each tree learns from.")
    sampling_method: str = setting(
        "uniform", choice("uniform", "gradient_based"), "How rows are sampled: uniform or gradient_based."
    )
    resample_interval: int = setting(
        1,
        integer(1, MAX_RESAMPLE_INTERVAL),
        "With subsample: the rounds that one sample serves, which share one pass.",
    )
    full_rounds: int = setting(
        0,
        integer(0, 10**6),
        "With subsample: this many last rounds use all rows, for a lower loss.",
    )
    colsample_bytree: float = setting(1.0, _FRACTION, "The fraction of features for each tree.")
    colsample_bylevel: float = setting(1.0, _FRACTION, "The fraction of the tree's features for each level.")
    colsample_bynode: float = setting(1.0, _FRACTION, "The fraction of the level's features for each node.")
    feature_weights: tuple[float, ...] = setting(
        (), values.parse_numbers, "The relative probability of each feature in column sampling, by position."
    )
    monotone_constraints: tuple[tuple[str | int, int], ...] = setting(
        (), values.parse_monotone_constraints, "Directions by position, (1,0,-1), or by name, age=1,price=-1."
    )
    interaction_constraints: tuple[tuple[str | int, ...], ...] = setting(
        (), values.parse_interaction_constraints, "Sets of features that may share a branch: [[0,1],[2,3,4]]."
    )
    max_cat_to_onehot: int | None = setting(
        None,
        integer(1),
        "Features with fewer categories split one from the rest. Default: 4; 32 for Tweedie.",
    )
    max_cat_threshold: int = setting(64, integer(2), "A split lists fewer categories than this.")
    max_categories: int = setting(
        1024, integer(1, 65_534), "The most frequent categories of a feature that splits may list."
    )
    num_class: int | None = setting(
        None, integer(2, 1000), "Multiclass: the classes. Default: from the labels."
    )
    scale_pos_weight: float = setting(1.0, number(0, above=True), "A factor on the weight of positive rows.")
    tweedie_variance_power: float = setting(1.5, number(1, 1.999999), "reg:tweedie: the variance power.")
    quantile_alpha: float | tuple[float, ...] = setting(
        0.5,
        values.parse_quantile_levels,
        "reg:quantileerror: the quantile to predict, or several in ascending order, such as 0.05,0.5,0.95.",
    )
    huber_slope: float = setting(
        1.0, number(0, above=True), "reg:pseudohubererror: where the loss turns linear."
    )
    lambdarank_num_pair_per_sample: int = setting(32, integer(1), "Ranking: the top ranks that form pairs.")
    eval_metric: tuple[str, ...] = repeated(
        str, "A metric for validation data. Default: the objective's own."
    )
    valid_fraction: float | None = setting(
        None, number(0, 0.9, above=True), "Hold out this fraction of the training rows, and score on them."
    )
    fold_by: str = setting(
        "hash",
        choice("hash", "group", "time", "stratified"),
        "How rows are held out: by hash, by query group, by time (their order), or stratified by class.",
    )
    early_stopping_rounds: int | None = setting(
        None,
        integer(1),
        "Stop after this many rounds without a better last metric, and keep the best rounds.",
    )
    seed: int = setting(0, integer(0, 2**53), "The seed of sampling and rounding.", "random_state")

    @property
    def quantile_levels(self) -> tuple[float, ...]:
        """`quantile_alpha` as a tuple, even if it is one level."""
        return self.quantile_alpha if isinstance(self.quantile_alpha, tuple) else (self.quantile_alpha,)


GROUPS = (InputOptions, StoreOptions, Resources, SelectionOptions, TrainParams)


def iter_declarations(group: type) -> Iterator[tuple[str, Any, Declaration]]:
    """Yield the name, default and declaration of each setting in a group."""
    for item in fields(group):
        yield item.name, item.default, item.metadata["declaration"]
