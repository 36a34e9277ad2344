"""The dimensions that size the buffers of gradient computation."""

from typing import NamedTuple


class GradientShape(NamedTuple):
    """Tree t of a round is output t % n_outputs of model t // n_outputs."""

    n_rows: int  # on all ranks
    max_page_rows: int
    n_models: int
    n_outputs: int
    n_workers: int

    @property
    def n_trees(self) -> int:
        """The number of trees in a round."""
        return self.n_models * self.n_outputs
