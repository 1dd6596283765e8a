import gpytorch
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.priors import NormalPrior

import torch_invariant as ti
from torch_invariant.groups import Symmetric
from torch_invariant.models.fitting import negative_log_likelihood


def sample(n=60, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(n, 2, generator=generator, dtype=dtype)
    return x, torch.sin(4 * x).sum(-1) + 0.1 * torch.randn(n, generator=generator, dtype=dtype)


class UsersGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel, likelihood=None):
        super().__init__(x, y, likelihood or GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), kernel
        self.to(x)

    def forward(self, x):
        if self.train_targets.dim() == 2:
            return gpytorch.distributions.MultitaskMultivariateNormal(
                self.mean(x)[:, None].expand(-1, 2), self.kernel(x)
            )
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def gpytorch_loss(model):
    with gpytorch.settings.max_cholesky_size(10_000):
        likelihood = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model.train())
        return -likelihood(model(*model.train_inputs), model.train_targets)


MODELS = {
    "ours": lambda x, y: ti.InvariantGP(x, y, Symmetric(2)),
    "stock, beyond GPyTorch's Cholesky size": lambda x, y: UsersGP(*sample(820), ScaleKernel(RBFKernel())),
    "prior": lambda x, y: UsersGP(x, y, ScaleKernel(RBFKernel(lengthscale_prior=NormalPrior(0.2, 0.01)))),
    "fixed noise": lambda x, y: UsersGP(x, y, RBFKernel(), FixedNoiseGaussianLikelihood(torch.full_like(y, 0.02))),
    "tasks": lambda x, y: UsersGP(
        x,
        torch.stack([y, y.square()], -1),
        MultitaskKernel(ti.InvariantKernel(RBFKernel(), Symmetric(2)), 2),
        MultitaskGaussianLikelihood(2),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fit_reaches_a_stationary_point_of_gpytorchs_own_loss(name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = MODELS[name](*sample())
    result = ti.fit(model)
    assert result.converged
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    loss = gpytorch_loss(model)
    assert result.loss == pytest.approx(loss.item(), abs=1e-8)
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(loss, list(model.parameters()))) < 5e-3


@pytest.mark.parametrize("constraint", [Interval(1, 2), Interval(1, 2, None), GreaterThan(1), GreaterThan(1, None)])
def test_constraints_and_frozen_parameters_hold(constraint):
    model = UsersGP(*sample(), RBFKernel(lengthscale_constraint=constraint).initialize(lengthscale=1.5))
    model.mean.requires_grad_(False)
    ti.fit(model)
    assert 1 <= model.kernel.lengthscale.item() < 1.05
    assert model.mean.constant == 0


def test_restarts_escape_a_poor_start_and_are_repeatable():
    def loss(**settings):
        return ti.fit(UsersGP(*sample(), ScaleKernel(RBFKernel().initialize(lengthscale=0.002))), **settings).loss

    state = torch.get_rng_state()
    assert loss(restarts=8) == loss(restarts=8) < loss() - 0.5
    assert torch.equal(state, torch.get_rng_state())


def test_a_fit_that_is_cut_short_says_so():
    result = ti.fit(ti.InvariantGP(*sample(), Symmetric(2)), max_iterations=1)
    assert not result.converged
    assert "max_iterations" in result.message


def test_single_precision_reaches_the_same_fit():
    x, y = sample()
    single, double = (ti.fit(ti.InvariantGP(x.to(kind), y.to(kind), Symmetric(2))) for kind in (torch.float32, x.dtype))
    assert single.converged
    assert single.loss == pytest.approx(double.loss, abs=5e-3)


def test_an_interrupt_leaves_the_model_as_it_was():
    class Interrupted(UsersGP):
        def forward(self, x):
            if self.kernel.raw_lengthscale.abs() > 0.1:
                raise KeyboardInterrupt
            return super().forward(x)

    model = Interrupted(*sample(), RBFKernel()).eval()
    with pytest.raises(KeyboardInterrupt):
        ti.fit(model)
    assert not model.training
    assert not any(parameter.any() for parameter in model.parameters())


def test_targets_that_share_a_kernel_share_a_factorisation():
    x, y = sample()
    model = ti.InvariantGP(x, y, Symmetric(2))
    losses = []
    for targets in (y, y.square(), torch.stack([y, y.square()])):
        model.set_train_data(targets=targets, strict=False)
        losses.append(negative_log_likelihood(model))
    torch.testing.assert_close(losses[2], (losses[0] + losses[1]) / 2)


def test_long_fits_show_progress(monkeypatch, capsys):
    ti.fit(ti.InvariantGP(*sample(), Symmetric(2)), progress=False)
    monkeypatch.setattr("torch_invariant.progress.QUIET_SECONDS", 0)
    ti.fit(ti.InvariantGP(*sample(), Symmetric(2)))  # not in a log
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    ti.fit(ti.InvariantGP(*sample(), Symmetric(2)), progress=False)
    assert not capsys.readouterr().err
    ti.fit(ti.InvariantGP(*sample(), Symmetric(2)))
    assert "Fitting" in capsys.readouterr().err


def test_what_cannot_be_fitted_is_refused():
    x, y = sample()
    with pytest.raises(TypeError, match="ExactGP"):
        ti.fit(ti.GPRegressor())
    with pytest.raises(ValueError, match="NaN"):
        ti.fit(UsersGP(x, y.log(), RBFKernel()))
    with pytest.raises(ValueError, match="restarts"):
        ti.fit(UsersGP(x, y, RBFKernel()), restarts=-1)
