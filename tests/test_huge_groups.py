"""Averages over finite groups that do not list them, against the plain sum."""

import math

import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from oracle import PROFILES, OwnKernel, assert_close, assert_same_gradients, double_sum, perturbed, plain, points
from scipy import special

import torch_invariant as ti
from torch_invariant.averaging import methods
from torch_invariant.groups import (
    Cyclic,
    Dihedral,
    SignedPermutations,
    SignFlips,
    SquareSymmetries,
    Symmetric,
    Translations,
    from_matrices,
)

RADIAL = ["rbf", "matern12", "matern32", "matern52", "rq"]
BLOCKS = [[0, 5], [1, 4], [6, 2]]

# On seven columns. Each has the words that explain must give when sums are ruled out.
GAUSSIAN_GROUPS = {
    "columns": (Symmetric([6, 0, 1, 3]), "a permanent of 4"),
    "blocks": (Symmetric(BLOCKS), "a permanent of 3"),
    "flips": (SignFlips([0, 3, 4, 5], center=[0.1, 0.2, 0.5, 0]), "sign flips of 4"),
    "flipped blocks": (SignFlips(BLOCKS), "sign flips of 3"),
    "signed": (SignedPermutations(BLOCKS), "signed permanent of 3"),
    "signed off centre": (Symmetric(3) * SignFlips(3, center=0.5), "permanent of 3"),
    "disjoint": (Symmetric(3) * SignFlips([3]) * Cyclic([4, 5, 6]), " times "),
    "with one global flip": (Symmetric(4) * SignFlips([[0, 1, 2, 3]]), "a permanent of 4"),
    "flips on a ring": (SignFlips(4) * Cyclic(4), "sign flips of 4"),
}
SHIFT_GROUPS = {
    "ring": Cyclic([4, 0, 1, 3, 8]),
    "blocks": Cyclic([[0, 5], [1, 4], [6, 2], [3, 7]]),
    "dihedral": Dihedral(7),
    "image": Translations((2, 4)),
    "turned image": Translations((3, 3)) * SquareSymmetries(3),
    "beside flips": Cyclic(5) * SignFlips([7, 8]),
}


@pytest.fixture
def only(monkeypatch):
    """Leaves the selector one method, so that it is tested on groups small enough to sum over."""

    def choose(method):
        def by_sum(task, by_sum=methods._by_sum):
            return by_sum(task) if task.listing.order == 1 else []

        monkeypatch.setattr(methods, "_by_sum", by_sum)
        monkeypatch.setattr(methods, "_METHODS", [getattr(methods, method)])
        monkeypatch.setattr(methods.OverReorderings, "cost", lambda *_: 1)

    return choose


def tied(name, group, width):
    return perturbed(gk.ScaleKernel(ti.tie_lengthscales(PROFILES[name](ard_num_dims=width), group)))


def check(base, group, x, y, tolerance=1e-10):
    kernel, leaves = ti.InvariantKernel(base, group), [x.requires_grad_(), y.requires_grad_(), *base.parameters()]
    for other in (x, y):
        assert_same_gradients(kernel(x, other), double_sum(base, group, x, other, left=False), leaves, 10 * tolerance)
    assert_same_gradients(kernel(x, diag=True), kernel(x).to_dense().diagonal(dim1=-2, dim2=-1), leaves)


@pytest.mark.parametrize("name", RADIAL)
@pytest.mark.parametrize("group", GAUSSIAN_GROUPS)
def test_gaussian_forms(only, name, group):
    (group, words), x = GAUSSIAN_GROUPS[group], points(7, 7)
    only("_by_gaussians")
    base = tied(name, group, 7)
    assert words in ti.InvariantKernel(base, group).explain(x)
    check(base, group, x, points(9, 7), 1e-12 if name == "rbf" else 1e-8)


@pytest.mark.parametrize("name", [*PROFILES, "ntk"])
@pytest.mark.parametrize("group", SHIFT_GROUPS.values(), ids=SHIFT_GROUPS)
def test_fft(only, name, group):
    only("_by_fft")
    base, x = ti.ntk.NTKKernel(2) if name == "ntk" else tied(name, group, 9), points(30, 9)
    assert "FFT" in ti.InvariantKernel(base, group).explain(x)
    check(base, group, x, points(33, 9))


