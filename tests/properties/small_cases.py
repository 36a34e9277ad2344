"""Generated cases on small tables, with thresholds so low that they reach the spill and fallback paths."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from hypothesis import strategies as st

from ooc_boost.cli.main import main
from ooc_boost.params.thresholds import override_thresholds
from tests.properties.cases import CommandResult, check_case, draw_case
from tests.properties.tables import SMALL

# The reference run shares these, because they move the block boundaries.
_BLOCK_THRESHOLDS = {"block_entries": [2000, 20_000], "block_dictionary_bytes": [3000, 100_000]}
_OTHER_THRESHOLDS = {
    "batch_rows": [37, 256],
    "batch_entries": [5000],
    "conversion_tile_values": [1, 100],
    "text_chunk_bytes": [3000, 20_000],
    "parquet_batch_bytes": [20_000, 300_000],
    "parquet_reader_bytes": [0, 200_000],
    "parquet_page_scan_bytes": [0],
    "group_run_size": [8],
    "validation_page_rows": [50],
    "spool_bytes": [0],
    "max_unpooled_percent": [0, 10],
    "min_listed_cells": [0],
    "category_count_bytes": [20_000],
    "optional_training_bytes": [0, 30_000, 600_000],
}


def _draw_thresholds(choices):
    return st.fixed_dictionaries(
        {}, optional={name: st.sampled_from(values) for name, values in choices.items()}
    )


small_cases = st.tuples(
    draw_case(SMALL, block_rows=[65_536, 64, 300], memory_limits=[100, 440, 512, 700, 2048]),
    _draw_thresholds(_BLOCK_THRESHOLDS),
    _draw_thresholds(_OTHER_THRESHOLDS),
)


def check_small_case(case, block_thresholds, other_thresholds):
    def run_command(argv):
        with (
            override_thresholds(**other_thresholds),
            redirect_stdout(io.StringIO()) as output,
            redirect_stderr(io.StringIO()) as errors,
        ):
            return CommandResult(main(argv), output.getvalue(), errors.getvalue())

    with tempfile.TemporaryDirectory() as directory, override_thresholds(**block_thresholds):
        return check_case(case, Path(directory), run_command)
