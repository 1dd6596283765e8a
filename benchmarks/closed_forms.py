"""Times Gram matrices over huge groups, beside invariantkernels and beside our own sum over the elements."""

from unittest import mock

import torch
from cases import peer_kernel
from gpytorch.kernels import MaternKernel, RBFKernel
from timing import seconds

import torch_invariant as ti
from torch_invariant.averaging import methods
from torch_invariant.diagnostics import sample_cube
from torch_invariant.groups import Symmetric, Translations

torch.set_grad_enabled(False)


def gram(kernel, x):
    kernel(x[:70]).to_dense()  # compiles
    return seconds(lambda: kernel(x).to_dense(), 2)


def peer_gram(base, group, x, sides):
    """The peer at its best: one triangle, in the best size of chunk."""
    kernel = peer_kernel(base, group)

    def in_chunks(side):
        runs = x.split(side)
        return [kernel.forward(rows, columns) for index, rows in enumerate(runs) for columns in runs[: index + 1]]

    torch.testing.assert_close(in_chunks(sides[-1])[0], ti.InvariantKernel(base, group)(x[: sides[-1]]).to_dense())
    return min(seconds(lambda side=side: in_chunks(side)) for side in sides)


for name, base in (("RBF", RBFKernel().double()), ("Matérn-5/2", MaternKernel().double())):
    ours = gram(ti.InvariantKernel(base, Symmetric(8)), sample_cube(500, 8)) / 500**2
    peer = peer_gram(base, Symmetric(8), sample_cube(64, 8), (4, 8, 16)) / 64**2
    print(
        f"- S8, {name}, for each entry: ours {ours * 1e6:.3f} µs, peer {peer * 1e6:.0f} µs, ratio {peer / ours:,.0f}×"
    )

base = RBFKernel().double()
ours = gram(ti.InvariantKernel(base, Symmetric(12)), sample_cube(300, 12))
peer = peer_gram(base, Symmetric(6), sample_cube(400, 6), (16, 32, 64))
print(f"- Ours on S12 and 300 points {ours:.3f} s, peer on S6 and 400 points {peer:.3f} s")

for name, base in (("RBF", RBFKernel()), ("Matérn-5/2", MaternKernel()), ("NTK", ti.ntk.NTKKernel(3))):
    kernel, x = ti.InvariantKernel(base.double(), Translations((28, 28))), sample_cube(500, 784) / 10
    ours = gram(kernel, x)
    with mock.patch.object(methods, "_METHODS", ()):
        summed = gram(kernel, x)
    print(f"- 784 translations of 500 images, {name}: FFT {ours:.2f} s, our sum {summed:.2f} s, {summed / ours:.1f}×")
