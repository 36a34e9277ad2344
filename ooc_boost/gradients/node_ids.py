"""The integer type of the row state's "node" field."""

import numpy as np

from ooc_boost.params import TrainParams
from ooc_boost.params.tree_limits import get_max_node_count


def get_node_dtype(params: TrainParams) -> type:
    """Return the smallest type that holds every node id of a growing tree."""
    node_count = get_max_node_count(params)
    return np.uint16 if node_count is not None and node_count < 1 << 16 else np.uint32
