"""Writing a table as other tools do, and reading it back without ooc_boost."""

import csv
import io
from dataclasses import dataclass
from itertools import pairwise

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from tests.properties.tables import ALL_TYPES, FLAT_TYPES, NUMBER_TYPES


@dataclass(frozen=True)
class WriterSpec:
    tool: str
    format: str
    options: tuple[tuple[str, object], ...]
    file_count: int

    @property
    def types(self):
        if self.format == "libsvm":
            return NUMBER_TYPES
        if self.format == "csv":
            return FLAT_TYPES
        # DuckDB has no half floats, and writes durations as intervals, which Arrow reads as bytes.
        return tuple(
            name for name in ALL_TYPES if self.tool != "duckdb" or name not in ("float16", "duration")
        )


def _draw_options(**choices):
    return st.just({}) | st.fixed_dictionaries(
        {}, optional={name: st.sampled_from(item) for name, item in choices.items()}
    )


_CODECS = ["snappy", "zstd", "gzip", "lz4"]
_GROUP_FRACTIONS = [0.01, 0.3, 0.9]
_ARROW_OPTIONS = _draw_options(
    group_fraction=_GROUP_FRACTIONS,
    compression=[*_CODECS, "none"],
    use_dictionary=[False],
    data_page_version=["2.0"],
    data_page_size=[300, 64 << 20],
    dictionary_pagesize_limit=[200],
    store_schema=[False],
    delta=[True],
)
_OPTIONS = {
    ("pyarrow", "parquet"): _ARROW_OPTIONS,
    ("pandas", "parquet"): _draw_options(group_fraction=_GROUP_FRACTIONS, index=[True]),
    ("polars", "parquet"): _draw_options(group_fraction=_GROUP_FRACTIONS, compression=_CODECS),
    ("duckdb", "parquet"): _draw_options(
        group_fraction=_GROUP_FRACTIONS, compression=_CODECS, parquet_version=["v2"]
    ),
    ("pyarrow", "csv"): _draw_options(delimiter=["\t", ";"]),
    ("pandas", "csv"): _draw_options(
        delimiter=["\t", ";", "|"], index=[False], gzip=[True], quoting=[csv.QUOTE_ALL]
    ),
    ("polars", "csv"): _draw_options(delimiter=["\t", ";"], include_bom=[True], line_terminator=["\r\n"]),
    ("duckdb", "csv"): _draw_options(delimiter=["\t", "|"]),
    ("spreadsheet", "csv"): _draw_options(
        decimal=[","],
        thousands=[True],
        currency=["$", "€"],
        date_format=["%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%Y/%m/%d"],
        title=["Sales report", "# exported\n# by a tool"],
        totals=[True],
        empty_rows=[True],
        repeated_header=[True],
        padding=[True],
        missing=["NA", "?", "#N/A"],
        encoding=["utf-8-sig", "utf-16"],
    ),
    ("sklearn", "libsvm"): _draw_options(zero_based=[False]),
}


@st.composite
def draw_writer_spec(draw):
    tool, file_format = draw(st.sampled_from(list(_OPTIONS)))
    options = draw(_OPTIONS[tool, file_format])
    return WriterSpec(tool, file_format, tuple(options.items()), draw(st.sampled_from([1, 1, 1, 3])))


def write_files(table, spec, directory):
    """Write `table` to files in `directory`, and return one reference table for each."""
    bounds = np.unique(np.linspace(0, len(table), spec.file_count + 1).astype(int))
    write = {"parquet": _write_parquet, "csv": _write_csv, "libsvm": _write_libsvm}[spec.format]
    write = _write_spreadsheet if spec.tool == "spreadsheet" else write
    return [
        write(table[start:stop], spec.tool, dict(spec.options), directory / f"part-{index}.{spec.format}")
        for index, (start, stop) in enumerate(pairwise(bounds))
    ]


