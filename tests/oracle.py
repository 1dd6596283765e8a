"""The plain double sum that every method must match, and the cases that drive the tests."""

import math
from unittest import mock

import gpytorch
import torch
from gpytorch import kernels as gk
from linear_operator import to_dense

import torch_invariant as ti
from torch_invariant import groups


def _distances(kernel, x1, x2, diag=False, last_dim_is_batch=False, square_dist=False, **params):
    """From differences, since GPyTorch's expanded squares lose half the digits at coinciding points."""
    if last_dim_is_batch:
        x1, x2 = x1.mT[..., None], x2.mT[..., None]
    squares = (x1 - x2 if diag else x1[..., :, None, :] - x2[..., None, :, :]).square().sum(-1)
    return squares if square_dist else squares.clamp_min(1e-60).sqrt()


def plain(base, x1, x2):
    if isinstance(base, ti.InvariantKernel | ti.ExactKernel):
        if base.active_dims is not None:
            x1, x2 = x1[..., base.active_dims], x2[..., base.active_dims]
        return double_sum(base.base_kernel, getattr(base, "group", None), x1, x2)
    with mock.patch.object(gk.Kernel, "covar_dist", _distances), gpytorch.settings.trace_mode(True):
        return to_dense(base(x1, x2))


def double_sum(base, group, x1, x2, left=True, right=True):
    """The mean over g and h of ``base(gx, hy)``."""
    gx = group.orbit(x1) if group and left else x1[None]
    hy = group.orbit(x2) if group and right else x2[None]
    # An extra row keeps GPyTorch from taking equal inputs for a Gram matrix.
    terms = plain(base, torch.cat([*gx, x1[..., :1, :]], dim=-2), torch.cat([*hy], dim=-2))
    terms = terms[..., : -base.num_outputs_per_input(x1, x2), :]
    return terms.unflatten(-1, (len(hy), -1)).unflatten(-3, (len(gx), -1)).mean((-4, -2))


def residual_sum(base, group, x1, x2):
    sides = [(False, False), (False, True), (True, False), (True, True)]
    return sum((-1) ** (left + right) * double_sum(base, group, x1, x2, left, right) for left, right in sides)


def normalized_sum(base, group, x1, x2):
    rows, columns = (double_sum(base, group, x, x).diagonal(dim1=-2, dim2=-1).rsqrt() for x in (x1, x2))
    return double_sum(base, group, x1, x2) * rows[..., :, None] * columns[..., None, :]


