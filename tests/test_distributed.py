"""Two Gloo processes on loopback. Run as a script, this file is one of them."""

import os
import subprocess
import sys

import numpy as np
import torch
from gpytorch.kernels import MaternKernel

import torch_invariant as ti

X = np.random.default_rng(0).random((3000, 3))
Y = np.sin(4 * X).sum(axis=1) + 0.1 * np.random.default_rng(1).standard_normal(len(X))
SHARDS = slice(1100), slice(1100, None)


def predictions(rows, distributed):
    options = {"solver": ti.solvers.Nystrom(200, distributed), "fit_points": 100}
    ridge = ti.KernelRidge(ti.groups.Symmetric(3), MaternKernel(), **options).fit(X[rows], Y[rows])
    gp = ti.GPRegressor(ti.groups.Symmetric(3), **options).fit(X[rows], Y[rows])
    return np.array([ridge.predict(X[:50] + 0.01), *gp.predict(X[:50] + 0.01, return_std=True)])


def test_two_ranks_match_one_and_a_dead_rank_makes_the_other_fail(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank)], cwd=tmp_path, env=environment, stderr=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=300)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        np.testing.assert_allclose(
            np.load(tmp_path / f"{rank}.npy"), predictions(slice(None), False), rtol=0, atol=1e-8
        )
    assert [rank.returncode for rank in ranks] == [1, 9]
    assert "Connection" in errors[0]


if __name__ == "__main__":
    rank = int(sys.argv[1])
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    np.save(f"{rank}.npy", predictions(SHARDS[rank], True))
    torch.distributed.barrier()
    if rank == 1:  # dies in the middle of the next fit
        ti.models.table.Table.runs = lambda *_: os._exit(9)
    predictions(SHARDS[rank], True)
