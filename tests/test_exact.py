"""Cholesky's numbers inside a user's own model, with no settings block."""

import gpytorch
import pytest
import torch
from gpytorch import kernels as gk
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from oracle import OwnGP, assert_close, assert_same_gradients, by_cholesky, double_sum, make_base, plain, points

from torch_invariant import ExactKernel, InvariantKernel, groups
from torch_invariant.linalg.cholesky import Cholesky
from torch_invariant.linalg.exact import ExactDense, ExactSolves
from torch_invariant.linalg.memory import check_memory

SWAP = groups.Symmetric(2)


def check_model(wrapping, n=2000):
    """The likelihood, its gradient, the mean and the variance, each to a millionth of its own size."""
    matern, linear = gk.MaternKernel(2.5).double(), gk.LinearKernel().double()
    matern.lengthscale = 0.3
    ours = InvariantKernel(matern, SWAP)
    scaled = gk.ScaleKernel(ours).double()
    kernel, combine = {
        "bare": (ours, lambda k, a, b: k),
        "scaled": (scaled, lambda k, a, b: scaled.outputscale * k),
        "sum": (ExactKernel(linear + scaled), lambda k, a, b: plain(linear, a, b) + scaled.outputscale * k),
        "product": (ExactKernel(linear * ours), lambda k, a, b: plain(linear, a, b) * k),
    }[wrapping]
    x, new = points(n, 2), points(50, 2)
    y = (4 * x).sin().sum(-1) + 0.01 * torch.randn(n)
    model = OwnGP(x, y, kernel, noise=2e-4)

    def covariance(a, b):  # the base commutes with the swap, and the single sum halves this test's time
        return combine(double_sum(matern, SWAP, a, b, left=False), a, b)

    likelihood, mean, posterior = by_cholesky(covariance, x, y, model.likelihood.noise, new)
    found = model.log_likelihood()
    ours, theirs = (torch.autograd.grad(value, model.parameters()) for value in (found, likelihood))
    torch.testing.assert_close((found, *ours), (likelihood, *theirs), rtol=1e-6, atol=0)
    prediction = model.eval()(new)
    torch.testing.assert_close((prediction.mean, prediction.variance), (mean, posterior.diagonal()), rtol=1e-6, atol=0)


WRAPPINGS = ["bare", "scaled", "sum", "product"]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_exact_by_default(wrapping):
    assert gpytorch.settings.max_cholesky_size.value() == 800  # or something has imported BoTorch
    check_model(wrapping)


