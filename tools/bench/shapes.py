"""The shapes of data that the benchmarks cover."""

from dataclasses import dataclass, replace
from functools import partial

from tools.bench import generators, second_generators
from tools.bench.generators import Chunk


@dataclass(frozen=True)
class Shape:
    description: str
    n_rows: int
    values_per_row: int
    generate: partial[Chunk]  # takes the arguments `model_rng`, `rng` and `n_rows`
    format: str = "parquet"
    objective: str = "binary:logistic"
    n_classes: int = 0

    @property
    def has_strings(self) -> bool:
        return "max_cardinality" in self.generate.keywords

    def with_second_generator(self) -> Shape:
        generator = getattr(second_generators, self.generate.func.__name__)
        return replace(self, generate=partial(generator, **self.generate.keywords))


def _make_dense_shape(
    description: str, n_rows: int, n_columns: int, missing: float = 0.0, format: str = "parquet"
) -> Shape:
    return Shape(
        description,
        n_rows,
        n_columns,
        partial(generators.generate_dense, n_columns=n_columns, missing=missing),
        format,
    )


SHAPES = {
    "dense": _make_dense_shape("28 float columns", 10_000_000, 28),
    "narrow": _make_dense_shape("5 float columns, 2% missing", 50_000_000, 5, 0.02),
    "wide": _make_dense_shape("700 float columns, 30% missing", 500_000, 700, 0.3),
    "low-cardinality": Shape(
        "100 columns of 2 to 16 values",
        10_000_000,
        100,
        partial(generators.generate_integers, n_columns=100, levels=[2, 3, 4, 5, 8, 12, 16]),
    ),
    "one-hot": Shape(
        "4,227 columns, 20 present in a row",
        10_000_000,
        20,
        partial(generators.generate_one_hot, n_columns=4227, n_fields=20),
        "libsvm",
    ),
    "text": Shape(
        "500,000 columns, about 100 present in a row",
        1_000_000,
        100,
        partial(generators.generate_text, n_columns=500_000, n_draws=112),
        "libsvm",
    ),
    "click-log": Shape(
        "13 counts and 26 strings of up to 100,000 values",
        5_000_000,
        39,
        partial(generators.generate_click_log, max_cardinality=100_000),
    ),
    "multiclass": Shape(
        "10 classes, 54 float columns, 5% missing",
        1_000_000,
        54,
        partial(generators.generate_multiclass, n_columns=54, n_classes=10),
        objective="multi:softprob",
        n_classes=10,
    ),
    "ranking": Shape(
        "136 float columns, 5% missing, groups of about 100",
        1_000_000,
        136,
        partial(generators.generate_ranking, n_columns=136),
        objective="rank:ndcg",
    ),
}
NINE = tuple(SHAPES)
SHAPES |= {
    "whole-numbers": Shape(
        "28 columns of 250 whole numbers",
        100_000_000,
        28,
        partial(generators.generate_integers, n_columns=28, levels=[250]),
    ),
    "very-wide": _make_dense_shape("2,000 float columns", 200_000, 2000),
    "very-sparse": Shape(
        "1,000,000 columns, about 20 present in a row",
        5_000_000,
        20,
        partial(generators.generate_text, n_columns=1_000_000, n_draws=21),
        "libsvm",
    ),
    "dense-libsvm": _make_dense_shape(
        "28 float columns as about 1 GB of text", 2_700_000, 28, format="libsvm"
    ),
    "dense-csv": _make_dense_shape("28 float columns as about 1 GB of text", 3_500_000, 28, format="csv"),
    "click-log-large": Shape(
        "13 counts and 26 strings, with up to 10 million distinct values",
        20_000_000,
        39,
        partial(generators.generate_click_log, max_cardinality=12_500_000),
    ),
}
SECOND_SUFFIX = "-2"
SHAPES |= {name + SECOND_SUFFIX: shape.with_second_generator() for name, shape in SHAPES.items()}
SHAPE_SETS = {"nine": NINE, "nine" + SECOND_SUFFIX: tuple(name + SECOND_SUFFIX for name in NINE)}
