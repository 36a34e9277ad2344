"""LibSVM files, with `qid:` or sidecar files for groups, and sidecar files for weights and offsets."""

import re
from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property, partial
from itertools import groupby, islice

from ooc_boost.data.batch import Batch, Targets
from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.fileio.locations import Location
from ooc_boost.kernels.jit import Array
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.libsvm.kept import build_kept_columns, keep_query_numbers, validate_kept_names
from ooc_boost.sources.libsvm.parser import parse
from ooc_boost.sources.libsvm.sidecars import Sidecars
from ooc_boost.sources.parts import ConvertedRows, RowError, check_targets, reject_rows
from ooc_boost.sources.source import FileRange, ReadTask, ScanContext, ScanOptions, Source
from ooc_boost.sources.text import (
    TextFile,
    count_lines,
    estimate_decoder_bytes,
    estimate_text_size,
    plan_chunks,
)

_ROW = re.compile(rb"(?:^|(?<=[\r\n]))[ \t]*[^ \t\r\n#][^\r\n#]*")
_SMALL_CHUNK = 1 << 16
_BYTES_PER_TEXT_BYTE = 8  # the text and its arrays, where entries are as short as "1:1 "


class LibsvmSource(Source):
    def __init__(self, input_files: list[InputFile], scan_options: ScanOptions) -> None:
        super().__init__(input_files, scan_options)
        options, schema = scan_options.options, scan_options.schema
        flags = (
            ("label", "weight", "group", "exposure", "offset", "ignore", "categorical")
            if schema is None
            else ()
        )
        named = [flag for flag in flags if getattr(options, flag)]
        if named:
            raise InputError(
                f"{input_files[0].path} is LibSVM, which has no named columns. Leave out --{named[0]}."
            )
        validate_kept_names(scan_options.keep, input_files[0].path)
        roles = {role for file in input_files for role, _ in file.sidecars}
        if schema is None:
            schema = scan_options.create_schema(
                label="label",
                group="qid" if "group" in roles or b"qid:" in self._read_first_row() else None,
                **{role: role for role in roles - {"group"}},
            )
        elif schema.columns is not None or (scan_options.with_targets and schema.label_kind == "text"):
            raise InputError(
                f"{input_files[0].path} is LibSVM, which lacks the named columns or text labels of the "
                "training data. Give the data in the form that training had."
            )
        self._roles = _select_roles(input_files, schema, scan_options)
        self.schema = schema
        self._decoder_bytes = max(estimate_decoder_bytes(file.path) for file in input_files)
        self.min_memory = (8 << 20) + self._decoder_bytes + self._estimate_base_memory()

    @cached_property
    def _entries_per_byte(self) -> float:
        file = max(self._input_files, key=lambda file: file.size)
        head, n_bytes = estimate_text_size(file, self._scan_options.options.encoding)
        return head.count(b":") / max(len(head), 1) * n_bytes / max(file.size, 1)

    @property
    def estimated_entries(self) -> int:
        return int(self._entries_per_byte * self.total_bytes) if self._input_files else 0

    def _open(self, path: Location) -> TextFile:
        return TextFile(path, self._scan_options.options.encoding)

    def _read_first_row(self) -> bytes:
        for file in self._input_files:
            with self._open(file.path) as text:
                for chunk in text.read_chunks(_SMALL_CHUNK):
                    if row := _ROW.search(chunk.text):
                        return bytes(row[0])
        return b""

    def _create_tasks(self, scan_context: ScanContext) -> tuple[Generator[ReadTask], int]:
        max_in_flight, *sizes = plan_chunks(
            (scan_context.memory - self._decoder_bytes) // _BYTES_PER_TEXT_BYTE,
            scan_context.workers.n_threads,
        )
        return self._iter_chunk_tasks(scan_context.first_file, *sizes), max_in_flight

    def _iter_chunk_tasks(self, first_file: int, chunk_bytes: int, longest_line: int) -> Generator[ReadTask]:
        for file_index, file in islice(enumerate(self._input_files), first_file, None):
            with self._open(file.path) as text:
                for bytes_done, load in text.iter_loads(chunk_bytes, longest_line):
                    yield FileRange(file_index, bytes_done), partial(self._read, load, file)

    def _read(self, load: Callable[[], Array], file: InputFile) -> ConvertedRows:
        scan_options = self._scan_options
        rows = parse(load(), self.schema.absent_is_zero)
        kept = build_kept_columns(rows, scan_options.keep) if scan_options.keep else None
        if not scan_options.with_targets:
            return ConvertedRows(Batch(rows.features, Targets()), kept)
        group = None
        if self.schema.group is None:
            if scan_options.is_training:
                reject_rows(rows.has_qid, "the row has a qid, but the first row has none. Give all rows one.")
        elif sidecar := file.get_sidecar("group"):
            reject_rows(rows.has_qid, f"the row has a qid, and {sidecar} gives groups too. Keep only one.")
        else:
            reject_rows(~rows.has_qid, f"the row has no qid. Give all rows one, or add {file.path}.query.")
            group = rows.qid
        return check_targets(
            Batch(rows.features, Targets(rows.label, group=group)),
            scan_options.options.drop_unlabelled,
            kept=kept,
        )

    def _iter_converted_rows(
        self, scan_context: ScanContext
    ) -> Generator[tuple[FileRange, int, ConvertedRows]]:
        with closing(super()._iter_converted_rows(scan_context)) as parts:
            for file_index, file_parts in groupby(parts, lambda item: item[0].file):
                with closing(
                    Sidecars(self._input_files[file_index], self._roles, self._scan_options.options.encoding)
                ) as sidecars:
                    for span, first_read, part in file_parts:
                        part = sidecars.add_targets(part)
                        if "qid" in self._scan_options.keep and self._input_files[file_index].get_sidecar(
                            "group"
                        ):
                            part = keep_query_numbers(
                                part, sidecars.base_key, self._scan_options.with_targets
                            )
                        yield span, first_read, part
                    sidecars.check_end()

    def _format_location(self, file: int, row: int) -> str:
        path = self._input_files[file].path
        n_lines = 0
        with self._open(path) as text:
            for chunk in text.read_chunks(1 << 19):
                try:
                    n_rows = parse(chunk.text, False).features.n_rows
                except RowError as error:
                    n_rows = error.row + 1
                if row < n_rows:
                    match = next(islice(_ROW.finditer(chunk.text), row, None))
                    n_lines += count_lines(chunk.text[: match.start()])
                    break
                row -= n_rows
                n_lines += count_lines(chunk.text)
        return f"{path}, line {n_lines + 1}"


def _select_roles(input_files: list[InputFile], schema: Schema, scan_options: ScanOptions) -> set[str]:
    """Return the targets to read from sidecar files, and check that all files have the same ones."""
    files = [file for file in input_files if file.size]
    roles = {"group"} if (scan_options.with_targets and schema.group) or "qid" in scan_options.keep else set()
    for role, suffix in (("weight", "weight"), ("offset", "base_margin")):
        files_with_role = [file for file in files if file.get_sidecar(role)]
        files_without_role = [file for file in files if not file.get_sidecar(role)]
        is_required = (
            bool(schema.offset) if role == "offset" else scan_options.with_targets and bool(files_with_role)
        )
        if is_required and files_without_role:
            reason = f"{files_with_role[0].path} has" if files_with_role else "the training data had"
            raise InputError(
                f"{files_without_role[0].path} has no {role}s, and {reason} them. Add "
                f"{files_without_role[0].path}.{suffix}, "
                "with one number for each row."
            )
        if files_with_role and scan_options.is_training and not is_required:
            raise InputError(
                f"{files_with_role[0].get_sidecar(role)} gives {role}s, and the earlier data has "
                "none. Remove it."
            )
        roles |= {role} if is_required else set()
    return roles
