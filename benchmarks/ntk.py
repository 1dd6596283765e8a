"""Times the depth-3 ReLU NTK beside neural-tangents, and the empirical NTK beside a product of Jacobians.

Usage: python benchmarks/ntk.py <a Python with neural-tangents 0.6.5 and jax 0.4.30>
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import seconds

import torch_invariant as ti

torch.set_grad_enabled(False)
BASE, sample = ti.ntk.NTKKernel(3), ti.diagnostics.sample_gaussian
SHIFTED = ti.InvariantKernel(BASE, ti.groups.Cyclic(32))
CASES = {"plain": (BASE, sample(3000, 64)), "cyclic": (SHIFTED, sample(1000, 32)), "pooled": (SHIFTED, sample(100, 32))}


def jacobian_product(net, x):
    def output(parameters, row):
        return torch.func.functional_call(net, parameters, row)[0]

    jacobians = torch.func.vmap(torch.func.grad(output), (None, 0))(dict(net.named_parameters()), x)
    return sum(part.flatten(1) @ part.flatten(1).T for part in jacobians.values())


net, x = ti.ntk.NTKKernel(2).network(64, 1024), sample(500, 64).float()
empirical = ti.ntk.EmpiricalNTKKernel(net)
values, ours = empirical(x).to_dense(), seconds(lambda: empirical(x).to_dense())
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
torch.testing.assert_close(values, jacobian_product(net, x), rtol=1e-2, atol=0)
peer = seconds(lambda: jacobian_product(net, x))
print(f"empirical: ours {ours:.3f} s, whole process {peak:.0f} MB; Jacobians {peer:.2f} s; ratio {peer / ours:.0f}×")

with tempfile.TemporaryDirectory() as folder:
    for name, (_, x) in CASES.items():
        np.save(Path(folder, name), x)
    subprocess.run([sys.argv[1], Path(__file__).with_name("ntk_peer.py"), folder], check=True)
    for name, (kernel, x) in CASES.items():
        result = np.load(Path(folder, f"{name}.npz"))
        np.testing.assert_allclose(kernel(x).to_dense(), result["values"], rtol=1e-6)
        ours, peer = seconds(lambda kernel=kernel, x=x: kernel(x).to_dense(), 3), result["seconds"]
        print(f"{name}: ours {ours:.4f} s; neural-tangents {peer:.2f} s; ratio {peer / ours:.1f}×")
