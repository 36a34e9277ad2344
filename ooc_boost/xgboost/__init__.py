"""XGBoost's Python interface on ooc_boost: `from ooc_boost import xgboost as xgb`."""

from typing import NoReturn

from ooc_boost import __version__ as _package_version
from ooc_boost.errors import OocBoostError as XGBoostError
from ooc_boost.xgboost import callback
from ooc_boost.xgboost.booster import Booster
from ooc_boost.xgboost.config import config_context, get_config, set_config
from ooc_boost.xgboost.cross_validation import cv
from ooc_boost.xgboost.iterators import DataIter
from ooc_boost.xgboost.matrices import DMatrix, ExtMemQuantileDMatrix, QuantileDMatrix
from ooc_boost.xgboost.plotting import plot_importance
from ooc_boost.xgboost.training import train

# scikit-learn is optional.
lazy from ooc_boost.xgboost.sklearn import XGBClassifier, XGBModel, XGBRanker, XGBRegressor

__version__ = f"3.5.1+ooc.boost.{_package_version}"  # the version of XGBoost whose interface this is
__all__ = [
    "Booster",
    "DMatrix",
    "DataIter",
    "ExtMemQuantileDMatrix",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRanker",
    "XGBRegressor",
    "XGBoostError",
    "callback",
    "config_context",
    "cv",
    "get_config",
    "plot_importance",
    "set_config",
    "train",
]

_ALTERNATIVES = {
    **dict.fromkeys(("plot_tree", "to_graphviz"), "Print booster.to_model().tree(index) instead."),
    **dict.fromkeys(
        ("XGBRFClassifier", "XGBRFRegressor"), "Use XGBClassifier or XGBRegressor with num_parallel_tree."
    ),
    **dict.fromkeys(
        ("dask", "spark", "collective", "RabitTracker"),
        "For several machines, use ooc_boost.train(mpi=True).",
    ),
    "interpret": "Use booster.predict(pred_contribs=True), or load the saved model in XGBoost.",
    "build_info": "There is no compiled library to describe.",
}


def __getattr__(name: str) -> NoReturn:
    if name in _ALTERNATIVES:
        raise AttributeError(f"ooc_boost.xgboost does not support {name}. {_ALTERNATIVES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
