"""The identities and theorems of docs/theory.md."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from oracle import assert_close, double_sum, perturbed, plain, points

import torch_invariant as ti
from torch_invariant import diagnostics, groups
from torch_invariant.diagnostics import sample_cube, sample_gaussian, sample_sphere

S3 = groups.Symmetric(3)


def linear():
    return gk.LinearKernel().double().initialize(variance=1.0)


def rbf(lengthscale):
    return gk.RBFKernel().double().initialize(lengthscale=lengthscale)


def matern(nu, lengthscale):
    return gk.MaternKernel(nu).double().initialize(lengthscale=lengthscale)


def plain_ridge(kernel, group, x, y, alpha):
    return ti.KernelRidge(group, kernel, alpha, averaging="none", fit_intercept=False).fit(x, y)


BASES = {
    "linear": gk.LinearKernel,
    "polynomial": lambda: gk.PolynomialKernel(3),
    "rbf": gk.RBFKernel,
    "exponential": lambda: gk.MaternKernel(0.5),
    "matern": lambda: gk.MaternKernel(2.5),
    "periodic": gk.PeriodicKernel,
    "composed": lambda: gk.ScaleKernel(gk.RBFKernel() * gk.PeriodicKernel()) + gk.LinearKernel(),
}


@pytest.fixture(params=BASES)
def base(request):
    return perturbed(BASES[request.param]()).requires_grad_(False)


@pytest.fixture
def parts(base):
    return diagnostics.split(plain_ridge(base, S3, points(15, 3), points(15), 0.05))


@pytest.fixture
def orbits():
    """An exactly invariant distribution, on which integrals are sums."""
    return S3.orbit(points(12, 3)).flatten(0, 1)


def test_the_split_adds_up_and_is_the_average(parts):
    x = points(7, 3)
    assert_close(parts.invariant(x) + parts.residual(x), parts.total(x))
    assert_close(parts.invariant(x), parts.total(S3.orbit(x)).mean(0))


def test_the_parts_are_orthogonal_in_l2(parts, orbits):
    assert_close((parts.invariant(orbits) * parts.residual(orbits)).mean(), 0)


def test_the_parts_are_orthogonal_in_the_hilbert_space(base, parts):
    # Both are sums of the base kernel over the orbits of the centres, so their products follow from it alone.
    centres, weights = S3.orbit(parts.total.centers).flatten(0, 1), parts.total.weights
    invariant = weights.repeat(6) / 6
    residual = torch.cat([weights, weights.new_zeros(5 * len(weights))]) - invariant
    gram = plain(base, centres, centres)
    assert_close(invariant @ gram @ residual, parts.invariant.inner(parts.residual), 1e-8)
    assert parts.invariant.norm() ** 2 == pytest.approx(invariant @ gram @ invariant)
    assert parts.residual.norm() ** 2 == pytest.approx(residual @ gram @ residual)
    assert parts.total.norm() ** 2 == pytest.approx(parts.invariant.norm() ** 2 + parts.residual.norm() ** 2)


def test_averaging_lowers_the_error_by_the_gap(base, orbits):
    x, target = points(15, 3), lambda x: x.sin().prod(-1)
    model = plain_ridge(base, S3, x, target(x) + 0.1 * points(15), 0.05)
    errors = [(f(orbits) - target(orbits)).square().mean().item() for f in diagnostics.split(model)]
    assert diagnostics.measure_gap(model, orbits[:12]).value == pytest.approx(errors[0] - errors[1])


def test_the_reproducing_property(base, parts):
    x = points(1, 3)
    at_x = diagnostics.split(plain_ridge(base, S3, x, plain(base, x, x)[0], 0)).total  # k(·, x)
    for function in parts:
        assert function.inner(at_x) == pytest.approx(function(x).item())


def test_the_norm_bounds_how_fast_a_function_changes(base, parts):
    x = points(40, 3)
    kernels = base, ti.InvariantKernel(base, S3), ti.ResidualKernel(base, S3)
    for function, kernel in zip(parts, kernels, strict=True):
        gram, values = kernel(x).to_dense(), function(x)
        distances = (gram.diagonal() + gram.diagonal()[:, None] - 2 * gram).clamp_min(0).sqrt()
        assert ((values - values[:, None]).abs() <= function.norm() * distances + 1e-7).all()


def test_j_is_its_integral_and_splits(base, orbits):
    a, b = points(4, 3), points(5, 3)
    j = diagnostics.j_kernels(base, S3, orbits[:12])
    assert_close(j.total(a, b), plain(base, a, orbits) @ plain(base, orbits, b) / len(orbits))
    assert_close(j.invariant(a, b).to_dense() + j.residual(a, b).to_dense(), j.total(a, b).to_dense())
    assert_close(j.residual(a, diag=True), j.residual(a).to_dense().diagonal())


def test_j_and_k_expand_in_the_eigenfunctions(base, orbits):
    for system, j in zip(
        *(f(base, S3, orbits[:12]) for f in (diagnostics.spectrum, diagnostics.j_kernels)), strict=True
    ):
        values = system.eigenfunctions(orbits)
        assert_close(j(orbits), (values * system.eigenvalues**2) @ values.T, 1e-8)
        assert_close(values[:, :3].T @ values[:, :3] / len(orbits), torch.eye(values[:, :3].shape[1]), 1e-8)


def test_effective_dimensions_add_up(base, orbits):
    total, invariant, residual = (part.effective_dimension for part in diagnostics.spectrum(base, S3, orbits[:12]))
    assert total == pytest.approx(plain(base, orbits, orbits).square().mean())
    assert invariant == pytest.approx(double_sum(base, S3, orbits, orbits).square().mean())
    assert total == pytest.approx(invariant + residual)
    estimate = diagnostics.effective_dimension(base, S3, orbits)
    assert estimate.total == pytest.approx(estimate.invariant + estimate.residual)


def test_proposition_2(base, orbits):
    weights = orbits.prod(-1).square()
    k, averaged, rest = (
        kernel(orbits).to_dense() for kernel in (base, ti.InvariantKernel(base, S3), ti.ResidualKernel(base, S3))
    )
    assert_close((weights * rest**2).mean(), (weights * (k**2 - averaged**2)).mean())


@pytest.mark.parametrize(
    ("group", "rank"), [(groups.Symmetric(6), 1), (groups.Cyclic(6), 1), (groups.SignFlips(6), 0), (S3, 4)], ids=repr
)
def test_theorem_3(group, rank):
    x, settings = sample_sphere(1500, 6), {"n": 30, "alpha": 0.5}
    dimension = diagnostics.effective_dimension(linear(), group, x)
    assert abs(dimension.residual - (6 - rank) / 36) < 3 * dimension.standard_error.residual
    theta = group.orbit(torch.arange(6.0).double()).mean(0)
    noise, target = diagnostics.linear_sphere_terms(group, 6, **settings, noise_variance=0.3, target_norm=theta.norm())
    assert noise == pytest.approx(0.3 * (6 - rank) / 36 / (30**0.5 + 0.5 / 30**0.5) ** 2)
    bound = diagnostics.gap_bound(linear(), group, x, **settings, noise_variance=0.3)
    term = diagnostics.target_term(linear(), group, x, x @ theta, **settings)
    assert abs(bound.value - noise) <= 3 * bound.standard_error
    assert abs(term.value - target) <= 3 * term.standard_error + 1e-15


@pytest.mark.parametrize("group", [groups.Symmetric(5), groups.Cyclic(5), groups.SignFlips(5)], ids=repr)
def test_the_estimate_is_unbiased_at_50_points_and_knows_its_error(group):
    truth = 0.2 if isinstance(group, groups.SignFlips) else 0.16
    runs = [diagnostics.effective_dimension(linear(), group, sample_sphere(50, 5, s), seed=s) for s in range(300)]
    values = np.array([run.residual for run in runs])
    assert abs(values.mean() - truth) < 3 * values.std() / math.sqrt(len(values))
    assert np.mean([run.standard_error.residual for run in runs]) == pytest.approx(values.std(), rel=0.2)


def test_rbf_eigenvalues_under_a_gaussian():
    a, b = 1 / 4, 1 / (2 * 0.8**2)
    total = a + b + math.sqrt(a * a + 2 * a * b)
    expected = math.sqrt(2 * a / total) * (b / total) ** torch.arange(6.0).double()
    x, errors = sample_gaussian(20_000, 1), {"rtol": 0.05, "atol": 0}
    spectrum = diagnostics.spectrum(rbf(0.8), groups.SignFlips(1), x, landmarks=200)
    torch.testing.assert_close(spectrum.total.eigenvalues[:6], expected, **errors)
    torch.testing.assert_close(spectrum.invariant.eigenvalues[:3], expected[::2], **errors)  # the even functions
    torch.testing.assert_close(spectrum.residual.eigenvalues[:3], expected[1::2], **errors)


def test_the_expected_gap_is_the_formula_of_the_proof(base, orbits):
    x, y = points(10, 3), points(10)
    inverse = torch.linalg.inv(plain(base, x, x) + 0.1 * torch.eye(10).double())
    j = diagnostics.j_kernels(base, S3, orbits[:12]).residual(x).to_dense()
    gap = diagnostics.expected_gap(base, S3, x, y, alpha=0.1, noise_variance=0.3, sample=orbits[:12])
    assert gap.bias == pytest.approx(y @ inverse @ j @ inverse @ y)
    assert gap.variance == pytest.approx(0.3 * (j @ inverse @ inverse).trace())


def test_the_target_term_is_not_a_bound():
    group, sample = groups.Symmetric(5), sample_sphere(500, 5, seed=99)
    sets = (sample_sphere(20, 5, seed) for seed in range(20))
    gaps = [diagnostics.measure_gap(plain_ridge(linear(), group, x, x.sum(-1), 1e-3), sample).value for x in sets]
    printed = diagnostics.linear_sphere_terms(group, 5, n=20, alpha=1e-3, noise_variance=0, target_norm=5**0.5)[1]
    assert printed == pytest.approx(5.7e-3, rel=0.01)
    assert np.mean(gaps) < 1e-7


def waves(x):
    return torch.sin(4 * x).sum(-1)


PROBLEMS = [
    (rbf(0.4), S3, sample_cube, 3, waves),
    (rbf(0.5), groups.Symmetric(4), sample_cube, 4, waves),
    (matern(2.5, 0.7), groups.Cyclic(4), sample_cube, 4, waves),
    (matern(0.5, 1.0), groups.Symmetric(2), sample_cube, 2, waves),
    (matern(1.5, 2.0), groups.SignFlips(3), sample_gaussian, 3, lambda x: x.cos().sum(-1)),
    (linear(), groups.Symmetric(5), sample_sphere, 5, lambda x: x.sum(-1)),
]
REGIMES = [(50, 0.01, 0.1), (100, 0.1, 0.3), (200, 0.01, 0.1), (150, 0.001, 0.0)]


def test_the_bound_holds_and_the_prediction_is_close_over_24_settings():
    errors = []
    for kernel, group, sample, dim, target in PROBLEMS:
        unlabelled = sample(500, dim, seed=1000)
        for n, alpha, noise in REGIMES:
            measured, predicted = [], []
            for seed in range(20):
                x = sample(n, dim, seed)
                y = target(x) + noise * sample_gaussian(n, 1, seed + 100)[:, 0]
                measured.append(diagnostics.measure_gap(plain_ridge(kernel, group, x, y, alpha), unlabelled).value)
                predicted.append(diagnostics.predict_gap(kernel, group, x, y, alpha=alpha).value)
            bound = diagnostics.gap_bound(kernel, group, unlabelled, n=n, alpha=alpha, noise_variance=noise**2)
            assert bound.value <= np.mean(measured)
            errors.append(abs(np.mean(predicted) / np.mean(measured) - 1))
    assert np.median(errors) <= 0.15