def points(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def perturbed(kernel):
    """In float64, with unequal parameters: fresh ones hide every fault that needs them to differ."""
    kernel = kernel.double()
    with torch.no_grad():
        for parameter in kernel.parameters():
            parameter.add_(torch.rand_like(parameter))
    return kernel


def assert_close(found, expected, tolerance=1e-10):
    """Relative to the largest entry, or to 1."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=found.device)
    size = max(1.0, expected.detach().abs().max().item()) if expected.numel() else 1.0
    torch.testing.assert_close(to_dense(found).double(), expected, rtol=0, atol=tolerance * size)


def assert_same_gradients(found, expected, leaves, tolerance=1e-9):
    """The values agree, and so do their gradients under a random weighting that is not symmetric."""
    found, leaves = to_dense(found), list(leaves)
    assert_close(found, expected, tolerance / 10)
    weights = torch.randn_like(expected)
    # The zero gives a constant a graph.
    ours, theirs = (
        torch.autograd.grad((values * weights).sum() + 0 * leaves[0].sum(), leaves, materialize_grads=True)
        for values in (found, expected)
    )
    for mine, right in zip(ours, theirs, strict=True):
        assert_close(mine, right, tolerance)


class OwnKernel(gk.Kernel):
    """A user's kernel: it knows nothing of batches, and commutes with no reordering."""

    def __init__(self, width):
        super().__init__()
        self.mixing = torch.nn.Parameter(torch.eye(width))
        self.register_buffer("shift", torch.arange(width) / 4)

    def forward(self, x1, x2, diag=False, **params):
        a, b = (torch.tanh((x + self.shift) @ self.mixing) for x in (x1, x2))
        return (a * b).sum(-1) if diag else a @ b.T


class OwnRadialKernel(gk.Kernel):
    """A user's kernel that commutes with isometries, unless it has ARD. It ignores ``x2`` for a diagonal."""

    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        if diag:
            return x1.new_ones(x1.shape[:-1])
        return 1 / (1 + ((x1[..., :, None, :] - x2[..., None, :, :]) / self.lengthscale).square().sum(-1))


class WarpedRBF(gk.RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1.cumsum(-1), x2.cumsum(-1), **params)


class OwnGP(gpytorch.models.ExactGP):
    """A model as GPyTorch's tutorial writes it."""

    def __init__(self, x, y, kernel, noise=0.01):
        super().__init__(
            x, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
        )
        self.mean_module, self.covar_module = gpytorch.means.ZeroMean(), kernel
        self.to(x.dtype).likelihood.noise = torch.tensor(noise, dtype=x.dtype)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def log_likelihood(self):
        objective = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        return objective(self.train()(*self.train_inputs), self.train_targets)


def by_cholesky(covariance, x, y, noise, new):
    """The likelihood for each point, and the posterior mean and covariance, from a function of two inputs."""
    factor = torch.linalg.cholesky(covariance(x, x) + noise * torch.eye(len(x), dtype=x.dtype))
    white_y, white = (torch.linalg.solve_triangular(factor, b, upper=False) for b in (y[:, None], covariance(x, new)))
    likelihood = -0.5 * white_y.square().mean() - factor.diagonal().log().mean() - 0.5 * math.log(2 * math.pi)
    return likelihood, (white.T @ white_y)[:, 0], covariance(new, new) - white.T @ white


def rotation(parts):
    cos, sin = math.cos(2 * math.pi / parts), math.sin(2 * math.pi / parts)
    return [[cos, -sin], [sin, cos]]


def _mixture(width):
    return gk.SpectralMixtureKernel(2, ard_num_dims=width)


FUSED_1, FUSED_2, TILED_1, TILED_2 = "fused single sum", "fused double sum", "tiled single sum", "tiled double sum"

PROFILES = {
    "rbf": gk.RBFKernel,
    "matern12": lambda **options: gk.MaternKernel(0.5, **options),
    "matern32": lambda **options: gk.MaternKernel(1.5, **options),
    "matern52": lambda **options: gk.MaternKernel(2.5, **options),
    "rq": gk.RQKernel,
    "linear": gk.LinearKernel,
    "polynomial": lambda **options: gk.PolynomialKernel(3, **options),
}

# Each makes a base from a width and a group, and lists the methods that it gets under Symmetric(3).
BASES = {
    **{name: (lambda d, g, make=make: make(), [FUSED_1]) for name, make in PROFILES.items()},
    "polynomial-0": (lambda d, g: gk.PolynomialKernel(0), [TILED_1]),
    "periodic": (lambda d, g: gk.PeriodicKernel(), [TILED_1]),
    "cosine": (lambda d, g: gk.CosineKernel(), [TILED_1]),
    "piecewise": (lambda d, g: gk.PiecewisePolynomialKernel(2), [TILED_1]),
    "constant": (lambda d, g: gk.ConstantKernel(), ["no sum is needed"]),
    "mixture": (lambda d, g: _mixture(d), [TILED_2]),
    "scaled": (lambda d, g: gk.ScaleKernel(gk.MaternKernel(2.5)), [FUSED_1]),
    "scaled-periodic": (lambda d, g: gk.ScaleKernel(gk.PeriodicKernel()), [TILED_1]),
    "sum": (lambda d, g: gk.ScaleKernel(gk.RBFKernel() + gk.LinearKernel()) + gk.ConstantKernel(), [FUSED_1] * 2),
    "mixed-sum": (
        lambda d, g: gk.RBFKernel() + gk.RBFKernel(ard_num_dims=d) + OwnKernel(d),
        [FUSED_1, FUSED_2, TILED_2],
    ),
    "product": (lambda d, g: gk.MaternKernel(1.5) * gk.PolynomialKernel(2), [TILED_1]),
    "mixed-product": (lambda d, g: gk.PeriodicKernel() * gk.RQKernel(ard_num_dims=d), [TILED_2]),
    "shared-product": (lambda d, g: gk.ProductKernel(*[gk.PeriodicKernel()] * 2), [TILED_1]),
    "ard": (lambda d, g: gk.MaternKernel(2.5, ard_num_dims=d), [FUSED_2]),
    "ard-linear": (lambda d, g: gk.LinearKernel(ard_num_dims=d), [FUSED_2]),
    "ard-periodic": (lambda d, g: gk.PeriodicKernel(ard_num_dims=d), [TILED_2]),
    "tied": (lambda d, g: ti.tie_lengthscales(gk.ScaleKernel(gk.RQKernel(ard_num_dims=d)), g), [FUSED_1]),
    "tied-linear": (lambda d, g: ti.tie_lengthscales(gk.LinearKernel(ard_num_dims=d), g), [FUSED_1]),
    "tied-periodic": (lambda d, g: ti.tie_lengthscales(gk.PeriodicKernel(ard_num_dims=d), g), [TILED_1]),
    "active-kept": (lambda d, g: gk.RBFKernel(active_dims=[2, 0, 1]), [FUSED_1]),
    "active-split": (lambda d, g: gk.ScaleKernel(gk.RBFKernel(active_dims=[3, 0])), [FUSED_2]),
    "active-periodic": (lambda d, g: gk.ScaleKernel(gk.PeriodicKernel(active_dims=[3, 1])), [TILED_2]),
    "active-nested": (
        lambda d, g: gk.ScaleKernel(gk.RBFKernel(active_dims=[0]) * gk.PeriodicKernel(), active_dims=[1, 3]),
        [TILED_2],
    ),
    "own": (lambda d, g: OwnKernel(d), [TILED_2]),
    "own-radial": (lambda d, g: OwnRadialKernel(), [TILED_2]),
    "subclass": (lambda d, g: WarpedRBF(), [TILED_2]),
    "features": (lambda d, g: gk.RFFKernel(4, num_dims=d), [TILED_2]),
    "deltas": (lambda d, g: gk.SpectralDeltaKernel(d, num_deltas=3), [TILED_2]),
    "coregional": (lambda d, g: gk.LCMKernel([gk.RBFKernel(), gk.MaternKernel()], num_tasks=2), [TILED_2]),
    "multitask": (lambda d, g: gk.MultitaskKernel(gk.RBFKernel(), num_tasks=2), [TILED_1]),
    "multitask-ard": (lambda d, g: gk.MultitaskKernel(gk.RBFKernel(ard_num_dims=d), num_tasks=2), [TILED_2]),
    "nested": (lambda d, g: ti.InvariantKernel(gk.RBFKernel(), groups.Symmetric([2, 3])), [TILED_2, FUSED_1]),
    "exact-opaque": (lambda d, g: ti.ExactKernel(gk.PiecewisePolynomialKernel(), active_dims=[0, 3]), [TILED_2]),
    "exact": (lambda d, g: ti.ExactKernel(gk.RBFKernel()), [FUSED_1]),
    "exact-active": (lambda d, g: ti.ExactKernel(gk.PeriodicKernel(), active_dims=[0, 3]), [TILED_2]),
}
# The cosine of a distance is a kernel on a line only.
DEFINITE_BASES = [name for name in BASES if name != "cosine"]

# Each acts on four columns at most.
GROUPS = {
    "none": None,
    "symmetric": groups.Symmetric(3),
    "cyclic": groups.Cyclic([3, 0, 1]),
    "blocks": groups.Symmetric([[0, 2], [1, 3]]),
    "flips": groups.SignFlips([0, 2]),
    "off-centre": groups.SignFlips([1, 3], center=[0.5, 0.2]),
    "signed": groups.SignedPermutations(2),
    "rotations": groups.from_matrices([rotation(5)]),
    "shear": groups.from_matrices([[[0, -1], [1, -1]]]),
    "product": groups.Cyclic(3) * groups.SignFlips([3], center=1),
}


def make_base(name, width=4, group=GROUPS["symmetric"]):
    return perturbed(BASES[name][0](width, group))


def methods(kernel, x):
    return [line.split(":")[0] for line in kernel.explain(x).splitlines()]
