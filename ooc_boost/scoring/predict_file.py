"""Writing the predictions for a stream of rows to a CSV or Parquet file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

lazy import pyarrow.parquet as pq

from ooc_boost.errors import InputError
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.output_guard import OutputKind, validate_output
from ooc_boost.fileio.paths import is_directory, path_exists
from ooc_boost.model import Ensemble
from ooc_boost.runtime.progress import Reporter
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.scoring.scheduler import BatchScheduler, InputBatch, Progress, require_memory
from ooc_boost.scoring.scorer import Scorer
lazy from ooc_boost.scoring.columns import ExtraColumns, OutputColumns
lazy from ooc_boost.scoring.writers import MIN_WRITER_BYTES, ParquetWriter, TextWriter, WideParquetWriter

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_PARQUET_SUFFIXES = (".parquet", ".pq")
_RESULT_COLUMN = re.compile(
    r"prediction(_[0-9.e-]+)?|(probability|margin|contribs?|top_(feature|contrib)_\d+)(_.*)?|leaf_\d+|leaves",
    re.DOTALL,
)
_MAX_HEADER_LENGTH = 1 << 16
_REPLACE_HINT = (
    "It has more than predictions and the columns of --keep. "
    "Choose another name, or replace it with --overwrite."
)


def predict_to_file(
    model: Ensemble | Scorer,
    source_batches: Iterable[InputBatch],
    output: Location,
    *,
    workers: ThreadPool,
    memory: int,
    inputs: Iterable[str | Path] = (),
    keep: Sequence[str] = (),
    margin: bool = False,
    leaves: bool = False,
    extra_columns: ExtraColumns | None = None,
    footer_bytes: int = 0,
    escape_formulas: bool = True,
    overwrite: bool = False,
    progress: Progress | None = None,
    reporter: Reporter | None = None,
    check_rows: Callable[[int], None] | None = None,
) -> int:
    """Write one row per input row, in order, and return the row count. `output` is replaced atomically.

    `inputs` are the files and stores that must not be overwritten, even with `overwrite`. `keep` names the
    columns of each batch's `kept`. `memory` excludes the ensemble, the readers and pyarrow's 40 MiB.
    `check_rows` is called with the row count before `output` is replaced. `footer_bytes` is the part of
    `memory` that a Parquet writer needs for `extra_columns`.
    """
    _validate_prediction_path(output, inputs)
    validate_output(
        output,
        OutputKind("prediction file", partial(_is_prediction_file, keep=keep), _REPLACE_HINT),
        overwrite=overwrite,
    )
    scorer = model if isinstance(model, Scorer) else Scorer(model)
    delimiter = _DELIMITERS.get(output.suffix.lower())
    columns = OutputColumns(
        scorer, keep, margin, leaves, nested=has_nested_columns(output), extra=extra_columns
    )
    workload = scorer.predictor if extra_columns is None else extra_columns.workload.add(scorer.predictor)
    if repeated := [name for name, count in Counter(columns.names).items() if count > 1]:
        raise InputError(f"The output would have two columns named {repeated[0]!r}. Leave it out of --keep.")
    min_writer_bytes = MIN_WRITER_BYTES + footer_bytes
    min_bytes = BatchScheduler.estimate_min_memory(workload, columns.bytes_per_row) + min_writer_bytes
    require_memory(memory, min_bytes)

    n_rows = 0
    with open_output(output) as file:
        is_wide = extra_columns is not None and not leaves
        writer_bytes = min_writer_bytes + int((memory - min_bytes) * (0.75 if is_wide else 0.5))
        writer: TextWriter | ParquetWriter
        if delimiter:
            writer = TextWriter(file, delimiter, columns.names, escapes_formulas=escape_formulas)
        elif is_wide:
            writer = WideParquetWriter(file, writer_bytes, len(columns.names), min_writer_bytes)
        else:
            writer = ParquetWriter(file, writer_bytes)
        scheduler = BatchScheduler(workload, workers, memory - writer.memory, columns.bytes_per_row)
        results = scheduler.map(
            lambda part: (writer.format(rows := columns.build_batch(part.batch, part.kept)), rows.num_rows),
            source_batches,
            progress,
        )
        with closing(writer), closing(results):
            for formatted, n_new_rows in results:
                writer.write(formatted)
                n_rows += n_new_rows
            if n_rows == 0:
                writer.write(writer.format(columns.build_empty_batch()))
            writer.flush()
        if check_rows is not None:
            check_rows(n_rows)
    if reporter is not None and isinstance(writer, TextWriter) and (count := writer.escaped_count):
        reporter.warn(
            f"Put an apostrophe before {count:,} cell{'s' * (count > 1)} of {output} that a spreadsheet "
            "would run as a formula. For the text as it is, write Parquet or pass --no-escape-formulas."
        )
    return n_rows


def has_nested_columns(output: Location) -> bool:
    """Return whether the format of `output` has columns of lists and maps."""
    return output.suffix.lower() not in _DELIMITERS


def _is_prediction_file(path: Location, keep: Sequence[str]) -> bool:
    try:
        with path.open("rb") as file:
            if (delimiter := _DELIMITERS.get(path.suffix.lower())) is None:
                names = pq.read_schema(file).names
            else:
                header = io.TextIOWrapper(file, "utf-8", newline="").readline(_MAX_HEADER_LENGTH)
                names = next(csv.reader([header], delimiter=delimiter))
                names = names[:-1] if len(delimiter.join(names)) >= _MAX_HEADER_LENGTH else names
    except ValueError, csv.Error:
        return False
    results = [name for name in names if name not in keep]
    return bool(results) and all(map(_RESULT_COLUMN.fullmatch, results))


def _validate_prediction_path(output: Location, inputs: Iterable[str | Path]) -> None:
    """Raise InputError if `output` is inside one of `inputs`, or its suffix names no output format."""
    if isinstance(output, Path) and is_directory(output):
        return  # `validate_output` reports it.
    if path := _find_overwritten_input(output, inputs):
        raise InputError(f"The output {output} would overwrite the input {path}. Choose another name.")
    if output.suffix.lower() not in (*_DELIMITERS, *_PARQUET_SUFFIXES):
        raise InputError(f"Cannot tell the format of the output {output}. End it in .csv, .tsv or .parquet.")


def _find_overwritten_input(output: Location, inputs: Iterable[str | Path]) -> str | Path | None:
    if not isinstance(output, Path):
        return next((path for path in inputs if path == output.url), None)
    if path_exists(output):
        candidates = [output, *output.resolve().parents]
        for path in filter(path_exists, map(Path, inputs)):
            if any(map(path.samefile, candidates if is_directory(path) else candidates[:1])):
                return path
    return None
