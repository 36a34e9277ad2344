"""Loading and validation of a JSON or UBJSON model file from ooc_boost or XGBoost."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO
lazy import shutil
lazy import tempfile

import numpy as np

from ooc_boost.errors import InputError, MemoryLimitError
from ooc_boost.fileio.locations import parse_location
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.sizes import MemoryCheck, TreeCounts, get_metadata_bytes
from ooc_boost.model.thresholds import narrow_thresholds, to_float32, widen_thresholds
from ooc_boost.model.tree import Tree
from ooc_boost.model.xgboost_format.category_names import decode_category_names
from ooc_boost.model.xgboost_format.document import UnsupportedModelError, require
from ooc_boost.model.xgboost_format.header import parse_header
from ooc_boost.model.xgboost_format.json_format import JsonReader
from ooc_boost.model.xgboost_format.tree_parsing import parse_tree
from ooc_boost.model.xgboost_format.ubjson_format import UBJSON_START, UbjsonReader
lazy from ooc_boost.fileio.remote.paths import RemotePath

_CHECKPOINT_START = re.compile(rb'ooc_boost checkpoint \d+\n(?:.*?"rounds": (\d+))?', re.DOTALL)
# Peak memory of decoding, as a multiple of the encoded size.
_HEADER_EXPANSION = 4
_TREE_EXPANSION = 7
_HEADER_BYTES_PER_TREE = 64
_COPY_BYTES = 8 << 20
# What decoding a corrupt file can raise.
_DECODING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
)


def _accept_any_size(size: int, counts: TreeCounts) -> None:
    pass


class ModelFile:
    """A model whose sizes and header are known, and whose trees are decoded on request."""

    def __init__(self, file: BinaryIO, origin: str, check_memory: MemoryCheck = _accept_any_size) -> None:
        """The model begins at the position of the seekable `file`. `origin` names it in errors."""
        self.origin = origin
        start = file.tell()
        head = file.read(256)
        file.seek(start)
        if match := _CHECKPOINT_START.match(head):
            raise InputError(_describe_checkpoint(origin, match[1]))
        with self._translate_errors():
            self._reader = UbjsonReader(file) if UBJSON_START.match(head) else JsonReader(file, check_memory)
            self.counts = counts = self._reader.counts
            list_bytes = _HEADER_BYTES_PER_TREE * counts.trees
            check_memory(_HEADER_EXPANSION * self._reader.header_bytes + list_bytes, counts)
            self.header = parse_header(self._reader.read_header(decode_category_names), counts.trees)
        # What `iter_trees` holds besides the trees that it has yielded.
        self.decoding_bytes = _TREE_EXPANSION * self._reader.max_tree_bytes + self._reader.header_bytes

    @property
    def ensemble_bytes(self) -> int:
        """The peak memory of `read_ensemble`."""
        return get_metadata_bytes(self.header.ensemble) + self.counts.resident_bytes + self.decoding_bytes

    def read_ensemble(self) -> Ensemble:
        """Decode all trees, and return the complete model."""
        return replace(self.header.ensemble, trees=list(self.iter_trees()))

    def iter_trees(self) -> Iterator[Tree]:
        """Yield the trees of the best rounds."""
        with self._translate_errors():
            pairs = zip(self.header.tree_outputs, self._reader.iter_tree_fields(), strict=False)
            for tree_index, (output, fields) in enumerate(pairs):
                tree = parse_tree(fields, output)
                self._restore_thresholds(tree, tree_index)
                self._restore_features(tree)
                yield tree

    def _restore_thresholds(self, tree: Tree, tree_index: int) -> None:
        if tree_index >= self.header.native_tree_count:
            tree.threshold[:] = widen_thresholds(to_float32(tree.threshold))
        if tree_index in self.header.exact_thresholds:
            nodes, exact = self.header.exact_thresholds[tree_index]
            stored = tree.threshold[nodes]
            is_consistent = (narrow_thresholds(exact) == stored) | (tree.left[nodes] < 0) | np.isnan(stored)
            require(is_consistent.all(), "its exact thresholds belong to other trees")
            tree.threshold[nodes] = exact

    def _restore_features(self, tree: Tree) -> None:
        ensemble = self.header.ensemble
        splits = tree.splits
        if self.header.feature_ids is not None:
            tree.feature_id[splits] = self.header.feature_ids[tree.feature_id[splits]]
        ids = tree.feature_id[splits]
        require(not len(ids) or int(ids.max()) < ensemble.n_features, "a split's feature is out of range")
        if (selected := ensemble.selected_features) is not None:
            require(set(ids.tolist()).issubset(selected), "a split's feature is not among the selected ones")
        feature_ids = tree.feature_id[list(tree.categories)].tolist()
        for feature_id, codes in zip(feature_ids, tree.categories.values(), strict=True):
            names = ensemble.vocabularies.get(feature_id)
            require(names is None or not len(codes) or codes[-1] < len(names), "a category has no name")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryLimitError:
            raise
        except UnsupportedModelError as reason:
            raise InputError(f"Cannot use the model in {self.origin}: {reason}") from None
        except _DECODING_ERRORS as error:
            detail = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise InputError(
                f"{self.origin} is damaged or not a model: {detail[:200]}. "
                "Give a JSON or UBJSON file that ooc-boost or XGBoost saved."
            ) from None


def _describe_checkpoint(origin: str, round_count: bytes | None) -> str:
    message = (
        f"{origin} is the checkpoint of an unfinished training run, not a model. "
        "Repeat that run's train command, which resumes from it and saves the model."
    )
    if round_count is None:
        return message
    return (
        f"{message} To save only the {int(round_count)} rounds so far, set --rounds {int(round_count)}, "
        "less the rounds of any initial model."
    )


@contextmanager
def open_model(
    path: str | os.PathLike[str], check_memory: MemoryCheck = _accept_any_size, scratch: Path | None = None
) -> Iterator[ModelFile]:
    """Scan the model at `path`. A pipe or an object is first copied to `scratch`, to be read twice."""
    location = parse_location(path)
    with ExitStack() as stack:
        try:
            file: BinaryIO = stack.enter_context(location.open("rb"))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
        if not isinstance(location, Path) or not file.seekable():
            original = file
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            shutil.copyfileobj(original, file, _COPY_BYTES)
            file.seek(0)
        if not isinstance(location, Path) and location.version != RemotePath(location.url).version:
            raise InputError(f"The model {path} changed while it was read. Run the command again.")
        yield ModelFile(file, str(path), check_memory)


def load_model(path: str | Path) -> Ensemble:
    with open_model(path) as model_file:
        return model_file.read_ensemble()


def deserialize_model(text: bytes, origin: str = "the given text") -> Ensemble:
    """Load a model from the content of its file. `origin` names the model in errors."""
    return ModelFile(io.BytesIO(text), origin).read_ensemble()
