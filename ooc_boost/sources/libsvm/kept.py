"""The fields of LibSVM rows that `--keep` can copy to a prediction file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy import pyarrow as pa

from ooc_boost.errors import InputError
from ooc_boost.sources.libsvm.parser import Parsed
from ooc_boost.sources.parts import ConvertedRows
lazy from ooc_boost.sources.arrow import from_numpy


def validate_kept_names(names: Sequence[str], path: object) -> None:
    if unknown := [name for name in names if name not in ("qid", "label")]:
        raise InputError(f"{path} is LibSVM, which has no column {unknown[0]!r}. --keep takes qid and label.")


def build_kept_columns(rows: Parsed, names: Sequence[str]) -> Any:
    """Return a RecordBatch of `names`, with nulls where a row has no such field.

    A qid is int64, unless one of `rows` needs uint64.
    """
    signed_qids = rows.qid.view(np.int64)
    is_unsigned = ((signed_qids < 0) & (rows.qid_signs > 0)).any()
    columns = {
        "qid": from_numpy(rows.qid if is_unsigned else signed_qids, rows.has_qid),
        "label": from_numpy(rows.label, ~np.isnan(rows.label)),
    }
    return pa.RecordBatch.from_arrays([columns[name] for name in names], list(names))


def keep_query_numbers(part: ConvertedRows, base_key: int, with_targets: bool) -> ConvertedRows:
    """Return `part` with the number of each row's query in its sidecar file, from 1, as the kept qid."""
    targets = part.batch.targets
    assert targets.group is not None
    numbers = from_numpy((targets.group - np.uint64(base_key)).view(np.int64))
    names = part.kept.schema.names
    columns = [numbers if name == "qid" else part.kept.column(index) for index, name in enumerate(names)]
    batch = part.batch if with_targets else replace(part.batch, targets=replace(targets, group=None))
    return replace(part, batch=batch, kept=pa.RecordBatch.from_arrays(columns, names))
