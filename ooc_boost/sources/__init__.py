"""Readers: files and in-memory data become batches of rows under one schema."""

from collections.abc import Collection, Sequence
from typing import Any

lazy from ooc_boost.data.schema import Schema
lazy from ooc_boost.params import InputOptions
lazy from ooc_boost.runtime.memory import Budget
lazy from ooc_boost.sources.formats import open_files
lazy from ooc_boost.sources.input_files import SourceFile
lazy from ooc_boost.sources.listing import (
    Selection,
    find_files,
    is_file_argument,
    list_files,
)
lazy from ooc_boost.sources.matching import CategoryMatcher
lazy from ooc_boost.sources.memory.arrays import Rows
lazy from ooc_boost.sources.memory.source import MemorySource, to_prediction_batch
lazy from ooc_boost.sources.source import ScanOptions, Source, SourceBatch

__all__ = [
    "CategoryMatcher",
    "Rows",
    "Source",
    "SourceBatch",
    "SourceFile",
    "is_file_argument",
    "list_files",
    "open_source",
    "to_prediction_batch",
]


def open_source(
    data: Any,
    options: InputOptions,
    *,
    schema: Schema | None = None,
    extend: bool = False,
    with_targets: bool = True,
    keep: Sequence[str] = (),
    columns: Collection[int] | None = None,
    base: Schema | None = None,
    budget: Budget | None = None,
) -> Source:
    """Return the `Source` for `data`: paths, an array, a table, `Rows`, or an iterator of batches.

    The schema is inferred or validated here. The other arguments are the fields of `ScanOptions`.
    """
    if isinstance(data, Source):
        return data
    scan_options = ScanOptions(options, schema, extend, with_targets, tuple(keep), columns, base, budget)
    scan_options = scan_options.with_inherited_options().with_exposure_as_offset()
    if not is_file_argument(data):
        return MemorySource(data, scan_options)
    source = open_files(find_files(data), scan_options)
    return source.select(list_files(data, options)) if isinstance(data, Selection) else source
