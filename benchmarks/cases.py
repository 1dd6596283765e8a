"""The training steps that the benchmarks measure, ours and the peer's."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations

import gpytorch
import invariantkernels
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, PiecewisePolynomialKernel, RBFKernel, ScaleKernel
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import torch_invariant as ti


class Model(gpytorch.models.ExactGP):
    """The model of GPyTorch's first tutorial."""

    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(kernel)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


class OwnKernel(gpytorch.kernels.Kernel):
    """A user's kernel, of which the library knows nothing."""

    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params))


def ethanol_group():
    """The action of ethanol's 12 atom permutations on its 36 inverse distances."""
    pairs = list(combinations(range(9), 2))
    atoms = [[0, 1, 2, 3, 4, 5, 7, 6, 8], [0, 1, 2, 4, 3, 6, 5, 7, 8]]
    return ti.groups.from_permutations([[pairs.index(tuple(sorted((p[i], p[j])))) for i, j in pairs] for p in atoms])


@dataclass
class Case:
    group: ti.groups.Group
    n: int
    base: Callable = MaternKernel
    commutes: bool = True
    options: dict = field(default_factory=dict)
    device: str = "cpu"
    dtype: torch.dtype = torch.float64

    def data(self):
        generator = torch.Generator().manual_seed(0)
        width = len(self.group.columns)
        x = torch.rand(self.n, width, dtype=torch.float64, generator=generator) * min(1, 3 / width**0.5)
        y = torch.sin(4 * x).sum(-1) + 0.1 * torch.randn(self.n, dtype=torch.float64, generator=generator)
        return x.to(self.device, self.dtype), y.to(self.device, self.dtype)

    def ours(self):
        return training_step(*self.data(), ti.InvariantKernel(self.base(), self.group, **self.options))

    def peer(self):
        kernel = peer_kernel(self.base(), self.group, self.commutes, self.device)
        return with_cholesky(training_step(*self.data(), kernel))

    def plain(self):
        return with_cholesky(training_step(*self.data(), self.base()))


def peer_kernel(base, group, commutes=True, device="cpu"):
    # A ready table is quicker than the peer's own permutation_group, which lists the group at each call.
    table = group.orbit(torch.arange(len(group.columns))).to(device)
    return invariantkernels.InvariantKernel(base, lambda x: x[..., table].transpose(-2, -3), is_isotropic=commutes)


def training_step(x, y, kernel):
    """A function that takes one likelihood-and-gradient step, and returns the loss and the gradient."""
    model = Model(x, y, kernel).to(x)
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def step():
        model.zero_grad()
        loss = -likelihood(model(x), y)
        loss.backward()
        return torch.cat([loss.detach()[None], *(parameter.grad.flatten() for parameter in model.parameters())])

    return step


def fit_by_lbfgs(model):
    """As a user would write it, with our optimiser's settings."""
    likelihood = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
    free = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def loss_and_gradient(vector):
        vector_to_parameters(torch.tensor(vector), free)
        loss = -likelihood(model(*model.train_inputs), model.train_targets)
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, free)).numpy()

    start = parameters_to_vector(free).numpy(force=True)
    with threadpool_limits(1, "blas"):  # or SciPy's idle threads slow torch's
        minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options={"maxcor": 30, "ftol": 1e-7})


def with_cholesky(step):
    def forced():
        with gpytorch.settings.max_cholesky_size(10**9):
            return step()

    return forced


S = ti.groups.Symmetric
ETHANOL = ethanol_group()
CASES = {
    "S4, n = 2,000": Case(S(4), 2000),
    "S5, n = 1,000": Case(S(5), 1000),
    "S6, n = 400": Case(S(6), 400),
    "S5, n = 100": Case(S(5), 100),
    "S4, untied ARD, n = 300": Case(S(4), 300, partial(MaternKernel, 2.5, ard_num_dims=4), commutes=False),
    "ethanol, n = 1,000": Case(ETHANOL, 1000),
    "ethanol, tied ARD, n = 1,000": Case(
        ETHANOL, 1000, lambda: ti.tie_lengthscales(MaternKernel(2.5, ard_num_dims=36), ETHANOL)
    ),
    "S4, piecewise polynomial, n = 1,000": Case(S(4), 1000, PiecewisePolynomialKernel),
    "S4, RBF times Matern, n = 1,000": Case(S(4), 1000, lambda: RBFKernel() * MaternKernel(2.5)),
    "S4, periodic ARD, n = 150": Case(S(4), 150, partial(PeriodicKernel, ard_num_dims=4), commutes=False),
    "S4, own kernel, declared, n = 1,000": Case(S(4), 1000, OwnKernel, options={"commutes": True}),
}
