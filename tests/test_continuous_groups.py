"""Rotations against dense quadratures, and groups from a sampler."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as gk
from oracle import PROFILES, OwnRadialKernel, assert_close, assert_same_gradients, perturbed, plain, points
from scipy import special
from scipy.spatial.transform import Rotation

import torch_invariant as ti
from torch_invariant.groups import Cyclic, Orthogonal, Rotations, SignFlips, Symmetric, from_sampler


def dense_rule(dim, mirrored, size):
    angles = np.arange(size) * 2 * math.pi / size
    if dim == 2:
        matrices, weights = Rotation.from_euler("z", angles[:, None]).as_matrix()[:, :2, :2], np.ones(size)
    else:
        cosines, shares = special.roots_legendre(size // 2)
        euler = [(a, b, c) for b in np.arccos(cosines) for a in angles for c in angles]
        matrices, weights = Rotation.from_euler("ZXZ", euler).as_matrix(), shares.repeat(size * size)
    if mirrored:
        matrices, weights = np.concatenate([matrices, matrices * [1, -1, 1][:dim]]), np.tile(weights, 2)
    return torch.tensor(matrices), torch.tensor(weights / weights.sum())


def turned(group, x, size):
    """Images with shape (nodes, rows, width), and their weights."""
    dim, columns = group.arguments[0], list(group.columns)
    matrices, weights = dense_rule(dim, isinstance(group, Orthogonal), size)
    images = x.repeat(len(weights), 1, 1)
    images[..., columns] = (x[:, columns].unflatten(1, (-1, dim)) @ matrices[:, None]).flatten(2)
    return images, weights


def by_quadrature(base, group, x, y, size=None, both=False):
    images, weights = turned(group, y, size or (400 if group.arguments[0] == 2 else 26))
    if both:
        firsts = turned(group, x, size)[0].flatten(0, 1)
        terms = plain(base, firsts, images.flatten(0, 1)).reshape(len(weights), len(x), len(weights), len(y))
        return torch.einsum("g,gihj,h->ij", weights, terms, weights)
    return torch.einsum("ihj,h->ij", plain(base, x, images.flatten(0, 1)).unflatten(1, (len(weights), -1)), weights)


GROUPS = {
    "circle": Rotations(2, columns=[6, 1]),
    "sphere": Orthogonal(3, columns=[2, 0, 5]),
    "plane": Rotations(2, points=3),
    "mirrored plane": Orthogonal(2, columns=[[3, 1], [0, 6], [2, 4]]),
    "space": Rotations(3, points=3),
    "mirrored space": Orthogonal(3, points=3, columns=range(1, 10)),
}
each_group = pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)


def sample(rows):
    return (points(rows, 10) - 0.5).requires_grad_()


@each_group
@pytest.mark.parametrize("name", ["rbf", "matern12", "matern52", "rq"])
def test_closed_forms(group, name):
    base = perturbed(gk.ScaleKernel(ti.tie_lengthscales(PROFILES[name](ard_num_dims=10), group)))
    kernel, x, y = ti.InvariantKernel(base, group), sample(2), sample(3)
    assert kernel.explain(x).startswith("closed form")
    tolerance = 1e-11 if name == "rbf" else 1e-7
    assert_same_gradients(kernel(x, y), by_quadrature(base, group, x, y), [x, y, *base.parameters()], tolerance)


@each_group
@pytest.mark.parametrize("name", ["rbf", "matern32"])
def test_compiled_and_plain_agree_and_are_invariant_and_definite(group, name):
    kernel, x = ti.InvariantKernel(perturbed(PROFILES[name]()), group), sample(72)
    gram, leaves = kernel(x).to_dense(), [x, *kernel.parameters()]
    rows = torch.cat([kernel(row, x[:9]).to_dense() for row in x[:9].split(1)])
    assert_same_gradients(gram[:9, :9], rows, leaves)
    assert_same_gradients(kernel(x, diag=True), kernel(x).to_dense().diagonal(), leaves)
    assert_close(kernel(group.random_images(x), x), gram, 1e-12)
    assert torch.linalg.eigvalsh(gram)[0] > -1e-10
    assert_close(kernel(x.float()), gram, 1e-6)


@each_group
def test_second_derivatives(group):
    kernel, x = ti.InvariantKernel(perturbed(gk.RBFKernel()), group), sample(2)
    assert torch.autograd.gradgradcheck(lambda y: kernel(x, y).to_dense(), [sample(1)])


@each_group
def test_second_derivatives_at_a_zero_vector_are_right_or_nan(group):
    base, x, zero = perturbed(gk.RBFKernel()), sample(2).detach(), torch.zeros(1, 10).double()
    found, expected = (
        torch.autograd.functional.hvp(function, zero, x[:1])[1]
        for function in (
            lambda y: ti.InvariantKernel(base, group)(y, x).to_dense().sum(),
            lambda y: by_quadrature(base, group, y, x).sum(),
        )
    )
    if group.arguments[:2] == (3, 3):
        assert found.isnan().any()
    else:
        assert_close(found, expected)


@pytest.mark.parametrize("dim", [2, 3, 4, 11, 42, 43, 200])
@pytest.mark.parametrize("lengthscale", [1e-4, 0.05, 1])
def test_one_vector_is_a_bessel_function(dim, lengthscale):
    x, base = points(70, dim), gk.RBFKernel().double().initialize(lengthscale=torch.tensor(lengthscale).double())
    lengths = (x.norm(dim=-1) / base.lengthscale.item()).numpy(force=True)
    z, nu = lengths[:, None] * lengths, dim / 2 - 1
    scaled = special.ive(nu, z) if z.max() < 1e9 else (1 - (4 * nu**2 - 1) / (8 * z)) / np.sqrt(2 * np.pi * z)
    logs = special.gammaln(nu + 1) + nu * np.log(2 / z) + np.log(scaled) - (lengths[:, None] - lengths) ** 2 / 2
    found = ti.InvariantKernel(base, Rotations(dim))(x).to_dense().detach()
    np.testing.assert_allclose(found, np.exp(logs), rtol=1e-8, atol=1e-290)


def awkward_shapes(dim):
    line, cross = torch.outer(torch.tensor([1.0, -2, 0.5]), torch.rand(dim)), torch.eye(3, dim)
    triangle = torch.tensor([[2.0, 0, 0], [-1, 3**0.5, 0], [-1, -(3**0.5), 0]])[:, :dim] / 2
    return torch.stack([0 * line, line, cross, -cross, triangle, torch.rand(3, dim)]).flatten(1).double() / 2


@pytest.mark.parametrize("group", [kind(dim, 3) for kind in (Rotations, Orthogonal) for dim in (2, 3)], ids=repr)
@pytest.mark.parametrize("lengthscale", [1, 1e6])
def test_zero_collinear_and_symmetric_shapes(group, lengthscale):
    base, x = gk.RBFKernel().double().initialize(lengthscale=lengthscale), awkward_shapes(group.arguments[0])
    leaves = [x.requires_grad_(), base.raw_lengthscale]
    assert_same_gradients(ti.InvariantKernel(base, group)(x), by_quadrature(base, group, x, x), leaves)


@pytest.mark.parametrize("lengthscale", [1e-3, 1e-6])
@pytest.mark.parametrize("name", ["rbf", "matern12"])
def test_very_short_lengthscales_follow_laplaces_method(lengthscale, name):
    base, x = PROFILES[name]().double(), awkward_shapes(3).requires_grad_()
    base.lengthscale, group = torch.tensor(lengthscale).double(), Rotations(3, 3)
    values = ti.InvariantKernel(base, group)(x, group.random_images(x.detach())).to_dense()
    assert all(part.isfinite().all() for part in torch.autograd.grad(values.sum(), [x, base.raw_lengthscale]))
    shape = x[-1].detach().view(3, 3)
    inertia = shape.square().sum() * torch.eye(3) - shape.T @ shape
    volume = (2 * math.pi) ** 1.5 if name == "rbf" else 8 * math.pi
    expected = volume * lengthscale**3 / inertia.det().sqrt() / (8 * math.pi**2)
    assert values[-1, -1].item() == pytest.approx(expected.item(), rel=1e-3, abs=0)
    assert values[0, 0].item() == pytest.approx(1, abs=1e-12)


@each_group
@pytest.mark.parametrize(
    "make",
    [gk.LinearKernel, lambda: gk.PolynomialKernel(3), lambda: gk.RBFKernel() * gk.LinearKernel(), OwnRadialKernel],
    ids=["linear", "polynomial", "product", "own"],
)
def test_quadrature_for_other_bases(group, make):
    base, x = perturbed(make()), sample(3) / 2
    kernel = ti.InvariantKernel(base, group, commutes=True)
    assert_same_gradients(kernel(x), by_quadrature(base, group, x, x), [x, *base.parameters()], 1e-8)
    assert_close(kernel(group.random_images(x), x), kernel(x).to_dense())


def test_quadrature_for_a_base_that_does_not_commute():
    base, group, x = perturbed(gk.RBFKernel(ard_num_dims=10)), GROUPS["mirrored plane"], sample(3)
    kernel = ti.InvariantKernel(base, group)
    assert kernel.explain(x).startswith("double quadrature")
    assert_same_gradients(kernel(x), by_quadrature(base, group, x, x, 40, both=True), [x, *base.parameters()])


def test_a_rough_base_on_one_vector_of_any_width():
    base, x = ti.ntk.NTKKernel(2), sample(4)
    kernel = ti.InvariantKernel(base, Rotations(10))
    assert_close(kernel(Rotations(10).random_images(x), x), kernel(x).to_dense(), 1e-12)
    images = Rotations(10).random_images(x.repeat(20_000, 1, 1))
    assert_close(kernel(x), base(x, images.flatten(0, 1)).to_dense().unflatten(1, (-1, 4)).mean(1), 3e-3)


def test_a_quadrature_meets_its_tolerance_or_says_so():
    base, x = ti.ntk.NTKKernel(2), sample(3)
    with pytest.raises(ValueError, match="tolerance="):
        ti.InvariantKernel(base, Rotations(2, 3))(x).to_dense()
    group = Rotations(2, 3, tolerance=1e-4)
    assert_close(ti.InvariantKernel(base, group)(x), by_quadrature(base, group, x, x, 5000), 1e-4)


PAIRS = [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("base", "finite", "both"),
    [
        (gk.RBFKernel(), Symmetric(PAIRS) * SignFlips([8]), False),
        (gk.RBFKernel(), SignFlips([[0, 2, 4]]), False),
        (gk.PolynomialKernel(2), Cyclic(PAIRS), False),
        (ti.tie_lengthscales(gk.RBFKernel(ard_num_dims=10), Rotations(2, 3)), Symmetric(PAIRS), True),
        (gk.RBFKernel(active_dims=[0, 1, 2, 3]), Symmetric(PAIRS), True),
    ],
)
def test_rotations_with_a_finite_group(base, finite, both):
    base, rotations, x = perturbed(base), Rotations(2, 3), sample(3)
    firsts = finite.orbit(x) if both else [x]
    expected = torch.stack([by_quadrature(base, rotations, a, b, 60) for a in firsts for b in finite.orbit(x)]).mean(0)
    assert_same_gradients(ti.InvariantKernel(base, rotations * finite)(x), expected, [x, *base.parameters()])


@pytest.mark.parametrize(
    "group",
    [
        Rotations(2, 10) * Symmetric(np.arange(20).reshape(10, 2)),
        Rotations(3) * Rotations(3, columns=[3, 4, 5]) * Symmetric([[0, 1, 2], [3, 4, 5]]),
        Orthogonal(3, 2) * Rotations(3, 2) * Symmetric(range(6, 16)),
    ],
    ids=["ten points", "two vectors", "beside a set"],
)
def test_large_products_are_invariant(group):
    kernel, x = ti.InvariantKernel(perturbed(gk.RBFKernel()), group), points(4, 20) - 0.5
    assert kernel.invariance_error(x) < 1e-10
    assert torch.linalg.eigvalsh(kernel(x).to_dense())[0] > 0


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Rotations(2) * Rotations(2, columns=[1, 2]), "do not commute"),
        (lambda: Rotations(2) * Symmetric([1, 2]), "do not commute"),
        (lambda: Rotations(2) * SignFlips([[0, 1]], center=1), "do not commute"),
        (lambda: Rotations(2, 2) * SignFlips(1), "do not commute"),
        (lambda: Rotations(4, points=2), "from_sampler"),
        (lambda: Rotations(1), "SignFlips"),
        (lambda: Rotations(3, columns=[0, 1]), "3 columns each"),
        (lambda: Rotations(3).orbit(points(3)), "infinity"),
        (lambda: ti.InvariantKernel(gk.PeriodicKernel(), Rotations(5))(points(3, 5)), "from_sampler"),
        (lambda: ti.InvariantKernel(gk.PeriodicKernel(), Rotations(3), commutes=True)(points(3, 3)), "is false"),
        (lambda: circle() * Symmetric(2), "whole product"),
        (
            lambda: ti.InvariantKernel(gk.RBFKernel(), from_sampler(shift, lambda g, x: x[0]))(points(3, 2)).to_dense(),
            "shape",
        ),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


@pytest.mark.parametrize("kind", [ti.GPRegressor, ti.KernelRidge])
def test_estimators_on_named_columns(kind):
    frame = pd.DataFrame(points(80, 4).numpy(force=True) - 0.5, columns=["x1", "x2", "y1", "y2"])
    group, y = Orthogonal(2, columns=[["x1", "y1"], ["x2", "y2"]]), np.hypot(frame.x1 - frame.x2, frame.y1 - frame.y2)
    model, no_symmetry = (kind(given).fit(frame[:30], y[:30]) for given in (group, None))
    assert 1 - model.score(frame[30:], y[30:]) < (1 - no_symmetry.score(frame[30:], y[30:])) / 5
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(frame), model.predict(frame))


@pytest.mark.parametrize("group", [Rotations(3, 2), Symmetric(11), SignFlips(30)], ids=["rotations", "S11", "flips"])
def test_diagnostics(group):
    dim, linear = len(group.columns), gk.LinearKernel().initialize(variance=1.0)
    x = ti.diagnostics.sample_sphere(400, dim)
    found = ti.diagnostics.effective_dimension(linear, group, x.abs().sort().values if dim == 30 else x)
    if dim < 30:
        assert abs(found.residual - (dim - (dim == 11)) / dim**2) < 3 * found.standard_error.residual
    assert found.invariant == 0 or dim == 11
    model = ti.KernelRidge(group, gk.RBFKernel(), 0.01).fit(x[:20], x[:20].square().max(-1).values)
    assert ti.diagnostics.report(model).predicted_gap.value > 0


def shift(random):
    return random.random()


def add(step, x):
    return torch.cat([(x[..., :1] + step) % 1, x[..., 1:]], dim=-1)


def circle(size=8):
    return from_sampler(shift, add, size)


@pytest.mark.parametrize("make", [gk.MaternKernel, gk.PeriodicKernel])
def test_a_sampled_group_gets_the_double_sum_whatever_is_declared(make):
    base, x, group = perturbed(make()), sample(5), circle()
    images = torch.stack([add(step, x) for step in group.sample])
    expected = plain(base, *[images.flatten(0, 1)] * 2).reshape(8, 5, 8, 5).mean((0, 2))
    kernel = ti.InvariantKernel(base, group)
    assert_same_gradients(kernel(x), expected, [x, *base.parameters()])
    assert_close(kernel(x, diag=True), expected.diagonal())
    assert torch.linalg.eigvalsh(ti.ResidualKernel(base, group)(x).to_dense())[0] > -1e-10
    constant = ti.InvariantKernel(gk.RBFKernel(active_dims=[1]), group, commutes=True)
    assert "double sum" in constant.explain(x)


def test_a_larger_sample_is_more_nearly_invariant():
    x = points(20, 2)
    errors = [ti.InvariantKernel(gk.RBFKernel().double(), circle(size)).invariance_error(x) for size in (4, 256)]
    assert 0 < errors[1] < errors[0] / 3
    assert ti.GPRegressor(circle()).fit(x, x[:, 1] ** 2).score(x, x[:, 1] ** 2) > 0.99
