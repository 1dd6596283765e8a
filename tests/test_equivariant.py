import gpytorch
import pytest
import torch
from gpytorch import kernels as gk
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from gpytorch.models import ExactGP
from oracle import assert_close, assert_same_gradients, make_base, plain, points, rotation

import torch_invariant as ti
from torch_invariant import groups

S3 = groups.Symmetric(3)
CASES = {
    "odd": (groups.SignFlips([[0, 1, 2]], center=0.5), "sign", torch.linalg.det),
    "vector": (S3 * groups.SignFlips([3]), "vector", lambda matrix: matrix),
    "function": (S3, lambda matrix: matrix[:3, :3] * matrix.det(), lambda matrix: matrix[:3, :3] * matrix.det()),
    "generators": (
        groups.from_matrices([rotation(5), [[1, 0], [0, -1]]]),
        [rotation(5), [[1, 0], [0, -1]]],
        lambda m: m[:2, :2],
    ),
}


@pytest.mark.parametrize(("group", "representation", "rho"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("name", ["scaled", "ard", "subclass", "product"])
def test_it_is_the_double_sum(group, representation, rho, name):
    base, x, y = make_base(name, group=group), points(2, 3, 4).requires_grad_(), points(2, 4)
    kernel = ti.EquivariantKernel(base, group, representation)
    linear = (group.orbit(torch.eye(4).double()) - group.orbit(torch.zeros(1, 4).double())).mT
    matrices = torch.stack([torch.atleast_2d(rho(matrix)) for matrix in linear])

    def expected(a, b):
        terms = torch.stack([torch.stack([plain(base, ga, hb) for hb in group.orbit(b)]) for ga in group.orbit(a)])
        blocks = torch.einsum("gh...ij,gca,hcb->...iajb", terms, matrices, matrices) / group.order**2
        return blocks.flatten(-2).flatten(-3, -2)

    assert_same_gradients(kernel(x[0], y), expected(x[0], y), [x, *base.parameters()])
    assert_close(kernel(x).to_dense()[1], expected(x[1], x[1]), 1e-9)
    assert_close(kernel(x, diag=True), kernel(x).to_dense().diagonal(dim1=-2, dim2=-1))
    assert torch.linalg.eigvalsh(kernel(x[0]).to_dense())[0] > -1e-10


def test_a_vector_field_in_a_multitask_gp():
    class Field(ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, MultitaskGaussianLikelihood(3, has_task_noise=False))
            self.kernel = gk.ScaleKernel(ti.EquivariantKernel(gk.RBFKernel(), S3, "vector"))

        def forward(self, x):
            return MultitaskMultivariateNormal(0 * x, self.kernel(x))

    x, new = points(15, 3), points(5, 3)
    model = Field(x, x * x.sum(-1, keepdim=True)).double()
    ti.fit(model)
    assert_close(model(new).mean, new * new.sum(-1, keepdim=True), 0.02)
    assert_close(model(new.roll(1, -1)).mean, model(new).mean.roll(1, -1), 1e-8)


@pytest.mark.parametrize(
    ("group", "representation", "cause"),
    [
        (groups.Cyclic(3), [-1], "not a representation"),
        (S3, lambda matrix: matrix.T, "not a representation"),
        (S3, lambda matrix: -matrix, "not a representation"),
        (groups.SignFlips(1), [[[0, 2], [0.5, 0]]], "orthogonal"),
        (groups.SignFlips(2), [-1], "2 generators"),
        (S3, "odd", "one of"),
        (groups.Rotations(3), "vector", "finite group"),
    ],
)
def test_what_is_no_representation_is_refused(group, representation, cause):
    with pytest.raises(ValueError, match=cause):
        ti.EquivariantKernel(gk.RBFKernel(), group, representation)(points(2, 3))


@pytest.mark.parametrize("seed", range(6))
def test_error_bars_survive_a_fit_to_a_polynomial(seed):
    """The scale grows until rounding matters, and the kernel's terms cancel."""

    def forces(x):
        return -(x**3) + x.roll(1, -1) + x.roll(-1, -1)

    class Field(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultitaskMultivariateNormal(0 * x, self.kernel(x))

    torch.manual_seed(seed)
    x, new = 2 * points(40, 5) - 1, 2 * points(50, 5) - 1
    noise = gpytorch.likelihoods.MultitaskGaussianLikelihood(5, has_task_noise=False)
    model, group = (
        Field(x, forces(x) + 0.01 * torch.randn(40, 5), noise),
        groups.Dihedral(5) * groups.SignFlips([range(5)]),
    )
    model.kernel = gpytorch.kernels.ScaleKernel(ti.EquivariantKernel(gpytorch.kernels.RBFKernel(), group, "vector"))
    ti.fit(model.double())
    posterior = model(new)
    assert ((posterior.mean - forces(new)).abs() < 2 * posterior.stddev).double().mean() > 0.8
