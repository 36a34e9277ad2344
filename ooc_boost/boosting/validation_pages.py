"""Reading a validation set once, into temporary pages of raw feature values."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ooc_boost.boosting.sampled_source import SampledSource
from ooc_boost.data.batch import Batch, Dense, Sparse
from ooc_boost.errors import InputError
from ooc_boost.fileio.container import EncodedRecord
from ooc_boost.fileio.record import RAW
from ooc_boost.gradients.row_state import ROWS, Fields
from ooc_boost.kernels.jit import Array
from ooc_boost.model import Ensemble
from ooc_boost.model.inference.recoding import recode_categories
from ooc_boost.pages.cache import PageWriter, create_temporary_pages
from ooc_boost.pages.read_plan import PageReader
from ooc_boost.params.thresholds import get_thresholds
from ooc_boost.pipeline.page_file import Page, encode_array
from ooc_boost.pipeline.shared_passes import SharedPages
from ooc_boost.runtime.communicator import Communicator
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.scoring import create_objective, encode_labels
from ooc_boost.sources import CategoryMatcher, Source, SourceBatch
from ooc_boost.sources.parts import RowError
from ooc_boost.store.chunking import BlockRows, CountedBatch, count_entries, cut_blocks, estimate_block_memory
from ooc_boost.store.derived import PageMetadata

# The indices of a page's arrays. The row starts of a dense page are empty, and so is an absent target.
_ROW_STARTS, _FEATURE_IDS, _VALUES = range(3)
TARGET_INDICES = {"label": 3, "weight": 4, "offset": 5, "group": 6}
_MAX_MARGINS_PER_PAGE = 1 << 20


@dataclass(frozen=True)
class ValidationPages:
    """This rank's pages of one validation set."""

    name: str
    reader: PageReader
    page_row_offsets: Array  # int64[pages + 1]
    target_names: frozenset[str]  # the targets that the data has
    output_count: int
    communicator: Communicator  # the ranks among which the pages are divided
    scale: float  # if the pages are a sample: rows of the full data per paged row
    shared_pages: SharedPages | None = None  # if several boosters use one open loader

    @property
    def has_groups(self) -> bool:
        return "group" in self.target_names

    @property
    def disk_bytes(self) -> int:
        return int(self.reader.pages.files.n_bytes * self.scale)

    @property
    def row_state_use(self) -> str:
        """The key of the row state in the memory plan."""
        return f"{self.name} row state"

    @property
    def row_fields(self) -> Fields:
        fields: dict[str, tuple[type, tuple[int, ...]]] = {
            "margin": (np.float32, (self.output_count, ROWS)),
            "label": (np.float32, (ROWS,)),
        }
        if "weight" in self.target_names:
            fields["weight"] = np.float32, (ROWS,)
        if self.has_groups:
            fields["group"] = np.uint64, (ROWS,)
        return fields

    def close(self) -> None:
        self.reader.close()


