"""A second generator for each shape, to check speed on distributions that the code was not tuned on.

Columns are uniform, bimodal, rounded or inflated with zeros, and each depends on its predecessor. Targets
are sums of threshold rules. The arguments are those of `generators`.
"""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from ooc_boost.kernels.jit import Array
from tools.bench.generators import Chunk, draw_binary_labels

_RULE_COUNT = 48
_COPY_PROBABILITY = 0.25  # that a quantile repeats the one in the previous column


def generate_dense(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, missing: float = 0.0
) -> Chunk:
    quantiles = _draw_quantiles(rng, n_rows, n_columns)
    label = _draw_labels(rng, 2.2 * _apply_rules(model_rng, quantiles) - 0.7)
    return Chunk(label, _to_float_columns(quantiles, rng, missing))


def generate_integers(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, levels: list[int]
) -> Chunk:
    """Each column has a random entry of `levels` as its value count, and random frequencies."""
    quantiles = _draw_quantiles(rng, n_rows, n_columns)
    columns = {}
    for column_index, values in enumerate(quantiles):
        frequencies = model_rng.dirichlet(np.full(model_rng.choice(levels), 2.0))
        codes = np.searchsorted(np.cumsum(frequencies[:-1]).astype(np.float32), values)
        columns[f"x{column_index}"] = pa.array(codes.astype(np.int32))
    return Chunk(_draw_labels(rng, 2.2 * _apply_rules(model_rng, quantiles)), columns)


def generate_multiclass(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_classes: int
) -> Chunk:
    quantiles = _draw_quantiles(rng, n_rows, n_columns)
    logits = np.stack([1.5 * _apply_rules(model_rng, quantiles) for _ in range(n_classes)])
    logits += model_rng.normal(0, 0.7, (n_classes, 1)) + rng.gumbel(size=logits.shape)
    return Chunk(logits.argmax(axis=0).astype(np.int32), _to_float_columns(quantiles, rng, 0.05))


