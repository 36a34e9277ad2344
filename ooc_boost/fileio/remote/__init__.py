"""Object storage, through the file systems of pyarrow."""
