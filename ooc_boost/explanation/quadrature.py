"""Path-dependent TreeSHAP by Gauss-Legendre quadrature, vectorized over rows.

For a leaf with the value v and a feature j on its path, let z_j be the product of the cover ratios of the
path's splits on j, and let o_j be 1 if the row follows the path at all of those splits, and else 0. With
F_j(t) = z_j (1 - t) + o_j t, the leaf adds this to the SHAP value of feature i:

    v * integral over [0, 1] of (o_i - z_i) / F_i(t) * product of all F_j(t) dt

One depth-first traversal evaluates this for all leaves, at each quadrature point t. It carries the *product*
of the F_j down, and the *sum* of v times the product over a subtree's leaves up. An edge adds its subtree's
sum, times the change in (o_i - z_i) / F_i(t) across the edge, to its feature.

At a split, a row has one of three *directions*: left (-1), right (1), or none (0) if it left the path at an
earlier split on the same feature. All rows run the same instructions, and a direction only selects among
coefficients. So a row's result does not depend on the other rows of its tile.
"""

from typing import Any, NamedTuple

import numpy as np

from ooc_boost.explanation.float_vectors import (
    VECTOR_WIDTH,
    accumulate_vector,
    add,
    broadcast,
    compare_with_nan_high,
    compare_with_nan_low,
    load_vector,
    multiply,
    multiply_add,
    select_by_sign,
    store_vector,
)
from ooc_boost.explanation.layout import SplitLayout
from ooc_boost.kernels.jit import Array, inline, kernel, uint64
from ooc_boost.model.inference.category_sets import CategorySets, is_right_category

# A split has coefficients for its two edges, and for its children that are leaves, summed.
_LEFT_EDGE, _RIGHT_EDGE, _LEAVES = range(3)
# A factor of the product, as a polynomial in a row's direction, which is faster than a selection. Then the
# weights in the integral, by direction. The weight for "none" is 0.
_CONSTANT, _LINEAR, _QUADRATIC, _LEFT_WEIGHT, _RIGHT_WEIGHT = range(5)
_CODE_LIMIT = 2.0**31
_CACHE_LINE_BYTES = 64


class Tile(NamedTuple):
    """Scratch space for some rows, whose count is a multiple of VECTOR_WIDTH."""

    values: Array  # float64[features, rows]
    totals: Array  # float64[outputs * features, rows]
    # The others are float32, and hold the state of the current path's split at each level.
    directions: Array  # [levels, rows]
    contributions: Array  # [levels, rows]: to the split's feature
    products: Array  # [levels, rows * points], ordered by vector of rows, then by point
    sums: Array  # like `products`
    coefficients: Array  # [levels, 3, points, 5]


class TileShape(NamedTuple):
    feature_count: int
    output_count: int
    level_count: int
    point_count: int

    def estimate_bytes(self, row_count: int) -> int:
        """Return the size of `allocate_tile(row_count)`."""
        path_bytes = self.level_count * (8 * row_count * (1 + self.point_count) + 60 * self.point_count)
        return path_bytes + 8 * row_count * self.feature_count * (1 + self.output_count)

    def allocate_tile(self, row_count: int) -> Tile:
        levels, points = self.level_count, self.point_count
        tile = Tile(
            values=_allocate_aligned(self.feature_count, row_count, np.float64),
            totals=_allocate_aligned(self.output_count * self.feature_count, row_count, np.float64),
            directions=_allocate_aligned(levels, row_count, np.float32),
            contributions=_allocate_aligned(levels, row_count, np.float32),
            products=_allocate_aligned(levels, row_count * points, np.float32),
            sums=_allocate_aligned(levels, row_count * points, np.float32),
            coefficients=np.zeros((levels, 3, points, 5), np.float32),
        )
        tile.directions[0] = -1
        tile.products[0] = 1
        tile.coefficients[0, _LEFT_EDGE, :, _CONSTANT] = 1
        return tile


def _allocate_aligned(row_count: int, column_count: int, dtype: Any) -> Array:
    byte_count = row_count * column_count * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    aligned: Array = buffer[start : start + byte_count].view(dtype)
    return aligned.reshape(row_count, column_count)


