"""Pages built from blocks, their cache on disk, and the plan for reading them."""
