"""One base kernel for each fused profile."""

from functools import partial

from oracle import PROFILES

import torch_invariant as ti

FUSED_BASES = {
    **PROFILES,
    "any nu": partial(ti.GeneralMaternKernel, 2.0),
    "relu ntk": partial(ti.ntk.NTKKernel, 3, "leaky_relu", negative_slope=0.2),
    "erf nngp": partial(ti.ntk.NNGPKernel, 2, "erf"),
    "gelu ntk": partial(ti.ntk.NTKKernel, 2, "gelu"),
}
