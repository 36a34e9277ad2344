"""Each row's label, margin, gradient and node, stored by page so that they can spill to a scratch file."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np

from ooc_boost.fileio.container import allocate_aligned_buffer
from ooc_boost.fileio.scratch_file import ScratchFile
from ooc_boost.kernels.jit import Array
from ooc_boost.pipeline.pinning import select_evenly

Fields = Mapping[str, tuple[type, tuple[int, ...]]]  # each field's dtype and shape, with ROWS for the rows
PageState = dict[str, Array]
ByteRange = tuple[int, int]  # offset and size
ROWS = -1

_FIELD_ALIGNMENT = 64
_READ_AHEAD_PAGES = 8
# These are spilled as uint8 while that holds their values: nodes down to depth 7, and class labels.
_NARROWED_FIELDS = "node", "label"


def _get_storage_name(field_name: str) -> str:
    return field_name.partition(":")[0]


def compute_field_layout(fields: Fields, n_rows: int) -> tuple[dict[str, ByteRange], int]:
    """Return each field's byte range in a page of `n_rows`, and the page's size in bytes.

    Fields named `a:x` and `a:y` overlap in the storage `a`, as the members of a union do.
    """
    sizes = {
        name: np.dtype(dtype).itemsize * abs(int(np.prod(shape))) * n_rows
        for name, (dtype, shape) in fields.items()
    }
    capacities: dict[str, int] = {}
    for name, size in sizes.items():
        storage = _get_storage_name(name)
        padded_size = -(-size // _FIELD_ALIGNMENT) * _FIELD_ALIGNMENT + _FIELD_ALIGNMENT
        capacities[storage] = max(capacities.get(storage, 0), padded_size)
    offsets = dict(zip(capacities, accumulate(capacities.values(), initial=0), strict=False))
    byte_ranges = {name: (offsets[_get_storage_name(name)], size) for name, size in sizes.items()}
    return byte_ranges, sum(capacities.values())


def create_field_views(fields: Fields, byte_ranges: Mapping[str, ByteRange], buffer: Array) -> PageState:
    return {
        name: buffer[offset : offset + size].view(fields[name][0]).reshape(fields[name][1])
        for name, (offset, size) in byte_ranges.items()
    }


def compute_page_state_sizes(fields: Fields, page_row_offsets: Array) -> list[int]:
    """Return the size in bytes of each page's state."""
    row_counts = np.diff(page_row_offsets).tolist()
    sizes = {n_rows: compute_field_layout(fields, n_rows)[1] for n_rows in set(row_counts)}
    return [sizes[n_rows] for n_rows in row_counts]


def _get_spill_priority(field_name: str) -> int:
    """Higher priorities spill first.

    Every pass reads and writes nodes, and reads gradients. The other fields are used once in a round.
    """
    return {"node": 0, "gradient": 1}.get(_get_storage_name(field_name), 2)


def _narrow_to_uint8(values: Array) -> Array | None:
    """Return `values` as uint8, or None if that would change one."""
    if values.dtype.kind == "u":
        return values.astype(np.uint8) if values.max(initial=0) <= np.iinfo(np.uint8).max else None
    with np.errstate(invalid="ignore"):
        narrowed = values.astype(np.uint8)
    return narrowed if np.array_equal(narrowed, values) else None


class _SpillTier:
    """The fields of one spill priority: in memory for as many pages as fit, and otherwise in the file."""

    def __init__(self, fields: Fields, page_row_offsets: Array, max_bytes: int, file_offset: int) -> None:
        self._row_counts = np.diff(page_row_offsets).tolist()
        self._byte_ranges = {
            n_rows: compute_field_layout(fields, n_rows)[0] for n_rows in set(self._row_counts)
        }
        sizes = np.array(compute_page_state_sizes(fields, page_row_offsets), np.int64)
        is_resident = np.array(select_evenly(sizes.tolist(), max_bytes), bool)
        self.resident_bytes = int(sizes[is_resident].sum())
        self.spilled_bytes = int(sizes[~is_resident].sum())
        self._file_offsets = file_offset + np.cumsum(sizes * ~is_resident) - sizes
        arena = allocate_aligned_buffer(self.resident_bytes)
        arena_offsets = np.cumsum(sizes * is_resident) - sizes
        self.resident_states = {
            page: create_field_views(
                fields, self._byte_ranges[self._row_counts[page]], arena[arena_offsets[page] :]
            )
            for page in np.flatnonzero(is_resident).tolist()
        }

    def get_file_range(self, page_index: int, name: str) -> ByteRange | None:
        """Return the field's range in the scratch file, or None if it is in memory."""
        if page_index in self.resident_states:
            return None
        offset, size = self._byte_ranges[self._row_counts[page_index]][name]
        return int(self._file_offsets[page_index]) + offset, size


