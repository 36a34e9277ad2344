"""Atomic writes, locks, permissions, scratch files, and the checksummed container format."""
