"""Measuring disks and codecs, to recommend a shard layout and a codec."""