def generate_ranking(model_rng: Generator, rng: Generator, n_rows: int, n_columns: int) -> Chunk:
    """Groups of log-normal size, with a mean of about 100 rows, and grades from 0 to 3."""
    quantiles = _draw_quantiles(rng, n_rows, n_columns)
    sizes = np.clip(rng.lognormal(4.4, 0.65, n_rows // 10 + 1), 10, 1000).astype(np.int64)
    group = np.searchsorted(np.cumsum(sizes), np.arange(n_rows), "right")
    relevance = _apply_rules(model_rng, quantiles) + rng.laplace(0, 0.5, n_rows)
    label = np.digitize(relevance, [0.5, 1.5, 2.5]).astype(np.int32)
    return Chunk(label, _to_float_columns(quantiles, rng, 0.05), group=group)


def generate_one_hot(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_fields: int
) -> Chunk:
    """Fields of random width, whose columns have random frequencies. 3% of the fields are absent."""
    widths = 2 + model_rng.multinomial(n_columns - 2 * n_fields, model_rng.dirichlet(np.full(n_fields, 0.6)))
    quantiles = _draw_quantiles(rng, n_rows, n_fields)
    fields = [
        start + np.searchsorted(np.cumsum(model_rng.dirichlet(np.full(width, 0.3))[:-1]), values)
        for start, width, values in zip(np.cumsum(widths) - widths, widths, quantiles, strict=True)
    ]
    is_present = rng.random((n_rows, n_fields), np.float32) >= 0.03
    indices = np.column_stack(fields)[is_present]
    row_starts = np.append(0, np.cumsum(is_present.sum(axis=1)))
    label = _draw_labels(rng, 2.2 * _apply_rules(model_rng, quantiles) - 1)
    return Chunk(label, entries=(row_starts, indices, np.ones(len(indices), np.float32)))


def generate_text(model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_draws: int) -> Chunk:
    """Documents of gamma-distributed length, with hashed Pareto-distributed words as unit-length vectors."""
    lengths = 1 + rng.gamma(3, n_draws / 3, n_rows).astype(np.int64)
    rows = np.repeat(np.arange(n_rows), lengths)
    ranks = np.minimum(20 * rng.pareto(0.45, len(rows)), 2**40).astype(np.int64)
    keys, counts = np.unique(rows * n_columns + ranks * 7919 % n_columns, return_counts=True)
    rows, words = np.divmod(keys, n_columns)
    values = np.round(counts / np.sqrt(np.bincount(rows, counts**2))[rows], 4).astype(np.float32)
    margin = np.bincount(rows, model_rng.laplace(size=n_columns)[words] * values)
    row_starts = np.searchsorted(rows, np.arange(n_rows + 1))
    return Chunk(_draw_labels(rng, 1.5 * margin), entries=(row_starts, words, values))


def generate_click_log(model_rng: Generator, rng: Generator, n_rows: int, max_cardinality: int) -> Chunk:
    """13 geometric counts, and 26 strings of varying length with Pareto frequencies. Clicks are rare."""
    quantiles = _draw_quantiles(rng, n_rows, 39)
    margin = 1.2 * _apply_rules(model_rng, quantiles[:13]) - 3
    columns = {
        f"x{column_index}": pa.array(
            (-np.log1p(-values) * 2.0**column_index).astype(np.int64),
            mask=rng.random(n_rows, np.float32) < 0.4 * (column_index % 2),
        )
        for column_index, values in enumerate(quantiles[:13])
    }
    cardinalities = np.exp(model_rng.uniform(1.2, np.log(max_cardinality), 26)).astype(np.int64)
    for column_index, (values, n_values) in enumerate(zip(quantiles[13:], cardinalities, strict=True)):
        codes = np.minimum(3 / (1 - values.astype(np.float64)) ** 2 - 3, 2**40).astype(np.int64) % n_values
        margin += 0.2 * model_rng.laplace(size=512)[codes % 512]
        texts = pa.array(codes, mask=rng.random(n_rows, np.float32) < 0.02).cast(pa.string())
        columns[f"c{column_index}"] = pc.binary_join_element_wise(f"field{column_index}", texts, "=")
    return Chunk(_draw_labels(rng, margin), columns)


def _draw_labels(rng: Generator, margin: Array) -> Array:
    return draw_binary_labels(rng, margin).astype(np.int32)


def _draw_quantiles(rng: Generator, n_rows: int, n_columns: int) -> Array:
    """Return uniform float32[n_columns, n_rows], in which neighbouring columns are dependent."""
    quantiles = rng.random((n_columns, n_rows), np.float32)
    for previous, column in pairwise(quantiles):
        np.copyto(column, previous, where=rng.random(n_rows, np.float32) < _COPY_PROBABILITY)
    return quantiles


def _apply_rules(model_rng: Generator, quantiles: Array) -> Array:
    """Return a sum of conjunctions of one to three thresholds, with mean 0 and a variance of about one."""
    signal = np.zeros(quantiles.shape[1], np.float32)
    for rule_index in range(_RULE_COUNT):
        columns = model_rng.choice(min(len(quantiles), 4 * _RULE_COUNT), 1 + rule_index % 3, replace=False)
        probabilities = model_rng.uniform(0.15, 0.85, len(columns))
        is_matched = (quantiles[columns] < probabilities[:, None].astype(np.float32)).all(axis=0)
        mean = probabilities.prod()
        weight = model_rng.normal() / np.sqrt(_RULE_COUNT * mean * (1 - mean))
        signal += np.float32(weight) * (is_matched - np.float32(mean))
    return signal


def _to_float_columns(quantiles: Array, rng: Generator, missing: float) -> dict[str, pa.Array]:
    """Return columns in which every second one has nulls, at twice the fraction `missing`."""
    columns = {}
    for column_index, values in enumerate(quantiles):
        match column_index % 5:
            case 0:
                values = 2000 * values - 1000
            case 1:
                values = -np.log1p(-values)
            case 2:
                values = np.where(values < 0.4, values, 10 + values * values)
            case 3:
                values = np.round(20 / np.sqrt(1 - values), 2)
            case _:
                values = np.maximum(values - np.float32(0.3), 0) ** 3
        has_nulls = missing and column_index % 2
        mask = rng.random(len(values), np.float32) < 2 * missing if has_nulls else None
        columns[f"x{column_index}"] = pa.array(values, mask=mask)
    return columns
