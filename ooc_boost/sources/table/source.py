"""What Parquet and CSV sources share: the union of their files' columns, and partition keys."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ooc_boost.errors import InputError
from ooc_boost.sources.input_files import InputFile
from ooc_boost.sources.matching import match_column_names
from ooc_boost.sources.parts import ConvertedRows, check_targets
from ooc_boost.sources.report import Event, format_flags
from ooc_boost.sources.source import ScanOptions, Source
from ooc_boost.sources.table.converter import Converter, SourceColumns
from ooc_boost.sources.table.nesting import Leaf
from ooc_boost.sources.table.partitions import PartitionKeys, TablePartitionKeys
from ooc_boost.sources.table.schema_inference import (
    get_known_names,
    get_target_names,
    resolve_column_options,
    resolve_schema,
)


class TableSource(Source):
    def __init__(self, input_files: list[InputFile], scan_options: ScanOptions) -> None:
        super().__init__(input_files, scan_options)
        self._known_names = get_known_names(scan_options)  # Each file adds those of its columns.
        self._renames: dict[InputFile, dict[str, str]] = {}
        self._file_columns: dict[InputFile, frozenset[str]] = {}  # top-level, in the data set's spelling
        self._first_files: dict[tuple[str, ...], InputFile] = {}  # by the names in the file
        self._absent_columns: dict[InputFile, list[str]] = {}

    def _register_file(self, file: InputFile, names: Sequence[str]) -> dict[str, str]:
        """Record the top-level column `names` of `file`, and return those that the data set spells
        otherwise.
        """
        self._check_sidecars(file)
        first = self._first_files.setdefault(tuple(names), file)
        if first is file:
            self._renames[file] = renames = match_column_names(names, self._known_names, str(file.path))
            self._file_columns[file] = frozenset(renames.get(name, name) for name in names)
            self._known_names |= dict.fromkeys(renames.get(name, name) for name in names)
        self._renames[file], self._file_columns[file] = self._renames[first], self._file_columns[first]
        return self._renames[file]

    def _check_sidecars(self, file: InputFile) -> None:
        scan_options = self._scan_options
        for role, path in file.sidecars if scan_options.is_training else ():
            if role not in get_target_names(scan_options) and not getattr(scan_options.base, role, None):
                raise InputError(
                    f"{path} holds {role}s for {file.path}, and such files are read only beside LibSVM. "
                    f"Make it a column and name that with --{role}, or move it away."
                )

    def _set_schema(self, leaves: dict[str, Leaf]) -> None:
        """Resolve the schema from `leaves`, the flat columns of the files."""
        origin = (
            str(self._input_files[0].path)
            if len(self._input_files) == 1
            else f"The data ({self._input_files[0].path}, ...)"
        )
        if not leaves:
            raise InputError(f"{origin} is empty.")
        files = [file for file in self._input_files if file.size]
        keys_class = TablePartitionKeys if any(file.table_file for file in files) else PartitionKeys
        self._keys = keys_class(files, self._scan_options)
        leaves = self._keys.add_leaves(leaves)
        scan_options = self._scan_options = resolve_column_options(
            self._scan_options, {*leaves, *(leaf.root for leaf in leaves.values())}
        )
        self.schema = resolve_schema(leaves, scan_options, origin)
        self._converter = Converter(self.schema, scan_options, leaves)
        self._absent_columns.clear()

    def _format_hint(self, names: Sequence[str]) -> str:
        """Return the flags with which training accepts the columns `names`, whatever they hold."""
        scan_options = self._scan_options
        targets = get_target_names(scan_options)
        features = [name for name in names if name not in targets.values()]
        as_categories = [name for name in names if name in features or name == targets.get("label")]
        if not scan_options.is_training:
            return ""
        if scan_options.earlier_schema is not None:  # The kinds of its columns are fixed.
            known = {column.name for column in scan_options.known_columns}
            features = as_categories = [name for name in features if name not in known]
        hints = [
            as_categories and f"{format_flags('categorical', as_categories)} to read the cells as categories",
            features and f"{format_flags('ignore', features)} to leave them out",
        ]
        return f"Pass {', or '.join(map(str, filter(None, hints)))}." if any(hints) else ""

    def _convert(self, columns: SourceColumns, file: InputFile) -> ConvertedRows:
        """Add the partition keys of `file` to its `columns`, and convert and check them."""
        converter = self._converter
        for name, key in self._keys.get_keys(file).items():
            if name in converter.roots and name not in self._file_columns[file]:
                value, cell = self._keys.repeat_key(
                    name, key, converter.kinds.get(name, "category"), columns.row_count
                )
                verbatim = [
                    *(columns.verbatim or columns.batches),
                    pa.RecordBatch.from_arrays([cell], [name]),
                ]
                batches = [*columns.batches, pa.RecordBatch.from_arrays([value], [name])]
                columns = replace(columns, batches=batches, verbatim=verbatim)
        if file not in self._absent_columns:
            present = self._file_columns[file] | self._keys.get_keys(file).keys()
            self._absent_columns[file] = sorted(converter.feature_roots - present)
        part = converter.convert(columns)
        part = check_targets(part.batch, self._scan_options.options.drop_unlabelled, self.schema, part.kept)
        absent = Counter(
            {(Event.ABSENT_VALUE, name): columns.row_count for name in self._absent_columns[file]}
        )
        return replace(part, counts=+absent)