@pytest.mark.parametrize(("method", "group"), [("_by_gaussians", SignedPermutations(3)), ("_by_fft", Dihedral(3))])
@pytest.mark.parametrize("name", ["matern52", "rq"])
def test_batches_selected_columns_single_precision_and_second_derivatives(only, method, group, name):
    only(method)
    base = perturbed(PROFILES[name](batch_shape=torch.Size([2]), active_dims=[4, 2, 1, 0]))
    kernel, x, y = ti.InvariantKernel(base, group), points(3, 1, 4, 5), points(2, 5)
    check(base, group, x, y, 1e-8)
    assert kernel(x.float()).to_dense().dtype == torch.float32
    assert_close(kernel(x.float()), kernel(x).to_dense(), 1e-6)
    assert torch.autograd.gradgradcheck(lambda y: kernel(x[0], y).to_dense(), [y])
    expected = torch.autograd.functional.jacobian(lambda y: kernel(x[0], y).to_dense(), y)
    assert_close(torch.func.jacrev(lambda y: kernel(x[0], y).to_dense())(y), expected)


@pytest.mark.parametrize(("method", "group"), [("_by_gaussians", Symmetric(4)), ("_by_fft", Cyclic(4))])
@pytest.mark.parametrize("name", ["rbf", "matern12", "rq"])
@pytest.mark.parametrize("lengthscale", [1e-6, 1e-2, 1e6])
def test_extreme_lengthscales_and_coinciding_points(only, method, group, name, lengthscale):
    only(method)
    base, row = PROFILES[name]().double().initialize(lengthscale=lengthscale), points(4) + 10
    x = torch.stack([row, row.roll(1), row + 1e-6 * points(4), 0 * row, 0 * row + 1])
    expected = double_sum(base, group, x, x)
    assert_close(ti.InvariantKernel(base, group)(x), expected, 1e-8)
    (found,) = torch.autograd.grad(ti.InvariantKernel(base, group)(x).to_dense().sum(), base.raw_lengthscale)
    assert_close(found, torch.autograd.grad(expected.sum(), base.raw_lengthscale)[0], 1e-6)


@pytest.mark.parametrize("alpha", [1e-3, 0.05, 1, 30, 1e4, 1e10])
def test_the_mixture_for_any_alpha(alpha):
    base = gk.RQKernel().double().initialize(alpha=alpha, lengthscale=1.0)
    r = torch.cat([torch.zeros(1), torch.logspace(-6, 8, 300)]).double()
    x = torch.nn.functional.pad(r[:, None], (19, 0))
    found = ti.InvariantKernel(base, SignFlips(19))(x[:1], x).to_dense()[0]
    assert_close(found, torch.exp(-alpha * torch.log1p(r * r / (2 * alpha))), 1e-8)


@pytest.mark.parametrize("nu", [0.1, 0.5, 1, 2.5, 3.7, 25])
def test_matern_of_any_smoothness(nu):
    kernel, r = ti.GeneralMaternKernel(nu).double().initialize(lengthscale=1.0), np.geomspace(1e-9, 50, 300)
    z = math.sqrt(2 * nu) * r
    expected = 2 ** (1 - nu) / special.gamma(nu) * z**nu * special.kv(nu, z)
    assert_close(kernel(torch.zeros(1).double(), torch.tensor(r)).to_dense()[0], expected, 1e-8)
    assert_close(kernel(points(3, 2), diag=True), [1, 1, 1], 1e-14)


@pytest.mark.parametrize("group", [Symmetric(3), Symmetric(7)], ids=repr)
def test_matern_of_any_smoothness_is_a_base_like_any_other(group):
    ours, theirs = (
        ti.tie_lengthscales(kind(1.5, ard_num_dims=8), group).double()
        for kind in (ti.GeneralMaternKernel, gk.MaternKernel)
    )
    x = points(4, 8).requires_grad_()
    assert "double" not in ti.InvariantKernel(ours, group).explain(x)
    assert_same_gradients(ti.InvariantKernel(ours, group)(x), double_sum(theirs, group, x, x, left=False), [x], 1e-7)


