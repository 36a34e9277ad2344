"""Formatting a shard layout as a TOML file for `--config`."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from ooc_boost.params.values import Shard

HEADING = "# A shard layout from `ooc-boost tune-shards`."


def format_layout_toml(shards: Sequence[Shard]) -> str:
    lines = [f"{HEADING} Give it to ingest, train or reshard with --config."]
    for shard in shards:
        fields = {**asdict(shard), "path": str(shard.path)}
        lines += ["", "[[shard]]"]
        for key, value in fields.items():
            if value is not None:
                comment = "  # bytes per second" if key == "read_limit" else ""
                lines.append(f"{key} = {_format_value(value)}{comment}")
    return "\n".join(lines) + "\n"


def _format_value(value: object) -> str:
    """Return a TOML number or string. The syntax is JSON's, except that DEL must be escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
