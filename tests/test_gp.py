import pickle
from copy import deepcopy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel

import torch_invariant as ti
from torch_invariant.groups import Symmetric


def sample(n=30, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(n, 3, generator=generator, dtype=dtype)
    return x, torch.sin(4 * x).sum(-1) + 0.05 * torch.randn(n, generator=generator, dtype=dtype)


def dense_posterior(model, x):
    """Mean and covariance from the plain double sum and a dense solve."""
    (train_x,), y = model.train_inputs, model.train_targets

    def k(a, b):
        terms = [model.base_kernel(g, h).to_dense() for g in model.group.orbit(a) for h in model.group.orbit(b)]
        return model.covar_module.outputscale * torch.stack(terms).mean(0)

    gain = torch.linalg.solve(k(train_x, train_x) + model.likelihood.noise * torch.eye(len(y)), k(train_x, x)).T
    constant = model.mean_module.constant
    return constant + gain @ (y - constant), k(x, x) - gain @ k(train_x, x)


@pytest.mark.parametrize(
    "base", [lambda: None, lambda: RBFKernel(ard_num_dims=3), lambda: LinearKernel() + MaternKernel(1.5)]
)
@pytest.mark.parametrize("n", [30, 850])
@torch.no_grad()
def test_the_posterior_is_the_dense_one(base, n):
    model, x = ti.InvariantGP(*sample(n), Symmetric(3), base()).eval(), sample(7, seed=1)[0]
    mean, covariance = dense_posterior(model, x)
    torch.testing.assert_close(model(x).mean, mean)
    torch.testing.assert_close(model(x).variance, covariance.diagonal())
    torch.testing.assert_close(model(x).covariance_matrix, covariance)


def test_it_trains_in_an_ordinary_loop():
    x, y = sample(dtype=torch.float32)
    model = ti.InvariantGP(x, y, Symmetric(3))
    likelihood, optimiser = (
        gpytorch.ExactMarginalLogLikelihood(model.likelihood, model),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    losses = []
    for _ in range(80):
        optimiser.zero_grad()
        losses.append(-likelihood(model(x), y))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1].item() == pytest.approx(ti.fit(ti.InvariantGP(x, y, Symmetric(3))).loss, abs=0.02)
    assert model.eval()(x + 0.1).mean.dtype == torch.float32


def test_changed_hyperparameters_and_precision_leave_no_stale_cache():
    model, x = ti.InvariantGP(*sample(), Symmetric(3)).eval(), sample(7, seed=1)[0]
    model(x)
    model.base_kernel.lengthscale = 0.3
    torch.testing.assert_close(model(x).mean, dense_posterior(model, x)[0])
    model.likelihood.noise = 0.5
    expected = dense_posterior(model, x)[0]
    torch.testing.assert_close(model(x).mean, expected)
    torch.testing.assert_close(model.float()(x).mean, expected.float())


def test_copies_and_fantasies_after_a_prediction():
    (x, y), (x_new, y_new) = sample(), sample(4, seed=1)
    model = ti.InvariantGP(x, y, Symmetric(3))
    ti.fit(model)
    expected = model(x_new).mean
    restored = ti.InvariantGP(x, y, Symmetric(3)).eval()
    restored.load_state_dict(model.state_dict())
    for copied in (deepcopy(model), pickle.loads(pickle.dumps(model)), restored):
        torch.testing.assert_close(copied(x_new).mean, expected)
    fantasy = model.get_fantasy_model(x_new, torch.stack([y_new, y_new + 1]))
    restored.set_train_data(torch.cat([x, x_new]), torch.cat([y, y_new + 1]), strict=False)
    torch.testing.assert_close(fantasy(x + 0.1).mean[1], restored(x + 0.1).mean)
    torch.testing.assert_close(fantasy(x + 0.1).variance[1], restored(x + 0.1).variance)


def test_batches_of_targets_and_of_test_points():
    (x, y), x_new = sample(), sample(20, seed=1)[0]
    batched = ti.InvariantGP(x, torch.stack([y, 10 * y.square()]), Symmetric(3)).eval()
    alone = ti.InvariantGP(x, 10 * y.square(), Symmetric(3)).eval()
    torch.testing.assert_close(batched(x_new).mean[1], alone(x_new).mean)
    torch.testing.assert_close(batched(x_new.view(5, 1, 4, 3)).variance[:, 1].flatten(), alone(x_new).variance)
    torch.testing.assert_close(alone(x_new.view(5, 4, 3)).mean.flatten(), alone(x_new).mean)
    assert ti.fit(batched).converged


def test_variances_of_tiny_targets_are_not_rounded_up():
    (x, y), x_new = sample(), sample(7, seed=1)[0]
    small, usual = (ti.InvariantGP(x, unit * y, Symmetric(3)).eval() for unit in (1e-9, 1))
    torch.testing.assert_close(small.likelihood(small(x_new)).stddev * 1e9, usual.likelihood(usual(x_new)).stddev)


def test_only_untouched_lengthscales_start_from_the_data():
    x, y = sample()
    chosen, frozen = RBFKernel().initialize(lengthscale=2.0), RBFKernel().requires_grad_(False)
    model = ti.InvariantGP(1000 * x, y, Symmetric(3), RBFKernel() + chosen + frozen)
    lengthscales = [part.lengthscale.item() for part in model.base_kernel.kernels]
    assert lengthscales == pytest.approx([500, 2, np.log(2)], rel=0.1)


@pytest.mark.usefixtures("_on_the_cpu")
def test_it_takes_arrays_and_keeps_its_own_copy():
    x, y = (values.numpy(force=True) for values in sample())
    model = ti.InvariantGP(x, y.tolist(), Symmetric(3)).eval()
    expected = ti.InvariantGP(*sample(), Symmetric(3)).eval()([[0.1, 0.2, 0.3]]).mean
    x[:] = 0
    torch.testing.assert_close(model([[0.1, 0.2, 0.3]]).mean, expected)
    with pytest.raises(ValueError, match=r"\(\.\.\., m, 3\)"):
        model(torch.zeros(2, 4))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x / (x < 0.9), y), "train_x holds NaN or infinity"),
        (lambda x, y: (x, (y - 1).sqrt()), "train_y holds NaN or infinity"),
        (lambda x, y: (x[:0], y[:0]), "empty"),
        (lambda x, y: (x, y[1:]), "one target for each row"),
        (lambda x, y: (x, y[:, None]), "one target for each row"),
        (lambda x, y: (x[:, :2], y), "too narrow"),
    ],
)
def test_bad_data_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        ti.InvariantGP(*spoil(*sample()), Symmetric(3))


