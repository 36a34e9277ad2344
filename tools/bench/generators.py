"""Seeded rows with skew, correlated columns and missing values.

A generator takes `model_rng`, which has the same seed for every chunk and so fixes the target function, and
`rng`, which draws this chunk's rows.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.random import Generator

from ooc_boost.kernels.jit import Array

_N_FACTORS = 4
_MAX_INFORMATIVE = 40
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Chunk:
    """Rows as named columns, or as sparse entries."""

    label: Array
    columns: dict[str, pa.Array] | None = None
    entries: tuple[Array, Array, Array] | None = None  # row starts, indices and values
    group: Array | None = None  # from 0 within the chunk


def generate_dense(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, missing: float = 0.0
) -> Chunk:
    latent = _draw_latent_features(rng, n_rows, n_columns)
    label = draw_binary_labels(rng, 1.9 * _compute_signal(model_rng, latent))
    return Chunk(label, _to_named_columns(_apply_skew(latent), rng, missing))


def generate_integers(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, levels: list[int]
) -> Chunk:
    """Column j takes `levels[j % len(levels)]` values, and every third column is skewed towards zero."""
    latent = _draw_latent_features(rng, n_rows, n_columns)
    columns = {}
    for column_index, values in enumerate(latent):
        fraction = 1 / (1 + np.exp(-1.7 * values))
        n_levels = levels[column_index % len(levels)]
        codes = np.minimum(
            (fraction * fraction if column_index % 3 == 0 else fraction) * n_levels, n_levels - 1
        )
        columns[f"x{column_index}"] = pa.array(codes.astype(np.uint8))
    return Chunk(draw_binary_labels(rng, 1.9 * _compute_signal(model_rng, latent)), columns)


def generate_multiclass(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_classes: int
) -> Chunk:
    latent = _draw_latent_features(rng, n_rows, n_columns)
    logits = np.stack([2 * _compute_signal(model_rng, latent) - 0.2 * rank for rank in range(n_classes)])
    label = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    return Chunk(label.astype(np.int8), _to_named_columns(_apply_skew(latent), rng, 0.05))


def generate_ranking(model_rng: Generator, rng: Generator, n_rows: int, n_columns: int) -> Chunk:
    """Groups of 50 to 150 rows, with grades from 0 to 4 that get rarer as they rise."""
    latent = _draw_latent_features(rng, n_rows, n_columns)
    sizes = rng.integers(50, 151, n_rows // 50 + 1)
    group = np.repeat(np.arange(len(sizes)), sizes)[:n_rows]
    relevance = (
        _compute_signal(model_rng, latent)
        + 0.4 * rng.normal(size=len(sizes))[group]
        + 0.7 * rng.normal(size=n_rows)
    )
    label = np.digitize(relevance, [0.1, 1.2, 2.2, 2.9])
    return Chunk(label.astype(np.int8), _to_named_columns(_apply_skew(latent), rng, 0.05), group=group)


def generate_one_hot(
    model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_fields: int
) -> Chunk:
    """Each field, from 2 values wide to many, sets one of its columns. Neighbouring fields are related."""
    widths = np.geomspace(1, 500, n_fields)
    widths = 2 + (widths * (n_columns - 2 * n_fields) / widths.sum()).astype(int)
    widths[-1] += n_columns - widths.sum()
    draws = rng.random((n_rows, n_fields))
    follows = rng.random((n_rows, n_fields // 2)) < 0.3
    draws[:, 1::2] = np.where(follows, draws[:, : n_fields - 1 : 2], draws[:, 1::2])
    indices = np.cumsum(widths) - widths + _to_zipf(draws, widths)
    effects = model_rng.normal(size=n_columns)[indices]
    margin = effects.sum(axis=1) + (effects[:, :-1] * effects[:, 1:]).sum(axis=1) / 2
    entries = np.arange(n_rows + 1) * n_fields, indices.ravel(), np.ones(indices.size, np.float32)
    return Chunk(draw_binary_labels(rng, 1.8 * margin / np.sqrt(n_fields)), entries=entries)


def generate_text(model_rng: Generator, rng: Generator, n_rows: int, n_columns: int, n_draws: int) -> Chunk:
    """Words by Zipf's law, some shifted by the row's topic, with the weights of tf-idf."""
    words = _to_zipf(rng.random((n_rows, n_draws)), n_columns)
    words[:, ::4] = (words[:, ::4] + 1000 * rng.integers(0, 20, (n_rows, 1))) % n_columns
    words.sort(axis=1)
    first = np.diff(words, axis=1, prepend=-1) > 0
    row_starts = np.append(0, np.cumsum(first.sum(axis=1)))
    words = words[first]
    values = np.round(rng.geometric(0.7, len(words)) * np.log(words + 2) / 10, 3).astype(np.float32)
    effects = (
        model_rng.normal(size=n_columns)
        * (model_rng.random(n_columns) < 0.2)
        / np.log(np.arange(n_columns) + 3)
    )
    margin = np.add.reduceat(effects[words] * values, row_starts[:-1])
    return Chunk(draw_binary_labels(rng, 45 * margin / np.sqrt(n_draws)), entries=(row_starts, words, values))


def generate_click_log(model_rng: Generator, rng: Generator, n_rows: int, max_cardinality: int) -> Chunk:
    """13 counts and 26 hashed strings. The last string is uniform, and the others follow Zipf's law."""
    latent = _draw_latent_features(rng, n_rows, 13)
    margin = _compute_signal(model_rng, latent) - 1.5
    columns = _to_named_columns(np.floor(np.exp(1.5 * latent + 1)), rng, 0.2)
    draws = rng.random(n_rows)
    for column_index, n_values in enumerate(np.geomspace(3, max_cardinality, 26).round().astype(int)):
        draws = np.where(rng.random(n_rows) < 0.3, draws, rng.random(n_rows))
        is_last = column_index == 25
        codes = (draws * n_values).astype(np.int64) if is_last else _to_zipf(draws, n_values)
        margin += 0.25 * model_rng.normal(size=4096)[codes % 4096] * (codes < 4096)
        columns[f"c{column_index}"] = _hash_to_strings(
            codes + column_index * 2**24, rng.random(n_rows) < 0.1 * (column_index % 3 == 2)
        )
    return Chunk(draw_binary_labels(rng, margin), columns)


