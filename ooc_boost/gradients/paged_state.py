"""The interface of row state that is stored by page: that of all rows, or that of a sample."""

from collections.abc import Sequence
from typing import Protocol

from ooc_boost.gradients.row_state import Fields, PageState
from ooc_boost.kernels.jit import Array


class PagedState(Protocol):
    """`RowState` documents the members. A sample has the row offsets of the pages that it was drawn from."""

    fields: Fields
    page_row_offsets: Array
    n_pages: int
    spilled_bytes: int

    @property
    def bytes_moved(self) -> int: ...

    def load_page_state(self, worker: int, page: int, reads: Sequence[str], /) -> PageState: ...

    def store_page_state(self, page: int, state: PageState, writes: Sequence[str], /) -> None: ...

    def read_field(self, page: int, name: str, /) -> Array: ...
