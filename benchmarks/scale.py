"""Large problems. Each case runs in a process of its own, so that its peak memory is its own.

Usage: python benchmarks/scale.py [grid | exact | keops | nystrom | predict]. The case keops needs pykeops 2.3 and g++.
"""

import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from cases import peer_kernel
from gpytorch.kernels import MaternKernel, RBFKernel
from timing import seconds, timed

import torch_invariant as ti
from torch_invariant.groups import Symmetric
from torch_invariant.linalg.cholesky import gram_of

sys.path.append(str(Path(__file__).parents[1] / "examples"))


def data(rows, width):
    random = np.random.default_rng(0)
    X = random.random((rows, width))
    return X, np.sin(4 * X).sum(axis=1) + 0.1 * random.standard_normal(rows)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def grid():
    from real_data import grid_stability

    X, y = (table.to_numpy() for table in grid_stability())
    model, results = ti.GPRegressor(Symmetric([[1, 5, 9], [2, 6, 10], [3, 7, 11]])), []
    for solver in ("cholesky", "cg"):
        _, fitting = timed(lambda solver=solver: model.set_params(solver=solver).fit(X[:8000], y[:8000]))
        (mean, std), predicting = timed(lambda: model.predict(X[-500:], return_std=True))
        results.append((mean, std**2 - model.model_.likelihood.noise.item()))
        print(f"{model.solve_result_}: fit {fitting:.0f} s, 500 means and variances {predicting:.1f} s")
    (mean, variance), (found_mean, found_variance) = results
    print(f"means within {abs(found_mean - mean).max() / y.std():.0e} of the spread, ", end="")
    print(f"variances without the noise within {abs(found_variance / variance - 1).max():.0e}")


def exact():
    model, elapsed = timed(lambda: ti.GPRegressor(Symmetric(3)).fit(*data(50_000, 3)))
    print(f"50,000 points, order 6: {model.solve_result_}, {elapsed:.0f} s, {peak():.1f} GB")


@torch.no_grad()
def keops():
    from pykeops.torch import LazyTensor

    for dtype in (torch.float64, torch.float32):
        x, vector = (torch.tensor(values, dtype=dtype) for values in data(20_000, 4))
        kernel = ti.InvariantKernel(RBFKernel().to(dtype), Symmetric(4))

        def peer(x=x, vector=vector, kernel=kernel):
            scaled = x / (2**0.5 * kernel.base_kernel.lengthscale)
            images = LazyTensor(Symmetric(4).orbit(scaled).reshape(1, -1, 4).contiguous())
            return ((-LazyTensor(scaled[:, None]).sqdist(images)).exp() @ vector.repeat(24)[:, None])[:, 0] / 24

        peer(x[:10], vector[:10])  # compiles
        (expected, theirs), found = timed(peer), kernel(x) @ vector
        torch.testing.assert_close(found, expected, rtol=1e-2 if dtype == torch.float32 else 1e-10, atol=0)
        ours = seconds(lambda x=x, vector=vector, kernel=kernel: kernel(x) @ vector)
        print(f"{dtype}: ours {ours:.1f} s, KeOps {theirs:.1f} s, ratio {theirs / ours:.1f}×")


@torch.no_grad()
def nystrom():
    X, y = data(1_000_000, 4)
    model = ti.KernelRidge(Symmetric(4), MaternKernel(2.5), alpha=0.01, solver="nystrom")
    model.fit(X[:200], y[:200])  # compiles
    whole, tenth = (timed(lambda n=n: model.fit(X[:n], y[:n]))[1] for n in (1_000_000, 100_000))
    print(
        f"{len(model.model_.centers):,} centres: 1,000,000 rows {whole:.0f} s, {peak():.1f} GB; a tenth {tenth:.1f} s"
    )

    # The peer gets our centres and their factor for nothing, and our product of one triangle.
    kernel, centers = peer_kernel(MaternKernel(2.5).double(), Symmetric(4)), model.model_.centers

    def by_peer(rows, side):
        gram, moments = 0.01 * torch.eye(len(centers)).double(), 0
        for x, targets in zip(*(torch.tensor(v[:rows]).split(4096) for v in (X, y - y[:rows].mean())), strict=True):
            strips = [torch.cat([kernel.forward(a, b) for b in centers.split(side)], 1) for a in x.split(side)]
            features = torch.linalg.solve_triangular(model.model_.prior_factor, torch.cat(strips).T, upper=False)
            gram, moments = gram.add_(gram_of(features.T)), moments + features @ targets
        return torch.linalg.solve_triangular(
            model.model_.prior_factor.T, torch.linalg.solve(gram, moments)[:, None], upper=True
        )

    best = min((64, 96, 128, 192), key=lambda side: timed(lambda: by_peer(2304, side))[1])
    weights, theirs = timed(lambda: by_peer(100_000, best))
    predicted = kernel.forward(torch.tensor(X[:50]), centers) @ weights[:, 0] + model.intercept_
    np.testing.assert_allclose(predicted, model.predict(X[:50]), atol=1e-5)
    print(f"invariantkernels on a tenth {theirs:.0f} s: {theirs / tenth:.1f}× there, {10 * theirs / whole:.1f}× on all")


def predict():
    (X, y), peaks = data(1_000_000, 4), []
    model = ti.GPRegressor(Symmetric(4)).fit(X[:500], y[:500])
    for rows in (50_000, 1_000_000):
        peaks.append((timed(lambda rows=rows: model.predict(X[:rows], return_std=True))[1], peak()))
    print(
        f"1,000,000 means and variances: {peaks[1][0]:.0f} s, {1e3 * (peaks[1][1] - peaks[0][1]):.0f} MB above 50,000"
    )


CASES = {case.__name__: case for case in (grid, exact, keops, nystrom, predict)}
if len(sys.argv) > 1:
    CASES[sys.argv[1]]()
else:
    for name in CASES:
        subprocess.run([sys.executable, __file__, name], check=True)
