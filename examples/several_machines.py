"""
Several machines
================

A Nyström fit in which each rank holds only its own rows.

Run it as: torchrun --nproc-per-node 2 examples/several_machines.py [rows centres]
"""

import sys
import time

import numpy as np
import torch.distributed as distributed
from gpytorch.kernels import MaternKernel

import torch_invariant as ti

ROWS, CENTERS = map(int, sys.argv[1:] or (40_000, 300))
FILES = 8  # stand-ins for data that are stored in pieces


def read(number):
    random = np.random.default_rng(number)
    X = random.random((ROWS // FILES, 4))
    return X, np.sin(4 * X).sum(axis=1) + 0.1 * random.standard_normal(len(X))


distributed.init_process_group("gloo")
own = np.array_split(range(FILES), distributed.get_world_size())[distributed.get_rank()]
X, y = (np.concatenate(parts) for parts in zip(*map(read, own), strict=True))
solver = ti.solvers.Nystrom(CENTERS, distributed=True)
model = ti.KernelRidge(ti.groups.Symmetric(4), MaternKernel(2.5), alpha=0.01, solver=solver)
model.fit(X[:50], y[:50])  # loads the compiled loops, which would blur the time
start = time.perf_counter()
model.fit(X, y)
error = np.std(model.predict(X[:1000]) - np.sin(4 * X[:1000]).sum(axis=1))  # each rank predicts its own rows
print(f"rank {distributed.get_rank()}: {len(X):,} rows in {time.perf_counter() - start:.1f} s, RMSE {error:.4f}")
distributed.destroy_process_group()
