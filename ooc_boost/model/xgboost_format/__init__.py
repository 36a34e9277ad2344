"""Reading and writing XGBoost's model format, as JSON or UBJSON."""
