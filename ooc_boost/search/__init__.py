"""Hyperparameter search: trials on one set of pages, which share their passes."""
