"""What `inspect` shows of a store."""

import contextlib
from datetime import datetime, timedelta
from typing import Any

from ooc_boost.cli.tables import format_table
from ooc_boost.model.ensemble import format_label
from ooc_boost.runtime.memory import format_size

_MAX_LABELS_SHOWN = 20
_MAX_NAME_LENGTH = 20
_BAR_WIDTH = 30
_EPOCH = datetime(1970, 1, 1)


def format_store_report(fields: dict[str, Any]) -> str:
    """`fields` are those of `Store.describe`."""
    parts = [
        _format_overview(fields),
        _format_columns(fields),
        _format_labels(fields["label"], fields["rows"]),
        _format_shards(fields),
    ]
    if pages := [
        [entry["folder"], entry["last_used"], format_size(entry["bytes"])] for entry in fields["pages"]
    ]:
        parts.append(format_table([["derived pages", "last used", "size"], *pages], left_column_count=2))
    return "\n\n".join(parts)


def _format_overview(fields: dict[str, Any]) -> str:
    overview = {
        "rows": f"{fields['rows']:,}",
        "features": f"{fields['n_columns']:,}, with {fields['entries']:,} values present",
        "blocks": f"{fields['blocks']:,}, {format_size(fields['bytes'])} with the codec {fields['codec']}",
        "source files": f"{fields['source_files']:,}",
        **{role: fields[role] for role in ("weight", "group", "offset") if fields[role]},
    }
    if fields["dropped_rows"]:
        overview["rows"] += f", without {fields['dropped_rows']:,} unlabelled ones"
    if versions := fields["table_versions"]:
        overview["tables"] = ", ".join(f"{path} at version {version}" for path, version in versions.items())
    if fields["changed_sources"]:
        overview["source files"] += f", {len(fields['changed_sources']):,} changed or gone"
    if changes := fields["kept_bins"]:
        overview["bins"] = (
            f"from before {changes['added']:,} rows were added and {changes['dropped']:,} dropped"
        )
    if fields["absent"] == "zero":
        overview["absent"] = "zero"
    if fields["unpublished_bytes"]:
        overview["unfinished"] = f"{format_size(fields['unpublished_bytes'])} from an interrupted command"
    return format_table(list(overview.items()), left_column_count=2)


def _format_columns(fields: dict[str, Any]) -> str:
    rows = [
        [
            column["name"],
            column["type"],
            _format_value_range(column),
            _format_fraction(column["missing"]),
            format_size(column["bytes"]),
        ]
        for column in fields["columns"]
    ]
    text = format_table([["column", "type", "values", "missing", "on disk"], *rows], left_column_count=3)
    if omitted_count := fields["n_columns"] - len(rows):
        text += f"\n... and {omitted_count:,} more columns. --columns N shows more."
    return text


def _format_fraction(fraction: float) -> str:
    """Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    return "<0.1%" if fraction < 0.001 else ">99.9%" if fraction > 0.999 else f"{fraction:.1%}"


def _format_value_range(column: dict[str, Any]) -> str:
    if column["missing"] == 1:
        return "none"
    if column["type"] != "category":
        return " to ".join(
            dict.fromkeys(_format_value(column[end], column["type"]) for end in ("min", "max"))
        )
    names = [
        repr(f"{name[:_MAX_NAME_LENGTH]}..." if len(name) > _MAX_NAME_LENGTH else name)
        for name in column["most_frequent"]
    ]
    if column["categories"] > len(names):
        names.append("...")
    return f"{column['categories']:,}: {', '.join(names)}"


def _format_value(value: float, kind: str = "number") -> str:
    with contextlib.suppress(OverflowError):
        if kind == "date":
            return str((_EPOCH + timedelta(days=value)).date())
        if kind == "timestamp":
            return (_EPOCH + timedelta(seconds=value)).isoformat(" ", "seconds")
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def _format_labels(label: dict[str, Any], row_count: int) -> str:
    head = f"label {label['name']!r}, {label['type']}"
    if label["type"] == "number":
        head += f", {_format_value(label['min'])} to {_format_value(label['max'])}, mean {label['mean']:.6g}"
    if (histogram := label["histogram"]) is not None:
        edges = [f"{edge:.4g}" for edge in histogram["edges"]]
        counts = [
            (f"{edges[index]} to {edges[index + 1]}", rows) for index, rows in enumerate(histogram["rows"])
        ]
    elif label["counts"] is None:
        return f"{head}, with too many values to be classes"
    else:
        convert_label = bool if label["type"] == "boolean" else lambda value: value
        counts = [(format_label(convert_label(entry["label"])), entry["rows"]) for entry in label["counts"]]
    if len(counts) > _MAX_LABELS_SHOWN:
        counts.sort(key=lambda entry: -entry[1])
        rest = counts[_MAX_LABELS_SHOWN - 1 :]
        counts[_MAX_LABELS_SHOWN - 1 :] = [(f"{len(rest)} others", sum(rows for _, rows in rest))]
    bars = ["#" * round(_BAR_WIDTH * rows / row_count) for _, rows in counts]
    lines = format_table(
        [[name, f"{rows:,}", _format_fraction(rows / row_count)] for name, rows in counts]
    ).split("\n")
    return "\n".join([head, *(f"  {line}  {bar}".rstrip() for line, bar in zip(lines, bars, strict=True))])


def _format_shards(fields: dict[str, Any]) -> str:
    rows = [
        [
            entry["path"],
            f"{entry['weight']:g}",
            f"{entry['files']:,}",
            f"{entry['blocks']:,}",
            format_size(entry["bytes"]),
        ]
        for entry in fields["shards"]
    ]
    return format_table([["shard", "weight", "files", "blocks", "size"], *rows])
