"""The sizes that `max_depth`, `max_leaves` and `grow_policy` allow a growing tree. 0 means no limit."""

from ooc_boost.params.groups import TrainParams

_MAX_ROW_BITS = 62  # No level has more nodes than the data has rows.


def get_depth_limit(params: TrainParams) -> int | None:
    """Return the maximum depth of a tree, or None if only the rows limit it."""
    if not params.max_leaves:
        return params.max_depth or None
    return min(params.max_depth or params.max_leaves, params.max_leaves - 1)


def get_max_level_size(params: TrainParams, depth: int | None) -> int:
    """Return the maximum number of nodes of one tree at `depth`, or at any depth for None."""
    full_size = 1 << min(_MAX_ROW_BITS if depth is None else depth, _MAX_ROW_BITS)
    return min(full_size, params.max_leaves or full_size)


def get_max_node_count(params: TrainParams) -> int | None:
    """Return the maximum number of nodes of a growing tree, with speculative ones; None without a limit."""
    depth_limit = get_depth_limit(params)
    if depth_limit is None:
        return None
    if params.max_leaves and params.grow_policy == "lossguide":
        return min(1 + depth_limit * params.max_leaves, (2 << min(depth_limit, _MAX_ROW_BITS)) - 1)
    return 2 * get_max_level_size(params, depth_limit) - 1


def estimate_level_count(params: TrainParams, row_count: int) -> int:
    """Return the typical number of levels that are searched for a tree, which is at least 1."""
    if not params.max_leaves and params.max_depth:
        return params.max_depth
    balanced_depth = (min(params.max_leaves or row_count, row_count) - 1).bit_length()
    is_balanced = params.max_leaves and params.grow_policy == "depthwise"
    depth = balanced_depth if is_balanced else 2 * balanced_depth
    return max(1, min(depth, get_depth_limit(params) or depth))