def write_validation_pages(
    name: str, source: Source, model: Ensemble, context: ExecutionContext, scratch: Path
) -> ValidationPages:
    """Write `source` to pages in `scratch`, encoded with the classes and vocabularies of `model`."""
    budget = context.budget
    block_bytes = estimate_block_memory(source.schema)
    budget.require(source.min_memory + block_bytes, "read the validation data")
    reader_bytes = max(source.min_memory, min(budget.free_bytes - block_bytes, budget.free_bytes // 3))
    page_rows = min(get_thresholds().validation_page_rows, _MAX_MARGINS_PER_PAGE // model.n_outputs)
    source.matcher = CategoryMatcher(model.schema, model.vocabularies, model.classes or ())
    paginator = _Paginator(source, model, context.communicator)

    def write_pages(writer: PageWriter) -> PageMetadata:
        def write_page(item: tuple[int, BlockRows]) -> None:
            page_index, block = item
            writer.add(page_index, _encode_page(block.batches))

        with closing(source.read_batches(context.workers, reader_bytes, scratch)) as batches:
            blocks = paginator.iter_local_blocks(batches, page_rows, writer)
            free_bytes = budget.free_bytes - reader_bytes
            for _ in context.workers.map_with_memory_limit(
                write_page, blocks, free_bytes, lambda item: item[1].memory
            ):
                pass
        if not paginator.target_names:
            raise InputError(f"The validation data '{name}' has no rows.")
        source.finish(paginator.total_row_count, "Validation", context.reporter, f"{name}: ")
        return {}

    pages = create_temporary_pages(scratch, write_pages)
    budget.release()
    return ValidationPages(
        name=name,
        reader=PageReader(f"{name} ", pages, range(len(paginator.page_row_counts)), context, priority=4),
        page_row_offsets=np.cumsum([0, *paginator.page_row_counts]),
        target_names=frozenset(paginator.target_names),
        output_count=model.n_outputs,
        communicator=paginator.communicator,
        scale=source.scale if isinstance(source, SampledSource) else 1.0,
    )


class _Paginator:
    """Encodes the batches of a source, cuts them into pages, and assigns those to ranks round-robin."""

    def __init__(self, source: Source, model: Ensemble, communicator: Communicator) -> None:
        self._source = source
        self._model = model
        self._objective = create_objective(model)
        self.communicator = communicator
        self.target_names: set[str] = set()
        self.page_row_counts: list[int] = []  # of this rank's pages
        self.total_row_count = 0  # of all ranks

    def iter_local_blocks(
        self, batches: Iterable[SourceBatch], page_rows: int, writer: PageWriter
    ) -> Iterator[tuple[int, BlockRows]]:
        """Yield the index and the rows of each page of this rank, after announcing it to `writer`."""
        for block_index, block in enumerate(cut_blocks(map(self._encode_batch, batches), page_rows)):
            self.total_row_count += block.n_rows
            if "group" in self.target_names:
                # A query may span pages, so every rank scores all pages.
                self.communicator = Communicator()
            if block_index % self.communicator.size == self.communicator.rank:
                self.page_row_counts.append(block.n_rows)
                writer.reserve_pages(len(self.page_row_counts))
                yield len(self.page_row_counts) - 1, block

    def _encode_batch(self, source_batch: SourceBatch) -> CountedBatch:
        batch = source_batch.batch
        try:
            label = encode_labels(batch.targets, self._model.classes, self._objective)
        except RowError as error:
            location = self._source.locate(source_batch.file, source_batch.first_row + error.row)
            raise InputError(error.format_at(location)) from None
        targets = replace(batch.targets, label=label, label_names=None)
        self.target_names.update(name for name in TARGET_INDICES if getattr(targets, name) is not None)
        return count_entries(
            Batch(recode_categories(batch.features, self._model.vocabularies), targets), (0, 0)
        )


def _encode_page(batches: Sequence[Batch]) -> list[EncodedRecord]:
    arrays = _concatenate_features([batch.features for batch in batches])
    for name in TARGET_INDICES:
        columns = [column for batch in batches if (column := getattr(batch.targets, name)) is not None]
        arrays.append(np.concatenate(columns) if columns else np.empty(0))
    return [encode_array(np.ascontiguousarray(array), RAW) for array in arrays]


def _concatenate_features(parts: Sequence[Dense | Sparse]) -> list[Array]:
    """Return row starts, feature ids and values: dense if all `parts` are, with equal ids, else CSR."""
    dense = [part for part in parts if isinstance(part, Dense) and np.array_equal(part.ids, parts[0].ids)]
    if len(dense) == len(parts):
        shape = len(dense[0].ids), sum(part.n_rows for part in dense)
        values = np.empty(shape, np.result_type(*(part.values for part in dense)))
        np.concatenate([part.values.T for part in dense], axis=1, out=values)
        return [np.empty(0), dense[0].ids, values]
    sparse = [part.to_sparse() if isinstance(part, Dense) else part for part in parts]
    return [
        np.cumsum(np.concatenate([[0], *(np.diff(part.row_starts) for part in sparse)])),
        np.concatenate([part.ids for part in sparse]),
        np.concatenate([part.values for part in sparse]),
    ]


def decode_features(page: Page, row_count: int) -> Dense | Sparse:
    """Return the features of a validation page, as views of its buffer."""
    row_starts = page.get_segment(_ROW_STARTS).view(np.int64)
    ids = page.get_segment(_FEATURE_IDS).view(np.uint64)
    value_bytes = page.get_segment(_VALUES)
    is_sparse = len(row_starts) > 0
    value_count = len(ids) if is_sparse else len(ids) * row_count
    values = value_bytes.view(np.float64 if len(value_bytes) > 4 * value_count else np.float32)
    if is_sparse:
        return Sparse(row_starts, ids, values)
    return Dense(ids, values.reshape(len(ids), row_count).T)
