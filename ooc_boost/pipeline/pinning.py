"""Choosing the pages that stay in memory, and whether each stays decoded or compressed."""

from collections.abc import Sequence
from enum import Enum, auto


class Residency(Enum):
    """Where a page is between passes."""

    STREAMED = auto()  # on disk
    COMPRESSED = auto()  # pinned as it is stored, and decoded in every pass
    DECODED = auto()  # pinned, and ready for use


def select_evenly(sizes: Sequence[int], budget: int) -> list[bool]:
    """Return which items to keep in `budget` bytes. They are spaced evenly, so that the disk never idles."""
    total_bytes = sum(sizes)
    selected_bytes = cumulative_bytes = 0
    selection = []
    for size in sizes:
        cumulative_bytes += size
        is_selected = (selected_bytes + size) * total_bytes <= budget * cumulative_bytes
        selection.append(is_selected)
        if is_selected:
            selected_bytes += size
    return selection


def choose_residencies(
    decoded_sizes: Sequence[int], compressed_sizes: Sequence[int], budget: int, decoder_bytes: int
) -> list[Residency]:
    """Return the residency of each page that minimizes first the bytes read in a pass, then those decoded.

    Compressed pins need `decoder_bytes` of `budget` for the buffers that they are decoded into. The choice is
    fixed for a run, since a cyclic scan gets no hits from LRU.
    """
    sizes = list(map(min, decoded_sizes, compressed_sizes, strict=True))
    pin_bytes = budget - decoder_bytes
    if budget >= sum(decoded_sizes) or pin_bytes * sum(decoded_sizes) <= budget * sum(sizes):
        selection = select_evenly(decoded_sizes, budget)
        return [Residency.DECODED if is_pinned else Residency.STREAMED for is_pinned in selection]
    savings = [decoded_size - size for decoded_size, size in zip(decoded_sizes, sizes, strict=True)]
    pinned = select_evenly(sizes, pin_bytes)
    decoded = select_evenly(savings, max(pin_bytes - sum(sizes), 0))
    return [
        (Residency.DECODED if is_decoded else Residency.COMPRESSED) if is_pinned else Residency.STREAMED
        for is_pinned, is_decoded in zip(pinned, decoded, strict=True)
    ]
