"""The `approx` method: split candidates from hessian-weighted quantiles, per tree or per node."""
