"""The in-memory types that all layers exchange: batches, schemas, strings and query groups."""
