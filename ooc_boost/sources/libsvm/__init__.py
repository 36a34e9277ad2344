"""LibSVM files and their sidecar files."""
