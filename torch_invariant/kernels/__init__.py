"""GPyTorch kernels: they check their input and return operators."""

from .equivariant import EquivariantKernel
from .exact import ExactKernel
from .invariant import InvariantKernel, ResidualKernel
from .matern import GeneralMaternKernel
from .soft import SoftInvariantKernel
from .tying import tie_lengthscales

__all__ = [
    "EquivariantKernel",
    "ExactKernel",
    "GeneralMaternKernel",
    "InvariantKernel",
    "ResidualKernel",
    "SoftInvariantKernel",
    "tie_lengthscales",
]