class RowState:
    """The fields of all pages. What exceeds `max_bytes` is in a scratch file, read into worker buffers.

    The fields that every pass uses are the last to spill.
    """

    def __init__(
        self, fields: Fields, page_row_offsets: Array, max_bytes: int, n_workers: int, scratch_directory: Path
    ) -> None:
        self.fields = fields
        self.page_row_offsets = page_row_offsets
        self.n_pages = len(page_row_offsets) - 1
        self.spilled_bytes = 0
        self._row_counts = np.diff(page_row_offsets).tolist()
        self._tiers: dict[str, _SpillTier] = {}
        self._resident_states: dict[int, PageState] = {}
        free_bytes = max_bytes
        for _, names in groupby(sorted(fields, key=_get_spill_priority), _get_spill_priority):
            tier_fields = {name: fields[name] for name in names}
            tier = _SpillTier(tier_fields, page_row_offsets, free_bytes, self.spilled_bytes)
            free_bytes -= tier.resident_bytes
            self.spilled_bytes += tier.spilled_bytes
            self._tiers |= dict.fromkeys(tier_fields, tier)
            for page_index, views in tier.resident_states.items():
                self._resident_states.setdefault(page_index, {}).update(views)
        self._narrowed_offsets: set[int] = set()  # of the ranges of the file that hold uint8 values
        self.file = ScratchFile(scratch_directory) if self.spilled_bytes else None
        max_page_bytes = max(compute_page_state_sizes(fields, page_row_offsets), default=0)
        self._buffers = [
            allocate_aligned_buffer(max_page_bytes) for _ in range(n_workers if self.file else 0)
        ]
        # For each worker: the row count of its last page, and the views of its buffer for that count.
        self._buffer_views: list[tuple[int, PageState]] = [(-1, {})] * n_workers

    @property
    def bytes_moved(self) -> int:
        """The bytes read from and written to the scratch file so far."""
        return self.file.bytes_moved if self.file else 0

    def load_page_state(self, worker: int, page: int, reads: Sequence[str]) -> PageState:
        """Return all fields of a page. Only those in `reads` are guaranteed to hold their stored values.

        Spilled fields are views of the worker's buffer, which its next call overwrites.
        """
        if self.file is None:
            return self._resident_states[page]
        n_rows = self._row_counts[page]
        if self._buffer_views[worker][0] != n_rows:
            byte_ranges = compute_field_layout(self.fields, n_rows)[0]
            views = create_field_views(self.fields, byte_ranges, self._buffers[worker])
            self._buffer_views[worker] = n_rows, views
        page_state = self._buffer_views[worker][1] | self._resident_states.get(page, {})
        read_ahead_page = (page + _READ_AHEAD_PAGES + len(self._buffers)) % self.n_pages
        for name in reads:
            if file_range := self._tiers[name].get_file_range(read_ahead_page, name):
                offset, size = file_range
                is_narrowed = offset in self._narrowed_offsets
                self.file.read_ahead(offset, size // page_state[name].itemsize if is_narrowed else size)
            if file_range := self._tiers[name].get_file_range(page, name):
                self._read_spilled(file_range[0], page_state[name])
        return page_state

    def store_page_state(self, page: int, state: PageState, writes: Sequence[str]) -> None:
        """Write the spilled fields among `writes` back to the scratch file."""
        if self.file is not None:
            for name in writes:
                if file_range := self._tiers[name].get_file_range(page, name):
                    self._write_spilled(file_range[0], state[name], may_narrow=name in _NARROWED_FIELDS)

    def _read_spilled(self, offset: int, out: Array) -> None:
        assert self.file is not None
        if offset in self._narrowed_offsets:
            self.file.read(offset, narrowed := np.empty(out.shape, np.uint8))
            out[...] = narrowed
        else:
            self.file.read(offset, out)

    def _write_spilled(self, offset: int, values: Array, *, may_narrow: bool) -> None:
        assert self.file is not None
        self._narrowed_offsets.discard(offset)
        if may_narrow and (narrowed := _narrow_to_uint8(values)) is not None:
            self._narrowed_offsets.add(offset)
            values = narrowed
        self.file.write(offset, values)

    def read_field(self, page: int, name: str) -> Array:
        """Return one field of a page without using a worker's buffer. The caller must not modify it."""
        file_range = self._tiers[name].get_file_range(page, name)
        if file_range is None:
            return self._resident_states[page][name]
        offset, size = file_range
        field = create_field_views(self.fields, {name: (0, size)}, np.empty(size, np.uint8))[name]
        self._read_spilled(offset, field)
        return field

    def close(self) -> None:
        """Release the memory and the scratch file."""
        self._resident_states = {}
        self._tiers = {}
        self._buffers = []
        self._buffer_views = []
        if self.file is not None:
            self.file.close()
