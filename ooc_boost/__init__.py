"""Gradient-boosted trees on data larger than RAM."""

from ooc_boost.errors import OocBoostWarning

# Importing the API loads numba, which would slow down `--help`.
lazy from ooc_boost.api import (
    ContributionSummary,
    CustomMetric,
    CvResult,
    Model,
    Plan,
    Round,
    Rows,
    Store,
    Trial,
    TuneResult,
    bench_codecs,
    cv,
    fold_numbers,
    ingest,
    plan,
    reshard,
    train,
    tune,
    tune_shards,
)

__version__ = "0.1.0"
__all__ = [
    "ContributionSummary",
    "CustomMetric",
    "CvResult",
    "Model",
    "OocBoostWarning",
    "Plan",
    "Round",
    "Rows",
    "Store",
    "Trial",
    "TuneResult",
    "bench_codecs",
    "cv",
    "fold_numbers",
    "ingest",
    "plan",
    "reshard",
    "train",
    "tune",
    "tune_shards",
]
