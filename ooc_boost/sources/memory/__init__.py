"""Arrays, sparse matrices and Arrow streams."""
