"""Moving pages from shards to the training threads: files, prefetchers, rings and pinned pages."""
