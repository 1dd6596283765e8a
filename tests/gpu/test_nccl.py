"""Nyström under NCCL. One GPU can hold only one rank, but that rank meets all of NCCL's rules on tensors."""

import numpy as np
import pytest
import torch
from test_distributed import X, Y

import torch_invariant as ti

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def _one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        store = tmp_path_factory.mktemp("nccl") / "store"
        torch.distributed.init_process_group("nccl", f"file://{store}", rank=0, world_size=1)
        yield
        torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("_one_rank")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [ti.KernelRidge, ti.GPRegressor])
def test_a_rank_matches_a_lone_fit(kind, device):
    def predictions(distributed):
        solver = ti.solvers.Nystrom(200, distributed)
        model = kind(ti.groups.Symmetric(3), solver=solver, fit_points=100, device=device).fit(X, Y)
        assert model.model_.centers.device.type == device
        return model.predict(X[:50] + 0.01)

    np.testing.assert_allclose(predictions(distributed=True), predictions(distributed=False), rtol=0, atol=1e-8)
