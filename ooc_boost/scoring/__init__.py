"""Applying a model to data: prediction in memory, prediction to a file, and evaluation."""

lazy from ooc_boost.scoring.evaluation import Evaluation, evaluate_batches
lazy from ooc_boost.scoring.labels import encode_labels
lazy from ooc_boost.scoring.predict_file import predict_to_file
lazy from ooc_boost.scoring.scorer import Scorer, create_objective

__all__ = ["Evaluation", "Scorer", "create_objective", "encode_labels", "evaluate_batches", "predict_to_file"]