@inline
def _set_coefficients(
    target: Array, left: float, right: float, none: float, left_weight: float, right_weight: float
) -> None:
    """Store the factors `left`, `right` and `none`, and the weights."""
    target[_CONSTANT], target[_LINEAR], target[_QUADRATIC] = (
        none,
        (right - left) / 2,
        (right + left) / 2 - none,
    )
    target[_LEFT_WEIGHT], target[_RIGHT_WEIGHT] = left_weight, right_weight


@inline
def _compute_coefficients(split: Any, points: Array, coefficients: Array) -> None:
    """Fill `coefficients`, float32[3, points, 5]. A row *follows* one edge and *skips* the other."""
    fraction = np.float64(split.previous_fraction)
    left_fraction, right_fraction = fraction * split.left_ratio, fraction * split.right_ratio
    for point in range(len(points)):
        t, weight = points[point, 0], points[point, 1]
        scale = 1 / (fraction * (1 - t) + t)
        skips_left, skips_right = left_fraction * (1 - t) * scale, right_fraction * (1 - t) * scale
        follows_left, follows_right = skips_left + t * scale, skips_right + t * scale
        skip_weight = -weight * scale / (1 - t)
        left_weight = weight * scale * (fraction - left_fraction) / (left_fraction * (1 - t) + t)
        right_weight = weight * scale * (fraction - right_fraction) / (right_fraction * (1 - t) + t)
        _set_coefficients(
            coefficients[_LEFT_EDGE, point],
            follows_left,
            skips_left,
            split.left_ratio,
            left_weight,
            skip_weight,
        )
        _set_coefficients(
            coefficients[_RIGHT_EDGE, point],
            skips_right,
            follows_right,
            split.right_ratio,
            skip_weight,
            right_weight,
        )
        left, right = split.left_value, split.right_value
        _set_coefficients(
            coefficients[_LEAVES, point],
            left * follows_left + right * skips_right,
            left * skips_left + right * follows_right,
            left * split.left_ratio + right * split.right_ratio,
            left * follows_left * left_weight + right * skips_right * skip_weight,
            left * skips_left * skip_weight + right * follows_right * right_weight,
        )


@inline
def _compute_directions(split: Any, sets: CategorySets, values: Array, directions: Array) -> None:
    """Write -1 or 1 for each row, regardless of earlier splits."""
    threshold = split.threshold
    if split.is_categorical:
        node, default = np.uint32(split.node), np.float32(-1 if split.default_left else 1)
        for row in range(uint64(len(directions))):
            value = values[row]
            key = np.uint32(np.int64(value) + 1 if 0 <= value < _CODE_LIMIT else 0)
            direction = np.float32(2 * is_right_category(sets, node, key) - 1)
            directions[row] = default if np.isnan(value) else direction
    elif split.default_left:
        for row in range(0, len(directions), VECTOR_WIDTH):
            store_vector(directions, row, compare_with_nan_low(values, row, threshold))
    else:
        for row in range(0, len(directions), VECTOR_WIDTH):
            store_vector(directions, row, compare_with_nan_high(values, row, threshold))


@inline
def _evaluate_factor(directions: Any, coefficients: Array) -> Any:
    slope = multiply_add(directions, broadcast(coefficients[_QUADRATIC]), broadcast(coefficients[_LINEAR]))
    return multiply_add(directions, slope, broadcast(coefficients[_CONSTANT]))


