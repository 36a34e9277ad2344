"""Reading and writing a model document as Universal Binary JSON (ubjson.org), one tree at a time.

XGBoost needs int64 lengths, and arrays of numbers as typed containers with the exact type of each field.
"""

import re
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from ooc_boost.model.sizes import TreeCounts
from ooc_boost.model.xgboost_format.document import DocumentReader, Fields, ObjectHook, require

# An object's first key begins with the type of its length, where JSON has a quote or whitespace.
UBJSON_START = re.compile(rb"\{[iUIlL#]")

_FORMATS = {b"i": ">b", b"U": ">B", b"I": ">h", b"l": ">i", b"L": ">q", b"d": ">f", b"D": ">d"}
_SCALARS = {marker: struct.Struct(code) for marker, code in _FORMATS.items()}
_DTYPES = {marker: np.dtype(code) for marker, code in _FORMATS.items()}
# UBJSON has no unsigned type above 8 bits, so XGBoost stores their bits in the signed ones.
_MARKERS = {dtype.str[1:]: marker for marker, dtype in _DTYPES.items()} | {"u2": b"I", "u4": b"l", "u8": b"L"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}
_MAX_SCANNED_STRING_BYTES = 256
_MIN_BYTES_PER_NODE = 8


def write_ubjson(value: Any, write: Callable[[bytes], object]) -> None:
    """Encode `value`. An iterator becomes a list whose items are never in memory together."""
    if isinstance(value, np.ndarray):
        write(b"[$%b#%b" % (_MARKERS[value.dtype.str[1:]], _encode_integer(len(value))))
        write(value.astype(value.dtype.newbyteorder(">")).tobytes())
    elif isinstance(value, dict):
        write(b"{")
        for key, item in value.items():
            write(_encode_text(key))
            write_ubjson(item, write)
        write(b"}")
    elif isinstance(value, str):
        write(b"S" + _encode_text(value))
    elif isinstance(value, int):
        write(_encode_integer(value))
    else:
        write(b"[")
        for item in value:
            write_ubjson(item, write)
        write(b"]")


def _encode_integer(value: int) -> bytes:
    return b"L" + _SCALARS[b"L"].pack(value)


def _encode_text(text: str) -> bytes:
    data = text.encode()
    return _encode_integer(len(data)) + data


class _Decoder:
    """Decodes values at the position of `file`. The list under the key "trees" is left to `read_trees`."""

    def __init__(self, file: BinaryIO, stop: int, object_hook: ObjectHook | None = None) -> None:
        self._file = file
        self._read = file.read
        self._stop = stop
        self._object_hook = object_hook
        self.read_trees: Callable[[], object] | None = None

    def read_value(self, marker: bytes) -> Any:
        if marker == b"[":
            return self._read_array()
        if marker == b"S":
            return self._read_string(self._read_length(self._read(1)))
        if marker == b"{":
            return self._read_object()
        if (scalar := _SCALARS.get(marker)) is not None:
            return scalar.unpack(self._read(scalar.size))[0]
        if marker == b"C":
            return self._read_string(1)
        require(
            marker in _CONSTANTS, f"it has the unknown type {marker!r}" if marker else "it ends too early"
        )
        return _CONSTANTS[marker]

    def iter_markers(self, marker: bytes, end_marker: bytes) -> Iterator[bytes]:
        """Yield the first byte of each item of the container whose content begins with `marker`."""
        if marker == b"#":
            for _ in range(self._read_length(self._read(1))):
                yield self._read(1)
            return
        while marker != end_marker:
            yield marker
            marker = self._read(1)

    def _read_length(self, marker: bytes) -> int:
        length = int.from_bytes(self._read(8)) if marker == b"L" else self.read_value(marker)
        if type(length) is not int or not 0 <= length <= self._stop:
            raise ValueError("a length is out of range")
        return length

    def _read_object(self) -> Any:
        fields = {}
        for marker in self.iter_markers(self._read(1), b"}"):
            key = self._read_string(self._read_length(marker))
            if key == "trees" and self.read_trees is not None:
                require(self._read(1) == b"[", "its trees are not a list")
                fields[key] = self.read_trees()
            else:
                fields[key] = self.read_value(self._read(1))
        return fields if self._object_hook is None else self._object_hook(fields)

    def _read_array(self) -> Any:
        if (marker := self._read(1)) != b"$":
            return self._read_items(self.iter_markers(marker, b"]"))
        types = self._read(3)  # of the items, "#", and of the count
        if (dtype := _DTYPES.get(types[:1])) is None or types[1:2] != b"#":
            raise ValueError("a typed array is not of numbers")
        return self._read_numbers(dtype, self._read_length(types[2:]))

    def _read_items(self, markers: Iterator[bytes]) -> Any:
        return list(map(self.read_value, markers))

    def _read_numbers(self, dtype: np.dtype, count: int) -> Any:
        return np.frombuffer(self._read(count * dtype.itemsize), dtype, count)

    def _read_string(self, size: int) -> str:
        return self._read(size).decode(errors="surrogatepass")


class _Scanner(_Decoder):
    """Skips what can be large: an array becomes a range of its length, and a long string is empty."""

    def _read_items(self, markers: Iterator[bytes]) -> Any:
        return range(sum(1 for _ in map(self.read_value, markers)))

    def _read_numbers(self, dtype: np.dtype, count: int) -> Any:
        self._file.seek(count * dtype.itemsize, 1)
        return range(count)

    def _read_string(self, size: int) -> str:
        if size <= _MAX_SCANNED_STRING_BYTES:
            return self._read(size).decode(errors="replace")
        self._file.seek(size, 1)
        return ""


class UbjsonReader(DocumentReader):
    """Reads a UBJSON model. The initial scan seeks past the content of typed arrays."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._start = file.tell()
        self._stop = file.seek(0, 2)
        self.counts = TreeCounts()
        self.max_tree_bytes = 0
        self._trees_start = self._trees_stop = self._stop
        scanner = _Scanner(file, self._stop)
        scanner.read_trees = self._scan_trees
        self._read_document(scanner)
        self.header_bytes = self._stop - self._start - (self._trees_stop - self._trees_start)

    def read_header(self, object_hook: ObjectHook) -> Fields:
        decoder = _Decoder(self._file, self._stop, object_hook)
        decoder.read_trees = self._skip_trees
        return self._read_document(decoder)

    def iter_tree_fields(self) -> Iterator[Mapping[str, Any]]:
        if self.counts.trees:
            self._file.seek(self._trees_start)
            yield from self._iter_trees(_Decoder(self._file, self._stop))

    def _read_document(self, decoder: _Decoder) -> Fields:
        self._file.seek(self._start)
        document: Fields = decoder.read_value(self._file.read(1))
        return document

    def _iter_trees(self, decoder: _Decoder) -> Iterator[Fields]:
        return map(decoder.read_value, decoder.iter_markers(self._file.read(1), b"]"))

    def _scan_trees(self) -> None:
        require(self._trees_start == self._stop, "it has two lists of trees")
        self._trees_start = offset = self._file.tell()
        for fields in self._iter_trees(_Scanner(self._file, self._stop)):
            tree_bytes = self._file.tell() - offset
            self.counts.add_tree(
                min(len(fields["left_children"]), tree_bytes // _MIN_BYTES_PER_NODE),
                len(fields.get("categories_nodes", ())),
                len(fields.get("categories", ())),
            )
            self.max_tree_bytes = max(self.max_tree_bytes, tree_bytes)
            offset = offset + tree_bytes
        self._trees_stop = self._file.tell()

    def _skip_trees(self) -> list[Fields]:
        self._file.seek(self._trees_stop)
        return []