@pytest.mark.parametrize(
    "group", [Symmetric(3) * SignFlips([3], center=1), from_matrices([[[0, -1], [1, -1]]])], ids=repr
)
def test_a_linear_base_takes_the_mean_images(only, group):
    only("_by_mean_image")
    base, x = perturbed(gk.LinearKernel(ard_num_dims=4)), points(5, 4).requires_grad_()
    assert_same_gradients(ti.InvariantKernel(base, group)(x), double_sum(base, group, x, x), [x, *base.parameters()])
    assert_close(ti.ResidualKernel(base, group)(x), plain(base, *[x - group.orbit(x).mean(0)] * 2))


@pytest.mark.parametrize("columns", [[0], [1, 3], [4, 5]])
@pytest.mark.parametrize("make", [gk.MaternKernel, gk.PeriodicKernel, lambda **o: gk.ScaleKernel(gk.RQKernel(**o))])
def test_a_base_that_reads_few_columns_sums_over_their_images(columns, make):
    base, group, x = perturbed(make(active_dims=columns)), Symmetric(5), points(3, 6).requires_grad_()
    assert_same_gradients(ti.InvariantKernel(base, group)(x), double_sum(base, group, x, x), [x, *base.parameters()])


def test_one_block_of_52_is_the_set_kernel():
    base, x = perturbed(gk.RBFKernel(active_dims=[0, 1])), points(6, 104)
    kernel = ti.InvariantKernel(base, Symmetric(np.arange(104).reshape(52, 2)))
    assert kernel.expression(x).terms == 52**2
    assert_close(kernel(x), plain(base, *[x.reshape(-1, 2)] * 2).reshape(6, 52, 6, 52).mean((1, 3)))


def test_factors_on_fixed_columns_stay_outside():
    inside, outside = perturbed(gk.RBFKernel(active_dims=range(12))), perturbed(gk.PeriodicKernel(active_dims=[12]))
    group, x = Symmetric(12), points(4, 13)
    assert_close(
        ti.InvariantKernel(inside * outside, group)(x),
        ti.InvariantKernel(inside, group)(x).to_dense() * plain(outside, x, x),
    )


def test_factors_that_do_not_keep_each_other_are_not_split():
    base, group, x = perturbed(gk.RBFKernel()), Cyclic(7) * Symmetric(2), points(3, 7)
    assert_close(ti.InvariantKernel(base, group)(x), double_sum(base, group, x, x, left=False))


HUGE = {
    "S12": (Symmetric(12), "permanent"),
    "S16": (Symmetric(16), "permanent"),
    "signed 10": (SignedPermutations(10), "signed permanent"),
    "flips 100": (SignFlips(100), "sign flips"),
    "two sets": (Symmetric(9) * Symmetric(range(9, 18)), "times"),
    "images": (Translations((20, 20)) * SquareSymmetries(20), "FFT"),
}


@pytest.mark.parametrize(("group", "words"), HUGE.values(), ids=HUGE)
@pytest.mark.parametrize("name", ["rbf", "matern32"])
def test_huge_groups_are_invariant_and_definite(group, words, name):
    base, x = perturbed(PROFILES[name]()), points(6, len(group.columns)) * 4 / len(group.columns) ** 0.5
    kernel = ti.InvariantKernel(base, group, normalize=True)
    assert words in kernel.explain(x)
    gram = kernel(torch.cat([x, group.random_images(x)])).to_dense()
    assert_close(gram[6:], gram[:6])
    assert_close(gram.diagonal(), torch.ones(12))
    assert torch.linalg.eigvalsh(gram)[0] > -1e-10
    assert_close(ti.ResidualKernel(base, group)(x), plain(base, x, x) - ti.InvariantKernel(base, group)(x).to_dense())


@pytest.mark.parametrize(
    ("base", "group"),
    [(gk.RBFKernel(), Symmetric(17)), (gk.RBFKernel(ard_num_dims=12), Symmetric(12)), (OwnKernel(30), SignFlips(30))],
)
def test_what_has_no_method_is_refused(base, group):
    with pytest.raises(ValueError, match=r"order.*subgroup"):
        ti.InvariantKernel(base, group)(points(3, len(group.columns)))


