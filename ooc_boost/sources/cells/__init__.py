"""The interpretation of text cells as numbers, dates, times, categories and missing values."""
