"""Terms a second in the fused loops, beside the multiply-adds a second of a large matrix product.

Each is the best of 30 runs, since a noisy neighbour would lower the limit.
"""

import torch
from gpytorch.kernels import MaternKernel, RBFKernel
from timing import timed

import torch_invariant as ti
from torch_invariant.groups import Symmetric

POINTS = 1024
# Generated, so that no closed form stands in for the sum.
GROUP = ti.groups.from_permutations(Symmetric(5).on(5).generators)


def fastest(call, *arguments):
    return min(timed(call, *arguments)[1] for _ in range(30))


print("| base | terms a second | multiply-adds a second | a term, in multiply-adds |\n|---|---|---|---|")
for dtype in (torch.float64, torch.float32):
    square, x = torch.rand(2000, 2000, dtype=dtype), torch.rand(POINTS, 5, dtype=dtype)
    limit = len(square) ** 3 / fastest(torch.mm, square, square)
    for name, base in (("RBF", RBFKernel()), ("Matérn-5/2", MaternKernel(2.5))):
        kernel = ti.InvariantKernel(base, GROUP).to(dtype)
        rate = GROUP.order * POINTS * (POINTS + 1) / 2 / fastest(lambda kernel, x: kernel(x).to_dense(), kernel, x)
        label = f"{name}, {str(dtype).removeprefix('torch.')}"
        print(f"| {label} | {rate / 1e9:.2f}·10⁹ | {limit / 1e9:.0f}·10⁹ | {limit / rate:.0f} |")
