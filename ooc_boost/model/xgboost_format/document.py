"""What the JSON and UBJSON encodings of a model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.model.sizes import TreeCounts

Fields = dict[str, Any]
ObjectHook = Callable[[Fields], Any]


class UnsupportedModelError(InputError):
    """A valid model of an unsupported kind. The loader adds the file name to the message."""


class DocumentReader(ABC):
    """A seekable model file. The constructor scans it for the sizes below, without keeping any tree."""

    counts: TreeCounts
    header_bytes: int  # encoded size of everything but the trees
    max_tree_bytes: int  # encoded size of the largest tree

    @abstractmethod
    def read_header(self, object_hook: ObjectHook) -> Fields:
        """Return the document with an empty list of trees. `object_hook` is as in `json.loads`."""

    @abstractmethod
    def iter_tree_fields(self) -> Iterator[Mapping[str, Any]]: ...


def require(condition: object, message: str) -> None:
    """Raise ValueError(message) unless `condition` is true. The loader reports it as a corrupt file."""
    if not condition:
        raise ValueError(message)


def to_integers(values: Any, dtype: type = np.int64) -> Array:
    """Return the list or array `values` as `dtype`, to which values out of range wrap."""
    array = np.asarray(values)
    require(array.ndim == 1 and (array.dtype.kind in "iub" or not len(array)), "a list is not of integers")
    return array.astype(dtype)
