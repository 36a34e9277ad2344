"""The command line: parsing and printing. Slow imports are lazy, so that `--help` does not load numba."""
