"""The JSON form of a `TrainingRecord` in a model file."""

from typing import Any

import numpy as np

from ooc_boost.model.training_record import FeatureCounts, TrainingRecord
from ooc_boost.model.xgboost_format.document import Fields, require, to_integers


def encode_record(record: TrainingRecord) -> Fields:
    counts = record.counts
    return {name: value for name, value in vars(record).items() if name != "counts"} | {
        "rows": counts.row_count,
        "feature_ids": counts.ids.tolist(),
        "present_counts": counts.present_counts.tolist(),
        "unmatched_counts": sorted(counts.unmatched_counts.items()),
    }


def decode_record(fields: Fields) -> TrainingRecord:
    """Raises ValueError, TypeError or KeyError if `fields` is invalid."""
    counts = FeatureCounts(
        int(fields["rows"]),
        np.array(fields["feature_ids"], np.uint64),
        to_integers(fields["present_counts"]),
        {int(feature_id): int(count) for feature_id, count in fields["unmatched_counts"]},
    )
    all_counts = [*counts.present_counts.tolist(), *counts.unmatched_counts.values()]
    require(
        counts.ids.shape == counts.present_counts.shape
        and (counts.ids[1:] > counts.ids[:-1]).all()
        and all(0 <= count <= counts.row_count for count in all_counts),
        "its training counts are inconsistent",
    )
    return TrainingRecord(
        version=str(fields["version"]),
        fingerprint=str(fields["fingerprint"]),
        counts=counts,
        initial_rounds=max(0, int(fields["initial_rounds"])),
        early_stopping_rounds=_to_optional_integer(fields["early_stopping_rounds"]),
        folds=_to_optional_integer(fields["folds"]),
        custom_objective=bool(fields["custom_objective"]),
    )


def _to_optional_integer(value: Any) -> int | None:
    return None if value is None else int(value)
