"""Times the effective dimension of 10,000 points under S4, Matérn-5/2, beside the same estimate by invariantkernels.

The peer sums one triangle, with no gradient, in the best of several chunk sizes.
"""

import resource

import torch
from cases import peer_kernel
from gpytorch.kernels import MaternKernel
from timing import timed

import torch_invariant as ti
from torch_invariant.diagnostics.samples import symmetrized

GROUP, BASE, X = ti.groups.Symmetric(4), MaternKernel(2.5).double(), ti.diagnostics.sample_cube(10_000, 4)


@torch.no_grad()
def by_peer(x, side):
    kernel, runs, sums = (
        peer_kernel(BASE, GROUP),
        symmetrized(x, GROUP, seed=0).split(side),
        torch.zeros(2, dtype=x.dtype),
    )
    for index, rows in enumerate(runs):
        for columns in runs[: index + 1]:
            invariant = kernel.forward(rows, columns)
            squares = torch.stack([invariant, BASE.forward(rows, columns) - invariant]).square()
            sums += 2 * (squares.tril(-1) if columns is rows else squares).sum((1, 2))
    return sums / (len(x) * (len(x) - 1))


result, ours = min(
    (timed(ti.diagnostics.effective_dimension, BASE, GROUP, X) for _ in range(3)), key=lambda run: run[1]
)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
best = min((48, 64, 96, 128, 192, 256), key=lambda side: timed(by_peer, X[:2304], side)[1])
expected, peer = timed(by_peer, X, best)
torch.testing.assert_close([result.invariant, result.residual], expected.tolist())
print(
    f"Ours {ours:.2f} s, whole process {peak:.0f} MB; peer {peer:.2f} s in chunks of {best}; ratio {peer / ours:.1f}×"
)
