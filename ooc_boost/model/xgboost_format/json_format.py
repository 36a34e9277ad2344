"""Reading and writing a model document as JSON, one tree at a time."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import msgspec
import numpy as np
import orjson

from ooc_boost.model.sizes import MemoryCheck, TreeCounts
from ooc_boost.model.xgboost_format.document import DocumentReader, Fields, ObjectHook, require

_READ_BYTES = 1 << 20
_OBJECT_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*("|\}|$)')
_TREES_START = re.compile(rb'"trees"\s{0,64}:\s{0,64}\[')
_MAX_TREES_START_BYTES = 256
_TOKEN = re.compile(rb"\S")
_NODE_COUNT = re.compile(rb'"num_nodes"\s*:\s*"?(\d+)')
_MIN_BYTES_PER_NODE = 16
# A larger tree is decoded one field at a time, which takes a third of the memory.
_MAX_WHOLE_TREE_BYTES = 1 << 18
# The one float32 whose shortest digits, 7.038531e-26, give its neighbour when read through float64.
_MISREAD_FLOAT = np.uint32(0x15AE43FD).view(np.float32)


def write_json(value: Any, write: Callable[[bytes], object]) -> None:
    """Encode `value`. An iterator of dicts becomes a list whose items are never in memory together."""
    if isinstance(value, dict):
        write(b"{")
        for index, (key, item) in enumerate(value.items()):
            separator = b"," if index else b""
            write(separator + encode_json(key) + b":")
            write_json(item, write)
        write(b"}")
    elif isinstance(value, Iterator):
        write(b"[")
        for index, fields in enumerate(value):
            if index:
                write(b",")
            write(encode_json({key: _preserve_floats(item) for key, item in fields.items()}))
        write(b"]")
    else:
        write(encode_json(value))


def encode_json(value: Any) -> bytes:
    """Return `value`, which may contain numpy arrays, as compact JSON."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _preserve_floats(value: Any) -> Any:
    """Encode with the standard library a float array that would not survive orjson, which has no Infinity."""
    is_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    if not is_floats or (np.isfinite(value).all() and not (np.abs(value) == _MISREAD_FLOAT).any()):
        return value
    return orjson.Fragment(json.dumps(value.tolist(), separators=(",", ":")))


class JsonReader(DocumentReader):
    """Reads a JSON model. It delimits trees by their braces, so that each is decoded separately."""

    def __init__(self, file: BinaryIO, check_memory: MemoryCheck) -> None:
        self._file = file
        self._check_memory = check_memory
        self._start = file.tell()
        self._buffer = bytearray(file.read(_READ_BYTES))
        require(_OBJECT_START.match(self._buffer), "it is not a JSON or UBJSON object")
        self.counts = TreeCounts()
        self.max_tree_bytes = 0
        self._trees_start = self._find_trees()
        for text in self._iter_tree_texts():
            match = _NODE_COUNT.search(text, max(0, text.rfind(b'"num_nodes"')))
            self.counts.add_tree(
                min(int(match[1]) if match else 0, len(text) // _MIN_BYTES_PER_NODE),
                _count_items(text, b'"categories_nodes"'),
                _count_items(text, b'"categories"'),
            )
            self.max_tree_bytes = max(self.max_tree_bytes, len(text))
        self._trees_stop = file.tell() - len(self._buffer)
        self.header_bytes = self._trees_start - self._start + file.seek(0, 2) - self._trees_stop

    def read_header(self, object_hook: ObjectHook) -> Fields:
        self._file.seek(self._start)
        data = self._file.read(self._trees_start - self._start)
        self._file.seek(self._trees_stop)
        data += self._file.read()
        text = data.decode("utf-8-sig", "surrogatepass")
        del data
        header: Fields = json.loads(text, object_hook=object_hook)
        return header

    def iter_tree_fields(self) -> Iterator[Mapping[str, Any]]:
        for text in self._iter_tree_texts():
            # JSON parsers reject these two literals. Their replacements become the same float32 values.
            for literal, replacement in ((b"Infinity", b"1e300"), (b"NaN", b"null")):
                if literal[0] in text:
                    text = text.replace(literal, replacement)
            yield orjson.loads(text) if len(text) <= _MAX_WHOLE_TREE_BYTES else _LazyFields(text)

    def _find_trees(self) -> int:
        """Return the file offset after the bracket that opens the trees, or the file's size without one."""
        while not (match := _TREES_START.search(self._buffer)):
            del self._buffer[:-_MAX_TREES_START_BYTES]
            if not self._read_more():
                return self._file.tell()
        return self._file.tell() - len(self._buffer) + match.end()

    def _iter_tree_texts(self) -> Iterator[bytearray]:
        self._file.seek(self._trees_start)
        self._buffer.clear()
        separator = b"" if self._peek() in (b"]", b"") else b","
        while separator == b",":
            # A tree holds exactly one other object, its `tree_param`.
            size = self._find_closing_brace(self._find_closing_brace(0))
            text = self._buffer[:size]
            del self._buffer[:size]
            yield text
            if (separator := self._peek()) == b",":
                del self._buffer[:1]

    def _find_closing_brace(self, start: int) -> int:
        """Return the buffer offset after the first closing brace from `start`."""
        while (offset := self._buffer.find(b"}", start)) < 0:
            start = len(self._buffer)
            require(self._read_more(), "it ends too early")
        return offset + 1

    def _peek(self) -> bytes:
        """Skip whitespace and return the next byte, or nothing at the end of the file."""
        while not (match := _TOKEN.search(self._buffer)):
            self._buffer.clear()
            if not self._read_more():
                return b""
        del self._buffer[: match.start()]
        return bytes(self._buffer[:1])

    def _read_more(self) -> bool:
        if len(self._buffer) > _READ_BYTES:
            self._check_memory(3 * len(self._buffer), self.counts)
        data = self._file.read(_READ_BYTES)
        self._buffer += data
        return bool(data)


def _count_items(text: bytearray, key: bytes) -> int:
    """Return the length of the list of numbers under `key`."""
    if (key_offset := text.find(key)) < 0:
        return 0
    start, stop = text.find(b"[", key_offset), text.find(b"]", key_offset)
    return text.count(b",", start, stop) + 1 if stop > start + 1 else 0


class _LazyFields(Mapping[str, Any]):
    """A JSON object whose values are decoded on each access."""

    def __init__(self, text: bytearray) -> None:
        self._encoded = msgspec.json.decode(text, type=dict[str, msgspec.Raw])

    def __getitem__(self, key: str) -> Any:
        return msgspec.json.decode(self._encoded[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)
