"""GPyTorch kernels: they check their input and return operators."""

from .exact import ExactKernel
from .invariant import InvariantKernel, ResidualKernel
from .matern import GeneralMaternKernel
from .tying import tie_lengthscales

__all__ = ["ExactKernel", "GeneralMaternKernel", "InvariantKernel", "ResidualKernel", "tie_lengthscales"]
