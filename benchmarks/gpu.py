"""Times training steps, products with a vector and whole fits on a GPU, and checks their numbers.

Usage: python benchmarks/gpu.py [--toy] [steps | products | fits ...]. With --toy it runs tiny cases on the CPU.
"""

import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from statistics import median
from unittest import mock

import numpy as np
import torch
from cases import ETHANOL, Case, S
from gpytorch.kernels import MaternKernel, RBFKernel
from timing import seconds, timed

import torch_invariant as ti
from torch_invariant.averaging.fused.average import FusedAverage
from torch_invariant.averaging.gpu.average import GpuAverage

TOY = "--toy" in sys.argv
DEVICE = "cpu" if TOY else "cuda"
BUDGET = 0.001 if TOY else 0.15
ROUNDS = 3
PRECISIONS = {"float64": torch.float64, "float32": torch.float32}
STEPS = {
    "S5": Case(S(5), 2000),
    "S6": Case(S(6), 1000),
    "S4": Case(S(4), 4000),
    "S5, RBF": Case(S(5), 2000, RBFKernel),
    "S4, untied ARD": Case(S(4), 600, partial(MaternKernel, 2.5, ard_num_dims=4), commutes=False),
    "ethanol": Case(ETHANOL, 4000),
    "S5, few points": Case(S(5), 100),
}
TARGETS = {
    "smooth": lambda X: np.sin(4 * X).sum(axis=1),
    "kinked": lambda X: np.sin(12 * X.max(axis=1)) * np.cos(15 * X.min(axis=1)) + abs(X - 0.5).sum(axis=1),
}


def size(rows):
    return max(4, rows // 400) if TOY else rows


def finished(call):
    """The same call, which returns only once the device has done its work."""
    return lambda: call().cpu()


def on_tiles(call):
    def without_loops():
        with mock.patch.object(FusedAverage if TOY else GpuAverage, "has_loops", return_value=False):
            return call()

    return without_loops


def as_large_as_the_peer_holds(case):
    while True:
        try:
            case.peer()()
            return case
        except torch.OutOfMemoryError:
            case = replace(case, n=case.n * 4 // 5)
        torch.cuda.empty_cache()


def steps():
    print("| training step | points | ours, ms | our tiles, ms | peer, ms | peer over ours | no symmetry, ms |")
    print("|---|---|---|---|---|---|---|")
    for name, case in STEPS.items():
        for precision, dtype in PRECISIONS.items():
            sized = as_large_as_the_peer_holds(replace(case, n=size(case.n), device=DEVICE, dtype=dtype))
            calls = list(map(finished, [sized.ours(), on_tiles(sized.ours()), sized.peer(), sized.plain()]))
            found, *others, _ = (call() for call in calls)  # also compiles and warms up
            for expected in others:
                tolerance = 1e-6 if dtype == torch.float64 else 1e-2
                torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance / 10)
            # Taking turns spreads the machine's noise over all four.
            rounds = [[seconds(call, BUDGET) for call in calls] for _ in range(ROUNDS)]
            ours, tiles, peer, plain = (1e3 * median(times) for times in zip(*rounds, strict=True))
            cells = f"{ours:.1f} | {tiles:,.1f} | {peer:,.1f} | {peer / ours:.1f}× | {plain:.1f}"
            print(f"| {name}, {precision} | {sized.n:,} | {cells} |", flush=True)
            torch.cuda.empty_cache()


@torch.no_grad()
def products():
    """The tiles get a tenth of the points, which is a hundredth of the work."""
    print(f"| product with a vector, S4, {size(100_000):,} points | ours, s | terms a second | our tiles, scaled, s |")
    print("|---|---|---|---|")
    for name, base in {"Matérn-5/2": MaternKernel, "RBF": RBFKernel}.items():
        for precision, dtype in PRECISIONS.items():
            x, vector = Case(S(4), size(100_000), device=DEVICE, dtype=dtype).data()
            kernel = ti.InvariantKernel(base(), S(4)).to(x)

            def product(rows, x=x, vector=vector, kernel=kernel):
                return (kernel(x[:rows]) @ vector[:rows]).cpu()

            whole, tenth = partial(product, len(x)), on_tiles(partial(product, len(x) // 10))
            expected = on_tiles(kernel(x[-20:], x).to_dense)() @ vector
            tolerance = 1e-10 if dtype == torch.float64 else 1e-4
            torch.testing.assert_close(whole()[-20:], expected.cpu(), rtol=tolerance, atol=0)
            tenth()
            ours, tiles = seconds(whole, 4 * BUDGET), 100 * seconds(tenth, BUDGET)
            rate = 24 * len(x) ** 2 / 2 / ours
            print(f"| {name}, {precision} | {ours:.2f} | {rate / 1e9:,.0f}·10⁹ | {tiles:.0f} |", flush=True)


def fits():
    print("| default `GPRegressor`, S4 | rows | whole fit, s | solver | residual | test RMSE | peak, GB |")
    print("|---|---|---|---|---|---|---|")
    random = np.random.default_rng(0)
    X, new = random.random((size(100_000), 4)), random.random((1000, 4))
    model = ti.GPRegressor(S(4), device=DEVICE)
    model.fit(X[:50], X[:50].sum(axis=1))  # compiles
    for name, noise, rows in [("smooth", 0.1, 3000), ("smooth", 0.1, 100_000), ("kinked", 0.01, 100_000)]:
        x = X[: size(rows)]
        y = TARGETS[name](x) + noise * random.standard_normal(len(x))
        if not TOY:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        _, elapsed = timed(lambda x=x, y=y: model.fit(x, y).predict(new[:1]))
        error = np.sqrt(np.mean((model.predict(new) - TARGETS[name](new)) ** 2))
        solve, peak = model.solve_result_, torch.cuda.max_memory_allocated() / 1e9
        how = f"{solve.iterations} steps of CG | {solve.residual:.0e}" if solve.method == "cg" else "Cholesky | –"
        print(f"| {name}, noise {noise} | {len(x):,} | {elapsed:.1f} | {how} | {error:.4f} | {peak:.1f} |", flush=True)


if not TOY and not torch.cuda.is_available():
    sys.exit("torch finds no GPU. With --toy this runs tiny cases on the CPU.")
if not TOY:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "gpytorch"))
    print(f"{torch.cuda.get_device_name()}, with {versions}.\n")
TABLES = {table.__name__: table for table in (steps, products, fits)}
for chosen in [name for name in TABLES if name in sys.argv] or TABLES:
    TABLES[chosen]()
    print()
