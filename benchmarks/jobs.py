"""What users do with the library, each beside the program that they would write on another kernel.

Each function prepares a job and returns the call to time. The peer's programs work in chunks that suit the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gpytorch
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from cases import Model, fit_by_lbfgs, training_step

import torch_invariant as ti
from torch_invariant.diagnostics.samples import symmetrized

ALPHA = 0.01


@dataclass
class Job:
    ours: Callable
    """Takes the base kernel, the group, x and y."""
    peer: Callable
    """Takes an invariant kernel in place of the base."""
    dtypes: tuple = (torch.float64,)
    most_points: int = 10_000
    most_numbers: int = 10**9
    has_ceiling: bool = True


class FreeKernel(gpytorch.kernels.Kernel):
    """Costs next to nothing, yet passes gradients to its lengthscale and its inputs."""

    def __init__(self, base):
        super().__init__()
        self.base_kernel = base

    def forward(self, x1, x2, diag=False, **params):
        a, b = x1[..., :1] / self.base_kernel.lengthscale, x2[..., :1]
        return (a * b)[..., 0] if diag else a * b.mT


def through_gpytorch(prepare, **options):
    def ours(base, group, x, y):
        return prepare(ti.InvariantKernel(base, group), group, x, y)

    return Job(ours, prepare, (torch.float64, torch.float32), **options)


def new_points(x, *shape):
    return torch.rand(*shape, x.shape[1], dtype=x.dtype, generator=torch.Generator().manual_seed(2))


def side(group, x):
    return max(16, int((5e5 * max(1, x.shape[1] / 100) / group.order) ** 0.5))


@torch.no_grad()
def gram(kernel, group, x):
    """The lower triangle."""
    matrix, step = x.new_zeros(len(x), len(x)), side(group, x)
    for a in range(0, len(x), step):
        for b in range(0, a + 1, step):
            matrix[a : a + step, b : b + step] = kernel.forward(x[a : a + step], x[b : b + step])
    return matrix


@torch.no_grad()
def cross(kernel, group, new, x):
    return torch.cat([kernel.forward(rows, x) for rows in new.split(max(1, side(group, x) ** 2 // len(x)))])


def factor(kernel, group, x):
    matrix = gram(kernel, group, x)
    matrix.diagonal().add_(ALPHA)
    return torch.linalg.cholesky(matrix)


def posterior(*shape, with_gradient=False):
    def prepare(kernel, group, x, y):
        model, new = Model(x, y, kernel).to(x.dtype).eval(), new_points(x, *shape).requires_grad_(with_gradient)

        @torch.set_grad_enabled(with_gradient)
        def call():
            normal = model(new)
            total = (normal.mean + normal.variance).sum()
            return torch.autograd.grad(total, new) if with_gradient else total

        return call

    return prepare


def fit_by_hand(kernel, group, x, y):
    def call():
        kernel.base_kernel.lengthscale = start
        fit_by_lbfgs(Model(x, (y - y.mean()) / y.std(), kernel).double())

    start = kernel.base_kernel.lengthscale.detach()
    return call


def predicting(rows):
    def ours(base, group, x, y):
        model, new = ti.GPRegressor(group, base, fit_points=50).fit(x, y), new_points(x, rows).numpy()
        return lambda: model.predict(new, return_std=True)

    def peer(kernel, group, x, y):
        lower, new = factor(kernel, group, x), new_points(x, rows)
        weights = torch.cholesky_solve(y[:, None], lower)

        @torch.no_grad()
        def call():
            between, prior = cross(kernel, group, new, x), kernel.forward(new[:, None], new[:, None]).flatten()
            explained = torch.linalg.solve_triangular(lower, between.T, upper=False).square().sum(0)
            return (between @ weights).numpy(), (prior - explained + ALPHA).sqrt().numpy()

        return call

    return Job(ours, peer)


def acquiring(model, x, y):
    acquisition, new = LogExpectedImprovement(model.eval(), y.max()), new_points(x, 10, 1).requires_grad_()
    return lambda: torch.autograd.grad(acquisition(new).sum(), new)


def in_botorch(use):
    def ours(base, group, x, y):
        return use(ti.bayesopt.InvariantSingleTaskGP(x, y[:, None], group, base_kernel=base), x, y)

    def peer(kernel, group, x, y):
        return use(SingleTaskGP(x, y[:, None], covar_module=kernel), x, y)

    return Job(ours, peer, most_points=2_500)


def spectrum_by_hand(kernel, group, x, y):
    def call():
        moved = symmetrized(x, group, 0, 1500)  # the sample that ours takes for the residual
        residual = gram(kernel.base_kernel, group, moved) - gram(kernel, group, moved)
        return torch.linalg.eigh(gram(kernel, group, x)), torch.linalg.eigh(residual)

    return call


def dimension_by_hand(kernel, group, x, y):
    def call():
        moved = symmetrized(x, group, 0)
        invariant = gram(kernel, group, moved).tril_(-1)
        return invariant.square().sum(), (gram(kernel.base_kernel, group, moved).tril_(-1) - invariant).square().sum()

    return call


def gram_matrix(make):
    def prepare(base, group, x, y):
        kernel = make(base, group)
        return torch.no_grad()(lambda: kernel(x).to_dense())

    return prepare


def equivariant_by_hand(kernel, group, x, y):
    matrices = group.orbit(torch.eye(x.shape[1], dtype=x.dtype)).mT / group.order

    @torch.no_grad()
    def call():
        terms = kernel.base_kernel.forward(x, kernel.transformations(x))
        return torch.einsum("gij,gab->iajb", terms, matrices).reshape(x.numel(), -1)

    return call


JOBS = {
    "Gram matrix": Job(
        gram_matrix(ti.InvariantKernel), lambda k, g, x, y: lambda: gram(k, g, x), (torch.float64, torch.float32)
    ),
    "the same, equivariant": Job(
        gram_matrix(partial(ti.EquivariantKernel, representation="vector")),
        equivariant_by_hand,
        most_numbers=5_000,
        has_ceiling=False,
    ),
    "GPyTorch: training step": through_gpytorch(lambda k, g, x, y: training_step(x, y, k), most_points=2_500),
    "GPyTorch: one prediction": through_gpytorch(posterior(1), most_points=2_500),
    "GPyTorch: 32 pairs, with gradients": through_gpytorch(posterior(32, 2, with_gradient=True), most_points=2_500),
    "GPRegressor: fit": Job(
        lambda base, group, x, y: lambda: ti.GPRegressor(group, base).fit(x, y),
        fit_by_hand,
        most_points=2_500,
        has_ceiling=False,  # another kernel would take other steps
    ),
    "GPRegressor: one prediction": predicting(1),
    "GPRegressor: 2,000 predictions": predicting(2000),
    "KernelRidge: fit": Job(
        lambda base, group, x, y: lambda: ti.KernelRidge(group, base, ALPHA).fit(x, y),
        lambda kernel, group, x, y: lambda: torch.cholesky_solve(y[:, None], factor(kernel, group, x)),
    ),
    "BoTorch: acquisition and gradient": in_botorch(acquiring),
    "effective dimension": Job(
        lambda base, group, x, y: lambda: ti.diagnostics.effective_dimension(base, group, x), dimension_by_hand
    ),
    "spectrum": Job(
        lambda base, group, x, y: lambda: ti.diagnostics.spectrum(base, group, x), spectrum_by_hand, most_points=1_500
    ),
}
