"""Checks of settings that are valid alone, and not together."""

from ooc_boost.errors import InputError
from ooc_boost.params.groups import TrainParams


def validate_resampling(params: TrainParams) -> None:
    """Raise InputError if `resample_interval` or `full_rounds` is set, and there is no suitable sample."""
    if params.full_rounds and params.subsample == 1:
        raise InputError("--full-rounds needs --subsample: without it, every round uses all rows.")
    if params.resample_interval == 1:
        return
    if params.subsample == 1:
        raise InputError(
            "--resample-interval needs a sample. Add --subsample 0.25 and --sampling-method gradient_based."
        )
    if params.num_parallel_tree > 1:
        raise InputError(
            "--resample-interval does not work with --num-parallel-tree, whose trees need separate samples."
        )
    if params.tree_method != "hist":
        raise InputError(
            f"--resample-interval needs --tree-method hist: {params.tree_method} always reads all rows."
        )
