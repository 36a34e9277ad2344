"""Query groups as XGBoost takes them: by their sizes, and with a weight for each query."""

from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array


def resolve_query_ids(qid: Any, group: Any) -> Array | None:
    """Return each row's query id, given those as `qid` or the size of each query as `group`."""
    if qid is not None and group is not None:
        raise InputError("Give either qid, the query of each row, or group, the size of each query.")
    if group is not None:
        sizes = np.asarray(group, np.int64).ravel()
        return np.repeat(np.arange(len(sizes)), sizes)
    return None if qid is None else np.asarray(qid).ravel()


def find_query_bounds(query_ids: Array) -> Array:
    """Return the first row of each run of equal `query_ids`, followed by the row count."""
    return np.flatnonzero(np.concatenate([[True], query_ids[1:] != query_ids[:-1], [True]]))


def expand_query_weights(weights: Any, query_ids: Any) -> Any:
    """Return a weight for each row if `weights` has one for each query, and else `weights`."""
    if weights is None or query_ids is None:
        return weights
    sizes = np.diff(find_query_bounds(np.asarray(query_ids)))
    return np.repeat(np.asarray(weights), sizes) if len(weights) == len(sizes) else weights
