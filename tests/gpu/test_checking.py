"""A kernel's first use, at which it is compared with the tiles."""

import pytest
import torch
from bases import FUSED_BASES
from gpytorch import kernels as gk
from oracle import TILED_1, assert_close, assert_same_gradients, double_sum, methods, perturbed, points
from torch.utils.checkpoint import checkpoint

import torch_invariant as ti
from torch_invariant.averaging.gpu import average, checking, jobs, launch
from torch_invariant.linalg import kernel_operator

SWAP = ti.groups.Symmetric(2)
pytestmark = pytest.mark.usefixtures("first_use")


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(checking, "_POINTS", 5)
        monkeypatch.setattr(checking, "_MANY_TERMS", SWAP)
    monkeypatch.setattr(kernel_operator, "_KEPT_ENTRIES", 0)


def use_everything(kernel):
    x = points(3, 2).requires_grad_()

    def expected():
        return double_sum(kernel.base_kernel, SWAP, x, x)

    assert_same_gradients(kernel(x), expected(), [x, *kernel.parameters()])
    assert_same_gradients(kernel(x.detach()), expected(), kernel.parameters())
    assert_same_gradients(kernel(x, diag=True), expected().diagonal(), [x, *kernel.parameters()])
    with torch.no_grad():
        assert_close(kernel(x) @ x[:, 0], expected() @ x[:, 0])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_right_kernels_pass_and_are_checked_once(launches):
    kernel, state = ti.InvariantKernel(perturbed(gk.MaternKernel()), SWAP), torch.get_rng_state()
    x = points(3, 2)
    torch.set_rng_state(state)
    with torch.inference_mode():
        kernel(x).to_dense()
    assert torch.equal(torch.get_rng_state(), state)
    use_everything(kernel)
    launches.clear()
    use_everything(kernel)
    assert launches == [
        *("matrix", "matrix_gradients", "matrix"),
        *("diagonal", "diagonal_gradients", "diagonal_gradients", "product"),
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_first_use_under_a_checkpoint():
    kernel, x = ti.InvariantKernel(perturbed(gk.RBFKernel()), SWAP), points(3, 2).requires_grad_()
    found = checkpoint(lambda x: kernel(x).to_dense(), x, use_reentrant=False)
    assert_same_gradients(found, double_sum(kernel.base_kernel, SWAP, x, x), [x])


@pytest.mark.parametrize(
    ("job", "outputs"),
    [("matrix", 1), ("matrix", 2), ("matrix_gradients", 1), ("diagonal", 1), ("diagonal_gradients", 1), ("product", 2)],
)
def test_a_wrong_kernel_gives_no_wrong_number(monkeypatch, job, outputs):
    run = launch.GpuSum._run

    def miscompiled(self, which, plan, given, *written, **options):
        run(self, which, plan, given, *written, **options)
        if which is getattr(jobs, job) and len(written) == outputs:
            written[-1].mul_(1 + 1e-6)

    monkeypatch.setattr(launch.GpuSum, "_run", miscompiled)
    with pytest.warns(RuntimeWarning, match="RBFKernel failed its first check.*off by"):
        use_everything(ti.InvariantKernel(perturbed(gk.RBFKernel()), SWAP))


def test_a_kernel_that_does_not_compile_leaves_the_work_to_torch(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(launch.GpuSum, "_run", fail)
    kernel = ti.InvariantKernel(perturbed(gk.RBFKernel()), SWAP)
    with pytest.warns(RuntimeWarning, match="more slowly. The cause: Failed to find C compiler"):
        use_everything(kernel)
    assert methods(kernel, points(1, 2)) == [TILED_1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too slow in the interpreter")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", FUSED_BASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_base_raises_a_false_alarm(name, dtype):
    fused = ti.InvariantKernel(FUSED_BASES[name](), SWAP).expression(points(1, 2).to(dtype))
    for method, with_gradients in (("dense", True), ("diagonal", True), ("product", False)):
        assert checking.is_trusted(fused, method, with_gradients=with_gradients)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_without_triton_the_tiles_run(monkeypatch, launches):
    monkeypatch.setattr(average, "_has_triton", lambda: False)
    kernel = ti.InvariantKernel(perturbed(gk.RBFKernel()), SWAP)
    use_everything(kernel)
    assert not launches
    if torch.cuda.is_available():
        assert methods(kernel, points(1, 2)) == [TILED_1]