def fixed_noise(model, variance):
    model.likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(model.train_targets, variance))


CHANGES = {
    "fixed noise": lambda model: setattr(model.likelihood, "noise", torch.full_like(model.train_targets, 0.5)),
    "likelihood": lambda model: fixed_noise(model, 0.5),
    "smoothness": lambda model: setattr(model.base_kernel, "nu", 0.5),
    "group": lambda model: setattr(model.covar_module.base_kernel, "group", Symmetric(2)),
    "normalize": lambda model: setattr(model.covar_module.base_kernel, "normalize", True),
    "targets": lambda model: model.train_targets.data.mul_(2),
    "inputs": lambda model: model.train_inputs[0].mul_(2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_after_a_prediction_takes_effect(change):
    (x, y), (new, _) = sample(), sample(4, seed=1)
    used, fresh = (ti.InvariantGP(x, y, Symmetric(3)) for _ in range(2))
    for model in (used, fresh):
        fixed_noise(model, 0.01)
    before = used.eval()(new).mean
    change(used)
    change(fresh)
    found, expected = used(new), fresh.eval()(new)
    assert (found.mean - before).abs().max() > 1e-3
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance), rtol=0, atol=1e-12)


def test_a_model_follows_the_network_of_its_tangent_kernel():
    (x, y), (new, _) = sample(), sample(4, seed=1)
    net = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    model = ti.InvariantGP(x, y, Symmetric(2), ti.ntk.EmpiricalNTKKernel(net)).eval()
    model(new)
    net[0].weight.data *= 2
    torch.testing.assert_close(model(new).mean, dense_posterior(model, new)[0])


def test_a_new_solver_takes_effect_and_an_unchanged_model_is_not_factored_again():
    model = ti.InvariantGP(*sample(), Symmetric(3))
    assert model.solve().method == "cholesky"
    strategy = model.prediction_strategy
    model(sample(4, seed=1)[0])
    assert model.prediction_strategy is strategy
    model.solver = "cg"
    assert model.solve().method == "cg"
    model.solver = "nystrom"
    with pytest.raises(ValueError, match="InvariantGP is exact"):
        model.solve()


def with_warp_and_trend(kind):
    class Subclass(kind):
        def forward(self, x):
            prior = super().forward(x.square())
            return type(prior)(prior.mean + 3 * x[..., 0], prior.lazy_covariance_matrix)

    return Subclass


@pytest.mark.parametrize("botorch", [False, True])
def test_a_subclass_predicts_with_its_own_forward(botorch):
    (x, y), (new, _) = sample(), sample(4, seed=1)
    if botorch:
        box = [[-0.5] * 3, [0.5] * 3]  # to which the model scales, so the inputs stay as they are
        kind = with_warp_and_trend(ti.bayesopt.InvariantSingleTaskGP)
        model = kind(x, y[:, None], Symmetric(3), box, outcome_transform=None).eval()
    else:
        model = with_warp_and_trend(ti.InvariantGP)(x, y, Symmetric(3)).eval()
    prior = model.forward(torch.cat([x, new]))
    joint, n = prior.covariance_matrix, len(x)
    gain = torch.linalg.solve(joint[:n, :n] + model.likelihood.noise * torch.eye(n), joint[:n, n:]).T
    found = model(new)
    torch.testing.assert_close(found.mean, prior.mean[n:] + gain @ (y - prior.mean[:n]))
    torch.testing.assert_close(found.variance, (joint[n:, n:] - gain @ joint[:n, n:]).diagonal())