def _draw_latent_features(rng: Generator, n_rows: int, n_columns: int) -> Array:
    """float32[n_columns, n_rows], standard normal. Columns that share a factor have a correlation of 0.36."""
    latent = rng.standard_normal((n_columns, n_rows), np.float32)
    latent *= 0.8
    for column_index, factor in enumerate(rng.standard_normal((_N_FACTORS, n_rows), np.float32)):
        latent[column_index::_N_FACTORS] += 0.6 * factor
    return latent


def _compute_signal(model_rng: Generator, latent: Array) -> Array:
    """Return a sum of linear, product, absolute-value and sine terms, with a variance of about one."""
    n_terms = min(2 * len(latent), _MAX_INFORMATIVE)
    coefficients = model_rng.choice([-1, 1], n_terms) / np.sqrt(np.arange(n_terms) + 2)
    signal = np.zeros(latent.shape[1], np.float32)
    for term, coefficient in enumerate(coefficients / np.linalg.norm(coefficients)):
        first, second = (latent[column] for column in model_rng.choice(len(latent), 2, replace=False))
        match term % 4:
            case 0:
                values = first
            case 1:
                values = first * second
            case 2:
                values = 1.66 * (abs(first) - 0.8)
            case _:
                values = 1.4 * np.sin(2 * first + second)
        signal += np.float32(coefficient) * values
    return signal


def _apply_skew(latent: Array) -> Array:
    """Make every third column log-normal and the next one heavy-tailed, in place."""
    np.exp(latent[::3], out=latent[::3])
    np.sinh(latent[1::3], out=latent[1::3])
    return latent


def _to_named_columns(values: Array, rng: Generator, missing: float) -> dict[str, pa.Array]:
    """Return columns whose null fractions range from 0.5 to 1.5 times `missing`."""
    null_fractions = missing * np.linspace(0.5, 1.5, len(values))
    return {
        f"x{column_index}": pa.array(
            column, mask=rng.random(len(column), np.float32) < fraction if fraction else None
        )
        for column_index, (column, fraction) in enumerate(zip(values, null_fractions, strict=True))
    }


def draw_binary_labels(rng: Generator, margin: Array) -> Array:
    return (rng.logistic(size=len(margin)) < margin).astype(np.int8)


def _to_zipf(draws: Array, n_values: Array | int) -> Array:
    return ((n_values + 1.0) ** draws).astype(np.int64) - 1


def _hash_to_strings(codes: Array, missing: Array) -> pa.Array:
    """Eight hexadecimal digits for each code, distinct for distinct codes."""
    mixed = codes.astype(np.uint32) * np.uint32(0x9E3779B1)
    digits = _HEX_DIGITS[mixed[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
    return pa.array(digits.view("S8").ravel(), pa.binary(), mask=missing).cast(pa.string())
