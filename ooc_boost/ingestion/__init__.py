"""Ingesting sources into a store, and appending to, syncing, describing, resharding and cleaning a store."""

from ooc_boost.ingestion.appending import resolve_input_options
from ooc_boost.ingestion.fingerprints import find_changed_sources, find_stale_reason
from ooc_boost.ingestion.reuse import get_default_store_path, ingest, open_fresh_store
from ooc_boost.ingestion.syncing import SyncOptions

__all__ = [
    "SyncOptions",
    "find_changed_sources",
    "find_stale_reason",
    "get_default_store_path",
    "ingest",
    "open_fresh_store",
    "resolve_input_options",
]