def small_model(name="scaled", scaled=False, n=12):
    kernel = InvariantKernel(make_base(name), SWAP)
    model = OwnGP(points(n, 4), points(n), gk.ScaleKernel(kernel) if scaled else kernel)

    def covariance(a, b):
        return double_sum(kernel.base_kernel, SWAP, a, b) * (model.covar_module.outputscale if scaled else 1)

    def expected(new, x=model.train_inputs[0], y=model.train_targets):
        return by_cholesky(covariance, x, y, model.likelihood.noise, new)

    return model, expected


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["scaled", "own-radial"])
def test_fantasy_models(name, scaled):
    (model, expected), new = small_model(name, scaled), points(3, 4)
    x, y = points(2, 4), points(5, 2)
    before = model.eval()(new).mean
    for fantasy in (model.get_fantasy_model(x, y)(new)[4], model.get_fantasy_model(x, y[4])(new)):
        _, mean, covariance = expected(
            new, torch.cat([model.train_inputs[0], x]), torch.cat([model.train_targets, y[4]])
        )
        assert_close(fantasy.mean, mean)
        assert_close(fantasy.covariance_matrix, covariance)
    assert_close(model(new).mean, before, 0)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("first_mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_gradients_of_predictions_in_the_test_inputs(scaled, first_mode):
    (model, expected), new = small_model(scaled=scaled), points(3, 4).requires_grad_()
    with first_mode():
        model.eval()(points(2, 4))
    assert_same_gradients(model(new).mean, expected(new)[1], [new])
    assert_same_gradients(model(new).variance, expected(new)[2].diagonal(), [new])
    assert_same_gradients(model(new).covariance_matrix, expected(new)[2], [new])


@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_of_predictions_in_the_hyperparameters(scaled):
    (model, expected), new = small_model(scaled=scaled), points(3, 4)
    with gpytorch.settings.detach_test_caches(False):
        assert_same_gradients(model.eval()(new).mean, expected(new)[1], model.parameters())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_batch_of_test_sets_and_the_noisy_posterior(scaled):
    (model, expected), new = small_model(scaled=scaled), points(2, 3, 4)
    noisy = model.likelihood(model.eval()(new))
    _, mean, covariance = expected(new[1])
    normal = torch.distributions.MultivariateNormal(mean, covariance + model.likelihood.noise * torch.eye(3))
    assert_close(noisy.variance[1], normal.variance)
    assert_close(noisy.log_prob(new[..., 0])[1], normal.log_prob(new[1, :, 0]))
    assert noisy.rsample(torch.Size([5])).shape == (5, 2, 3)


def test_the_likelihood_has_second_derivatives():
    model, expected = small_model()
    found, right = (
        torch.cat([slope.flatten() for slope in torch.autograd.grad(value, model.parameters(), create_graph=True)])
        for value in (model.log_likelihood(), expected(points(1, 4))[0])
    )
    assert_same_gradients(found, right, model.parameters())


def test_a_batch_of_targets():
    model, expected = small_model()
    x, y, new = model.train_inputs[0], points(3, 12), points(2, 4)
    model.set_train_data(x, y, strict=False)
    assert_same_gradients(model.log_likelihood()[2], expected(new, x, y[2])[0], model.parameters())
    assert_close(model.eval()(new.expand(3, 2, 4)).mean[2], expected(new, x, y[2])[1])


def test_missing_targets_can_be_masked():
    (model, expected), new = small_model(), points(2, 4)
    likelihood, mean, _ = expected(new, model.train_inputs[0][1:], model.train_targets[1:])
    model.train_targets[0] = torch.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        assert_close(model.log_likelihood(), likelihood * 11 / 12)
        assert_close(model.eval()(new).mean, mean)


def test_several_tasks():
    class Multitask(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultitaskMultivariateNormal(x.new_zeros(len(x), 2), self.kernel(x))

    x, y, new, base = points(6, 4), points(6, 2), points(3, 4), make_base("multitask")
    model = Multitask(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(2, has_task_noise=False)).double()
    model.kernel = InvariantKernel(base, SWAP)
    cross, noisy = double_sum(base, SWAP, new, x), double_sum(base, SWAP, x, x) + model.likelihood.noise * torch.eye(12)
    prediction = model.eval()(new)
    assert_close(prediction.mean.flatten(), cross @ torch.linalg.solve(noisy, y.flatten()))
    assert_close(
        prediction.covariance_matrix, double_sum(base, SWAP, new, new) - cross @ torch.linalg.solve(noisy, cross.T)
    )


@pytest.mark.parametrize("columns", [4, 6])
@pytest.mark.parametrize(
    "change",
    [
        lambda k: k + k,
        lambda k: k + k.to_dense(),
        lambda k: (k + k) * 2.5 - k,
        lambda k: (k + k) * k,
        lambda k: (k + k).mT,
        lambda k: (k + k)[1:, :2],
        lambda k: (k + k).expand(2, *k.shape).sum(0),
    ],
)
def test_arithmetic_keeps_the_values_and_the_exact_solves(columns, change):
    x = points(6, 4)
    operator = InvariantKernel(make_base("rbf"), SWAP)(x, x[:columns])
    assert isinstance(change(operator), ExactSolves)
    assert_close(change(operator), change(operator.to_dense()))


def test_a_noise_of_a_wider_batch():
    operator, noise, right = InvariantKernel(make_base("rbf"), SWAP)(points(5, 4)), points(3, 5), points(5, 2)
    matrix = operator.to_dense() + noise.diag_embed()
    for noisy in (operator + DiagLinearOperator(noise), operator.expand(3, 5, 5).add_diagonal(noise)):
        assert_close(noisy.solve(right), matrix.inverse() @ right)
        assert_close(noisy.logdet(), matrix.logdet())
        assert_close(noisy[:, 1:, :2], matrix[:, 1:, :2])


def test_jitter_is_relative_and_only_where_needed():
    matrices = 1e-20 * torch.stack([torch.ones(3, 3), torch.eye(3)]).double()
    factor = Cholesky.of(matrices).factor
    assert_close(1e20 * factor @ factor.mT, 1e20 * matrices, 1e-13)
    assert torch.equal(factor[1], torch.linalg.cholesky(matrices[1]))
    with pytest.warns(NumericalWarning, match="Raise the noise"):
        Cholesky.of(matrices[0] - 1e-8 * matrices[1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Cholesky.of(torch.tensor([[1.0, 2], [2, 1]])), NotPSDError, "not positive semi-definite"),
        (lambda: Cholesky.of(torch.full((2, 2), torch.nan)), NanError, "NaN"),
        (lambda: ExactDense(torch.ones(2, 3)).solve(torch.ones(3)), RuntimeError, "square"),
        (lambda: check_memory(torch.Size([10**7] * 2), torch.float64, torch.device("cpu")), MemoryError, "at most"),
    ],
)
def test_impossible_solves_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
