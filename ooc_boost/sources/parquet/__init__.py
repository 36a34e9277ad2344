"""Parquet files, read in batches of bounded decoded size."""
