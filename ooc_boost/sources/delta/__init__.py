"""Delta tables: the Parquet files of one version, and what their log adds to them."""