def _write_parquet(table, tool, options, path):
    if "group_fraction" in options:
        options["row_group_size"] = max(1, int(options.pop("group_fraction") * len(table)))
    if options.pop("delta", False):
        texts = [field.name for field in table.schema if pa.types.is_large_string(field.type)]
        options |= {"use_dictionary": False, "column_encoding": dict.fromkeys(texts, "DELTA_BYTE_ARRAY")}
    if tool == "pyarrow":
        pq.write_table(table, path, **options)
    elif tool == "pandas":
        table.to_pandas().to_parquet(path, **options)
    elif tool == "polars":
        polars.from_arrow(table).write_parquet(path, **options)
    else:
        _copy_with_duckdb(table, path, {"format": "parquet", **options})
    return pq.read_table(path, columns=table.column_names)


def _copy_with_duckdb(table, path, options):
    settings = ", ".join(f"{name} '{value}'" for name, value in options.items())
    with duckdb.connect() as connection:
        connection.register("source", table)
        connection.execute(f"COPY source TO '{path}' ({settings})")


def _write_csv(table, tool, options, path):
    delimiter = options.pop("delimiter", ",")
    path = path.with_suffix(".csv.gz") if options.pop("gzip", False) else path
    if tool == "pyarrow":
        pa.csv.write_csv(table, path, pa.csv.WriteOptions(delimiter=delimiter))
    elif tool == "pandas":
        table.to_pandas().to_csv(path, sep=delimiter, **options)
    elif tool == "polars":
        polars.from_arrow(table).write_csv(path, separator=delimiter, **options)
    else:
        _copy_with_duckdb(table, path, {"format": "csv", "delimiter": delimiter})
    # pandas writes integers with nulls as floats.
    types = {
        field.name: pa.float64() if field.name.rpartition("_")[0] in NUMBER_TYPES else field.type
        for field in table.schema
    }
    types = {name: pa.time64("ns") if pa.types.is_time(item) else item for name, item in types.items()}
    return pa.csv.read_csv(
        path,
        pa.csv.ReadOptions(block_size=64 << 20),
        pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pa.csv.ConvertOptions(
            column_types=types, include_columns=table.column_names, strings_can_be_null=True
        ),
    )


def _write_spreadsheet(table, tool, options, path):
    """Write cells as a spreadsheet displays them. The reference is the table itself."""
    has_comma = "decimal" in options

    def format_cell(name, value):
        is_text = name.rpartition("_")[0].endswith(("text", "texts"))
        if value is None:
            return "" if is_text else options.get("missing", "")
        if name.startswith("date"):
            return value.strftime(options.get("date_format", "%Y-%m-%d"))
        if name.startswith("money"):
            text = options.get("currency", "") + format(value, ",.2f" if "thousands" in options else ".2f")
        elif name.startswith(("float", "decimal")) or name == "y":
            text = str(value)
        else:
            return f" {value} " if is_text and "padding" in options else str(value)
        return text.translate(str.maketrans(".,", ",.")) if has_comma else text

    names = table.column_names
    rows = [
        list(map(format_cell, names, row, strict=True))
        for row in zip(*table.to_pydict().values(), strict=True)
    ]
    if "repeated_header" in options:
        rows.insert(len(rows) // 2 + 1, names)
    if "totals" in options and len(table) > 12:
        total = float(np.sum(table["y"].to_numpy()))
        rows.append(["Total", *(format_cell(name, total if name == "y" else None) for name in names[1:])])
    text = io.StringIO()
    if "title" in options:
        text.write(options["title"] + "\n")
    csv.writer(text, delimiter=";" if has_comma else ",").writerows([names, *rows])
    text.write("\r\n\r\n" * ("empty_rows" in options))
    path.write_bytes(text.getvalue().encode(options.get("encoding", "utf-8")))
    return table


def _write_libsvm(table, tool, options, path):
    features = table.drop_columns([name for name in ("y", "qid", "row") if name in table.column_names])
    matrix = np.nan_to_num(np.column_stack([column.to_numpy().astype(float) for column in features.columns]))
    queries = np.array(table["qid"]).copy() if "qid" in table.column_names else None
    dump_svmlight_file(
        scipy.sparse.csr_array(matrix), table["y"].to_numpy().copy(), str(path), query_id=queries, **options
    )
    values, labels = load_svmlight_file(str(path), zero_based=True, n_features=matrix.shape[1] + 1)
    columns = {
        f"f{index}": np.where(column == 0, np.nan, column) for index, column in enumerate(values.toarray().T)
    }
    return pa.table({**columns, "y": labels})
