"""Evaluation metrics, computed over streamed rows in bounded memory."""

from ooc_boost.metrics.base import Metric
from ooc_boost.metrics.custom import CustomMetric
from ooc_boost.metrics.evaluation import estimate_metric_memory, evaluate_metrics
from ooc_boost.metrics.names import parse_metric

__all__ = ["CustomMetric", "Metric", "estimate_metric_memory", "evaluate_metrics", "parse_metric"]
