"""Neural tangent kernels, and the networks whose training they describe."""

from .dynamics import Dynamics
from .empirical import EmpiricalNTKKernel
from .infinite import NNGPKernel, NTKKernel
from .networks import Symmetrized

__all__ = ["Dynamics", "EmpiricalNTKKernel", "NNGPKernel", "NTKKernel", "Symmetrized"]
