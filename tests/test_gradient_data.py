import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from oracle import GROUPS, PROFILES, assert_close, assert_same_gradients, perturbed, points

import torch_invariant as ti
from torch_invariant import groups
from torch_invariant.averaging.derivatives import Derivatives, Sites
from torch_invariant.kernels.describe import describe
from torch_invariant.models import gradient_gp

S3 = groups.Symmetric(3)


def by_autograd(kernel, x, y):
    """The covariance of the value and the gradient at one point with those at another."""

    def with_gradient(function, point):
        return torch.cat([function(point)[..., None], torch.autograd.functional.jacobian(function, point, True)], -1)

    return with_gradient(lambda b: with_gradient(lambda a: kernel(a[None], b[None]).to_dense()[0, 0], x), y)


@pytest.mark.parametrize("name", ["rbf", "matern32", "matern52", "rq"])
@pytest.mark.parametrize("group", ["symmetric", "off-centre", "rotations"])
def test_the_blocks_are_the_kernels_derivatives_also_at_distance_zero(name, group):
    group = GROUPS[group]
    base = perturbed(gk.ScaleKernel(ti.tie_lengthscales(PROFILES[name](ard_num_dims=4), group)))
    x, kernel = points(2, 4), ti.InvariantKernel(base, group)
    derivatives = Derivatives.of(describe(base, x), group.on(4), group.on(4).mean_image(x[0]))
    sites = derivatives.scaled(Sites(x, torch.eye(4).double().expand(2, 4, 4), True))
    blocks = derivatives.covariance(sites, derivatives.orbits(sites))
    for j in (0, 1):
        assert_close(blocks[0, :, j], by_autograd(kernel, x[0], x[j]))
    assert_close(derivatives.variances(sites).flatten(), blocks.reshape(10, 10).diagonal())


def target(x):
    return np.sin(3 * x).sum(axis=1) + x.prod(axis=1), 3 * np.cos(3 * x) + x.prod(axis=1, keepdims=True) / x


def test_the_likelihood_and_the_posterior_are_those_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(gradient_gp, "_BLOCK_NUMBERS", 300)
    sites, new, targets = Sites(points(7, 3), points(7, 2, 3), True), points(9, 3), points(7, 3)
    model = gradient_gp.GradientGP(perturbed(gk.ScaleKernel(gk.RQKernel())), S3, sites, targets)
    derivatives, at_new = model._derivatives(), Sites(new, torch.eye(3).double().expand(9, 3, 3), True)

    def covariance(a, b):
        return (
            derivatives.covariance(derivatives.scaled(a), derivatives.orbits(derivatives.scaled(b)))
            .flatten(2)
            .flatten(0, 1)
        )

    gram, errors = covariance(sites, sites) + model._noise(sites).diag(), model._centred(targets).flatten()
    expected = -torch.distributions.MultivariateNormal(0 * errors, gram).log_prob(errors) / 21
    assert_same_gradients(model.loss(sites, targets), expected, model.parameters(), 1e-6)
    model.condition(sites, targets)
    (values, gradients), cross = model.predict(new), covariance(at_new, sites)
    assert_close(torch.column_stack([values - model.mean, gradients]).flatten(), cross @ gram.inverse() @ errors, 1e-7)
    posterior = covariance(at_new, at_new) - cross @ gram.inverse() @ cross.T
    assert_close(model.variances(at_new).flatten(), posterior.diagonal() + model._noise(at_new), 1e-7)


def test_gradients_teach_more_than_values_alone():
    x, new = points(10, 3).numpy(force=True), points(200, 3).numpy(force=True)
    (y, slopes), (truth, true_slopes) = target(x), target(new)
    values, alone, both = (ti.GradientRegressor(S3).fit(x, *given) for given in ([y], [None, slopes], [y, slopes]))
    errors = [np.std(model.predict(new) - truth) for model in (values, alone, both)]
    assert max(errors[1:]) < errors[0] / 2
    mean, std = both.predict_gradients(new, return_std=True)
    assert np.mean(np.abs(mean - true_slopes) < 2 * std) > 0.8
    np.testing.assert_allclose(both.predict_gradients(new[:, ::-1]), mean[:, ::-1], atol=1e-6)
    assert (values.predict(x, return_std=True)[1] < 0.2).all()


def test_a_feature_map():
    def lengths(x):
        return x.unflatten(1, (3, 2)).norm(dim=-1)

    def data(count):
        x = points(count, 6).requires_grad_()
        y = torch.sin(2 * lengths(x)).sum(-1)
        return x, y, torch.autograd.grad(y.sum(), x)[0]

    model, (x, y, slopes) = ti.GradientRegressor(S3, gk.RBFKernel(), lengths).fit(*data(12)), data(50)
    assert_close(torch.tensor(model.predict(x)), y, 0.01)
    assert_close(torch.tensor(model.predict_gradients(x)), slopes, 0.05)


@pytest.mark.parametrize(
    ("kernel", "given", "cause"),
    [
        (gk.MaternKernel(0.5), {"gradients": points(5, 3)}, "too rough"),
        (gk.RBFKernel(ard_num_dims=3), {"gradients": points(5, 3)}, "tie_lengthscales"),
        (None, {"gradients": points(5, 2)}, "shape of X"),
        (None, {}, "or both"),
    ],
)
def test_refusals(kernel, given, cause):
    with pytest.raises(ValueError, match=cause):
        ti.GradientRegressor(S3, kernel).fit(points(5, 3), **given)
