"""The group sizes, weights and offsets that XGBoost and LightGBM keep in files beside a LibSVM file."""

import os
from collections.abc import Collection, Generator
from dataclasses import replace

import numpy as np
import xxhash

from ooc_boost.data.batch import Batch
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.kernels.jit import Array
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.parts import ConvertedRows
from ooc_boost.sources.text import TextFile, count_lines

_CHUNK_BYTES = 1 << 16
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_RULES = {
    "group": "the row count of one query",
    "weight": "one finite number, 0 or more",
    "offset": "one finite number",
}


def _read_values(path: Location, role: str, encoding: str | None) -> Generator[Array]:
    """Yield the numbers of a sidecar file, which has one on each line that is not blank."""
    line_count = 0
    with TextFile(path, encoding) as file:
        for chunk in file.read_chunks(_CHUNK_BYTES):
            lines = chunk.text.splitlines()
            values = np.array([_parse_number(line) for line in lines if line.strip()])
            is_valid = (np.abs(values) <= _MAX_FLOAT32) & ((values >= 0) | (role == "offset"))
            if role == "group":
                is_valid &= (values == np.floor(values)) & (values < 2**53)
            if not is_valid.all():
                index = [index for index, line in enumerate(lines) if line.strip()][is_valid.argmin()]
                raise InputError(f"{path}, line {line_count + index + 1}: each line must be {_RULES[role]}.")
            line_count += count_lines(chunk.text)
            yield values


def _parse_number(line: bytes | bytearray) -> float:
    try:
        return float(line)
    except ValueError:
        return np.nan


class _Sidecar:
    """The numbers of one sidecar file, as a queue."""

    def __init__(self, path: Location, role: str, encoding: str | None) -> None:
        self.path = path
        self.chunks = _read_values(path, role, encoding)
        self._values = np.empty(0)

    def peek(self, count: int) -> Array:
        """Return the next `count` values, or fewer at the end of the file."""
        while len(self._values) < count and (chunk := next(self.chunks, None)) is not None:
            self._values = np.append(self._values, chunk)
        return self._values[:count]

    def take(self, count: int) -> Array:
        values = self.peek(count)
        self._values = self._values[count:]
        return values


class Sidecars:
    """Adds the targets in `roles` to the consecutive parts of one file, from the sidecars that it has."""

    def __init__(self, file: InputFile, roles: Collection[str], encoding: str | None) -> None:
        self._path = file.path
        paths = {role: path for role, path in file.sidecars if role in roles}
        self._sidecars = {role: _Sidecar(path, role, encoding) for role, path in paths.items()}
        # The file's queries have consecutive keys, from `base_key` + 1.
        self.base_key = self._key = xxhash.xxh3_64_intdigest(os.fsencode(file.fingerprint.path)) >> 1
        self._remaining_rows = 0  # of the current query
        self._query_weight = 0.0
        # XGBoost's ranking weights are one for each query.
        counts = {
            sum(map(len, _read_values(paths[role], role, encoding)))
            for role in ("group", "weight")
            if paths.keys() >= {"group", "weight"}
        }
        self._has_query_weights = len(counts) == 1

    def close(self) -> None:
        for sidecar in self._sidecars.values():
            sidecar.chunks.close()

    def add_targets(self, part: ConvertedRows) -> ConvertedRows:
        columns = self._read_queries(part.n_read) if "group" in self._sidecars else {}
        for role in self._sidecars.keys() - columns.keys():
            columns[role] = self._sidecars[role].take(part.n_read).astype(np.float32)
            if len(columns[role]) < part.n_read:
                raise self._build_mismatch_error(role, "fewer")
        if not columns:
            return part
        if part.labelled is not None:
            columns = {role: column[part.labelled] for role, column in columns.items()}
        return replace(part, batch=Batch(part.batch.features, replace(part.batch.targets, **columns)))  # type: ignore[arg-type]

    def check_end(self) -> None:
        for role, sidecar in self._sidecars.items():
            has_more = (
                sidecar.peek(1).any() or self._remaining_rows if role == "group" else len(sidecar.peek(1))
            )
            if has_more:
                raise self._build_mismatch_error(role, "more")

    def _read_queries(self, row_count: int) -> dict[str, Array]:
        """Return the group key of each of the next rows, and its weight if weights are by query."""
        sidecar = self._sidecars["group"]
        sizes = [self._remaining_rows]
        self._remaining_rows -= row_count
        while self._remaining_rows < 0:
            if len(size := sidecar.take(1)) == 0:
                raise self._build_mismatch_error("group", "fewer")
            sizes.append(int(size[0]))
            self._remaining_rows += sizes[-1]
        sizes[-1] -= self._remaining_rows
        keys = np.uint64(self._key) + np.arange(len(sizes), dtype=np.uint64)
        self._key = int(keys[-1])
        columns = {"group": np.repeat(keys, sizes)}
        if self._has_query_weights:
            weights = np.append(self._query_weight, self._sidecars["weight"].take(len(sizes) - 1))
            self._query_weight = weights[-1]
            columns["weight"] = np.repeat(weights.astype(np.float32), sizes)
        return columns

    def _build_mismatch_error(self, role: str, comparison: str) -> InputError:
        path = self._sidecars[role].path
        if role == "group":
            return InputError(f"The sizes in {path} add up to {comparison} rows than {self._path} has.")
        return InputError(f"{path} has {comparison} {role}s than {self._path} has rows.")