def test_a_closed_form_too_long_to_finish_is_refused():
    with pytest.raises(ValueError, match=r"limit.*fewer points"):
        ti.InvariantKernel(gk.MaternKernel(), Symmetric(16))(points(2000, 16)).to_dense()


def error_of(model, target, x, n):
    return (model.fit(x[:n], target(x[:n])).predict(x[n:]) - target(x[n:]).numpy(force=True)).std()


def test_s10_cuts_the_error_to_under_a_third():
    x, target = points(300, 10), lambda x: torch.sin(4 * x).sum(-1) + x.std(-1)
    errors = [error_of(ti.GPRegressor(group), target, x, 60) for group in (Symmetric(10), None)]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize(
    ("model", "n"),
    [(ti.GPRegressor(SignedPermutations(10)), 40), (ti.GPRegressor(SignFlips(100), gk.RBFKernel()), 120)],
    ids=["signed", "flips"],
)
def test_signed_groups_fit_and_predict(model, n):
    x, target = points(n + 100, len(model.group.columns)) * 2 - 1, lambda x: x.square().sum(-1)
    assert error_of(model, target, x, n) < target(x).std() / 3


def test_normalising_an_average_below_the_range_of_the_precision():
    x, base = 2 + points(3, 200).float() / 20, gk.RBFKernel()
    single, double = (ti.InvariantKernel(base, SignFlips(200), normalize=True)(rows) for rows in (x, x.double()))
    assert_close(single, double.to_dense(), 1e-6)
    assert_close(single, plain(base.double(), x.double(), x.double()), 1e-4)  # every other image is far away
    with pytest.raises(ValueError, match="too small to normalise"):
        ti.InvariantKernel(base, SignFlips(600), normalize=True)(x.repeat(1, 3)).to_dense()


def test_a_fit_starts_well_where_the_average_is_a_billion_times_smaller():
    x, group, target = points(90, 40) * 2 - 1, SignFlips(40), lambda x: x.square().sum(-1)
    model = ti.InvariantGP(x[:60], target(x[:60]), group, gk.RBFKernel().initialize(lengthscale=0.2))
    assert model.covar_module.base_kernel(x, diag=True).mean() < 1e-9
    assert ti.fit(model).converged
    assert (model(x[60:]).mean - target(x[60:])).std() < target(x).std() / 3


@pytest.mark.parametrize(
    "group", [Translations((6, 20)), Cyclic(67), Translations((2, 3, 9))], ids=lambda g: str(g.order)
)
def test_the_fft_at_mixed_and_prime_sides(only, group):
    only("_by_fft")
    base, x = perturbed(gk.MaternKernel(0.5)), points(9, group.order) / 5
    x = torch.cat([x, group.random_images(x[:2])])
    check(base, group, x, points(70, group.order) / 5)
    kernel = ti.InvariantKernel(base, group)
    assert_close(kernel(x.float()), kernel(x).to_dense(), 1e-5)
    found, expected = (
        torch.autograd.functional.hvp(lambda x, gram=gram: gram(x).sum(), x[:8], x[1:9])[1]
        for gram in (lambda a: kernel(a, x + 0.1).to_dense(), lambda a: double_sum(base, group, a, x + 0.1, left=False))
    )
    assert_close(found, expected)
    spoilt = kernel(x.detach().index_fill(0, torch.tensor(0), torch.nan)).to_dense()
    assert spoilt[0].isnan().all()
    assert_close(spoilt[1:, 1:], kernel(x[1:]).to_dense())


@pytest.mark.parametrize("group", [Symmetric(6), Symmetric(7), SignFlips(9), SignedPermutations(4) * Cyclic([4, 5, 6])])
def test_the_method_does_not_follow_the_value_of_alpha(group):
    def method(alpha):
        kernel = ti.InvariantKernel(gk.RQKernel().initialize(alpha=alpha), group)
        return kernel.explain(points(1, 9)).partition(", for each")[0]

    assert len({method(alpha) for alpha in (0.01, 1.0, 100.0, 1e6)}) == 1
