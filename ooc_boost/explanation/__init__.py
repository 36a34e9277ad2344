"""SHAP values of a model's predictions: their computation, output columns, summaries and plots."""
