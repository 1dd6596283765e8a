"""Measures the extra peak memory of a training step, each case in a fresh process. Linux only.

Usage: python benchmarks/memory.py
"""

import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from cases import CASES, Case, OwnKernel, S
from gpytorch.kernels import AdditiveKernel, MaternKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel

MEMORY_CASES = CASES | {
    "S4, n = 4,000": Case(S(4), 4000),
    "S9, n = 30": Case(S(9), 30),
    "S2, own kernel, n = 3,000": Case(S(2), 3000, OwnKernel),
    "S5, own kernel, n = 100": Case(S(5), 100, OwnKernel),
    "S2, periodic in 50 columns, n = 1,000": Case(S([range(25), range(25, 50)]), 1000, PeriodicKernel),
    "S3, sum of nine kernels, n = 3,000": Case(
        S(3), 3000, lambda: AdditiveKernel(*(ScaleKernel(k()) for k in 3 * [RBFKernel, RQKernel, MaternKernel]))
    ),
    "S3, normalised, n = 4,000": Case(S(3), 4000, partial(MaternKernel, 2.5), options={"normalize": True}),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def extra_peak(name):
    case = MEMORY_CASES[name]
    replace(case, n=4).ours()()  # loads the compiled loops, which are no part of a step
    step, before = case.ours(), megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    step()
    step()
    return megabytes("VmHWM") - before


if __name__ == "__main__":
    print("| case | extra peak, MB | 8 matrices and 200 MB |\n|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, peak in zip(MEMORY_CASES, pool.map(extra_peak, MEMORY_CASES), strict=True):
            print(f"| {name} | {peak:,.0f} | {64e-6 * MEMORY_CASES[name].n ** 2 + 200:,.0f} |", flush=True)
