"""Bayesian optimisation with symmetry, in BoTorch."""

try:
    import botorch  # noqa: F401
except ImportError as error:
    raise ImportError("This needs BoTorch. Install it with: pip install botorch") from error

from . import paths  # noqa: F401  # tells BoTorch how to sample from our kernels
from .batches import optimize_batch
from .model import InvariantSingleTaskGP

__all__ = ["InvariantSingleTaskGP", "optimize_batch"]
