"""Choosing each feature's bins: statistics, quantile summaries, categories and bundles."""
