"""The format of a set of files: from `--format`, else from their suffixes, else from their first bytes."""

import re
from collections.abc import Sequence

from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.sources.head_prefetch import prefetch_heads
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.listing import report_changed_objects
from ooc_boost.sources.source import ScanOptions, Source
from ooc_boost.sources.text import TextFile
lazy from ooc_boost.sources.csv.source import CsvSource
lazy from ooc_boost.sources.libsvm.source import LibsvmSource
lazy from ooc_boost.sources.parquet.source import ParquetSource

_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".libsvm", ".svm", ".svmlight"), "libsvm"),
}
_LIBSVM_ROW = re.compile(rb"^[ \t]*([^\s:]+[ \t]+)?(qid|\d+):[^\s:,;]*(\s|$)", re.MULTILINE)
_COMMENT = re.compile(rb"#[^\r\n]*")


def open_files(files: list[InputFile], scan_options: ScanOptions) -> Source:
    """Return the source for the format of `files`."""
    with report_changed_objects(files):
        with prefetch_heads(files):
            file_format = detect_format(files, scan_options.options)
            if file_format != "parquet":
                return (LibsvmSource if file_format == "libsvm" else CsvSource)(files, scan_options)
        return ParquetSource(files, scan_options)


def detect_format(files: Sequence[InputFile], options: InputOptions) -> str:
    """Return "libsvm", "parquet" or "csv", which includes TSV."""
    if any(file.table_file for file in files):
        if not all(file.table_file for file in files):
            raise InputError("A Delta table cannot be mixed with other files. Add them to the table.")
        return "parquet"
    if options.format:
        return "csv" if options.format == "tsv" else options.format
    examples: dict[str, InputFile] = {}
    for file in files:
        if file.size:
            examples.setdefault(_BY_SUFFIX.get(file.suffix) or _detect_by_content(file, options), file)
    if not examples:
        raise InputError(f"{files[0].path} is empty.")
    if len(examples) > 1:
        listed = " and ".join(f"{file.path} is {name}" for name, file in examples.items())
        raise InputError(f"The files differ in format: {listed}. Name files of one format, as with a glob.")
    return next(iter(examples))


def _detect_by_content(file: InputFile, options: InputOptions) -> str:
    with TextFile(file.path, options.encoding) as text:
        head = text.read(65_536)
    if head.startswith(b"PAR1"):
        return "parquet"
    text.reject_binary(head)
    rows = _COMMENT.sub(b"", head).strip()
    first_row = re.split(rb"[\r\n]", rows, maxsplit=1)[0]
    if _LIBSVM_ROW.match(first_row) or re.fullmatch(rb"[-+.\deE]*\s*", first_row):
        return "libsvm"
    return "csv"
