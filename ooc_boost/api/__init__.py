"""The public functions and classes, which the command line calls too."""

lazy from ooc_boost.api.models import Model
lazy from ooc_boost.api.planning import Plan, plan
lazy from ooc_boost.api.search import TuneResult, tune
lazy from ooc_boost.api.stores import Store, ingest
lazy from ooc_boost.api.training import CvResult, cv, fold_numbers, train
lazy from ooc_boost.api.tuning import bench_codecs, reshard, tune_shards
lazy from ooc_boost.boosting.trainer import Round
lazy from ooc_boost.errors import OocBoostWarning
lazy from ooc_boost.explanation.summary import ContributionSummary
lazy from ooc_boost.metrics import CustomMetric
lazy from ooc_boost.search.trial import Trial
lazy from ooc_boost.sources import Rows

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
