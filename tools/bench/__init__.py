"""Benchmarks beside XGBoost and LightGBM on generated data. Run `python -m tools.bench --help`."""