@inline
def _enter_split(split: Any, tile: Tile, row_count: int, point_count: int) -> None:
    """Compute the products at `split`, and start its sums and contributions with those of its leaves."""
    level = split.level
    edge, leaves = (
        tile.coefficients[level - 1, np.int64(split.is_right_child)],
        tile.coefficients[level, _LEAVES],
    )
    parent_products, products, sums = tile.products[level - 1], tile.products[level], tile.sums[level]
    parent_directions, directions = tile.directions[level - 1], tile.directions[level]
    previous_directions, contributions = tile.directions[split.previous_level], tile.contributions[level]
    zero = broadcast(0)
    after_left, after_right = broadcast(not split.is_right_of_previous), broadcast(split.is_right_of_previous)
    index = 0
    for row in range(0, row_count, VECTOR_WIDTH):
        is_on_path = select_by_sign(load_vector(previous_directions, row), after_left, after_right, zero)
        direction = multiply(load_vector(directions, row), is_on_path)
        store_vector(directions, row, direction)
        parent_direction = load_vector(parent_directions, row)
        left_total = right_total = zero
        for point in range(uint64(point_count)):
            product = multiply(
                load_vector(parent_products, index), _evaluate_factor(parent_direction, edge[point])
            )
            store_vector(products, index, product)
            store_vector(sums, index, multiply(product, _evaluate_factor(direction, leaves[point])))
            left_total = multiply_add(product, broadcast(leaves[point, _LEFT_WEIGHT]), left_total)
            right_total = multiply_add(product, broadcast(leaves[point, _RIGHT_WEIGHT]), right_total)
            index += VECTOR_WIDTH
        store_vector(contributions, row, select_by_sign(direction, left_total, right_total, zero))


@inline
def _leave_split(split: Any, tile: Tile, totals: Array, row_count: int, point_count: int) -> None:
    """Add the contributions of `split` to its feature's `totals`, and its subtree to its parent."""
    level = split.level
    edge = tile.coefficients[level - 1, np.int64(split.is_right_child)]
    parent_sums, sums = tile.sums[level - 1], tile.sums[level]
    parent_contributions, contributions = tile.contributions[level - 1], tile.contributions[level]
    parent_directions = tile.directions[level - 1]
    zero = broadcast(0)
    index = 0
    for row in range(0, row_count, VECTOR_WIDTH):
        accumulate_vector(totals, row, load_vector(contributions, row))
        left_total = right_total = zero
        for point in range(uint64(point_count)):
            subtree_sum = load_vector(sums, index)
            store_vector(parent_sums, index, add(load_vector(parent_sums, index), subtree_sum))
            left_total = multiply_add(subtree_sum, broadcast(edge[point, _LEFT_WEIGHT]), left_total)
            right_total = multiply_add(subtree_sum, broadcast(edge[point, _RIGHT_WEIGHT]), right_total)
            index += VECTOR_WIDTH
        edge_total = select_by_sign(load_vector(parent_directions, row), left_total, right_total, zero)
        store_vector(parent_contributions, row, add(load_vector(parent_contributions, row), edge_total))


@inline
def _traverse_tree(layout: SplitLayout, tree: Any, tile: Tile, row_count: int, path: Array) -> None:
    splits = layout.splits[tree.first_split : tree.first_split + tree.split_count]
    points = layout.points[tree.first_point : tree.first_point + tree.point_count]
    first_total = tree.output * len(tile.values)
    for index in range(len(splits)):
        split = splits[index]
        level = split.level
        path[level] = index
        _compute_coefficients(split, points, tile.coefficients[level])
        _compute_directions(
            split, layout.sets, tile.values[split.feature], tile.directions[level][:row_count]
        )
        _enter_split(split, tile, row_count, len(points))
        next_level = splits[index + 1].level if index + 1 < len(splits) else 1
        for finished_level in range(level, next_level - 1, -1):
            finished = splits[path[finished_level]]
            _leave_split(finished, tile, tile.totals[first_total + finished.feature], row_count, len(points))


@kernel
def add_contributions(layout: SplitLayout, values: Array, tile: Tile, path: Array, result: Array) -> None:
    """Add the SHAP values of `values`, float64[rows, features], to float32[rows, outputs * features].

    `tile.totals` is 0 on entry and on return. `path` is int64 scratch space for each level.
    """
    tile_rows = tile.values.shape[1]
    for first_row in range(0, len(values), tile_rows):
        row_count = min(tile_rows, len(values) - first_row)
        padded_count = (row_count + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        for feature in range(len(tile.values)):
            for row in range(row_count):
                tile.values[feature, row] = values[first_row + row, feature]
        for tree_index in range(len(layout.trees)):
            _traverse_tree(layout, layout.trees[tree_index], tile, padded_count, path)
        for column in range(len(tile.totals)):
            for row in range(row_count):
                result[first_row + row, column] += tile.totals[column, row]
            for row in range(padded_count):
                tile.totals[column, row] = 0
