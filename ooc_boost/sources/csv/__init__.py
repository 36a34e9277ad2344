"""Delimited text files: CSV, TSV and columns aligned by spaces."""
