"""The store: compressed blocks of presorted columns, distributed over shards. See docs/format.md."""
