"""Times the default fit on the grid-stability data beside the same model written by hand in GPyTorch.

The hand-written model gets every help: a single sum, log-scale parameters, our starting values and optimiser
settings, and Cholesky.

Usage: TORCH_INVARIANT_DATA=folder python benchmarks/grid_fit.py
"""

import sys
import time
from pathlib import Path
from statistics import median

import gpytorch
import numpy as np
import torch
from cases import fit_by_lbfgs

import torch_invariant as ti

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from real_data import grid_stability

GROUP = ti.groups.Symmetric([[1, 5, 9], [2, 6, 10], [3, 7, 11]])
TIES = [0, 1, 1, 1, 2, 3, 3, 3, 4, 5, 5, 5]
ORDERS = GROUP.orbit(torch.arange(12))


class HandWrittenKernel(gpytorch.kernels.Kernel):
    def __init__(self):
        super().__init__()
        self.matern = gpytorch.kernels.MaternKernel(2.5).initialize(lengthscale=1.0).requires_grad_(False)
        self.log_lengthscales = torch.nn.Parameter(torch.full((6,), np.log(12) / 2))
        self.log_scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x1, x2, **params):
        x1, x2 = (x / self.log_lengthscales.exp()[TIES] for x in (x1, x2))
        return self.log_scale.exp() * sum(self.matern.forward(x1, x2[:, order], **params) for order in ORDERS) / 6


class HandWrittenGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        floor = gpytorch.constraints.GreaterThan(1e-8, torch.exp, torch.log, initial_value=1e-2)
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(noise_constraint=floor))
        self.mean, self.kernel = gpytorch.means.ConstantMean(), HandWrittenKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def fit_by_hand(X, y):
    augmented = X[:, ORDERS].reshape(-1, 12)

    def scaled(rows):
        return torch.tensor((rows - augmented.mean(axis=0)) / augmented.std(axis=0))

    x, targets = scaled(X), torch.tensor((y - y.mean()) / y.std())
    model = HandWrittenGP(x, targets).double()
    fit_by_lbfgs(model)
    return lambda rows: model.eval()(scaled(rows)).mean.numpy(force=True) * y.std() + y.mean()


def fit_ours(X, y):
    return ti.GPRegressor(GROUP).fit(X, y).predict


X, y = (table.to_numpy() for table in grid_stability())
times, errors = {fit_ours: [], fit_by_hand: []}, {}
with gpytorch.settings.max_cholesky_size(10**9):
    for fit in 3 * list(times):
        start = time.perf_counter()
        predict = fit(X[:1000], y[:1000])
        times[fit].append(time.perf_counter() - start)
        errors[fit] = np.sqrt(np.mean((predict(X[-2000:]) - y[-2000:]) ** 2))
for fit, seconds in times.items():
    print(f"- {fit.__name__}: {median(seconds):.2f} s (first run {seconds[0]:.2f} s), test RMSE {errors[fit]:.5f}")
print(f"- ratio: {median(times[fit_by_hand]) / median(times[fit_ours]):.1f}×")
