"""Symmetric functions to maximise, and a loop of Bayesian optimisation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.mlls import ExactMarginalLogLikelihood

from torch_invariant.groups import Cyclic, Group, SignedPermutations, Symmetric


class Task(NamedTuple):
    function: Callable
    group: Group
    low: float
    high: float
    best: list


def bumps(group, centres, width):
    """Gaussian bumps of falling height at every image of the centres."""
    images = group.orbit(torch.tensor(centres, dtype=torch.float64))
    heights = 1 - 0.3 * torch.arange(len(centres))
    return lambda x: (heights * (-(x[..., None, None, :] - images).square().sum(-1) / (2 * width**2)).exp()).sum(
        (-2, -1)
    )


def coverage(x):
    """Minus the mean squared distance from a line to the nearest of some sensors."""
    return -(torch.linspace(0, 1, 401).to(x)[:, None] - x[..., None, :]).square().amin(-1).mean(-1) * 100


def ackley(x):
    return 20 * (-0.2 * x.square().mean(-1).sqrt()).exp() + (2 * math.pi * x).cos().mean(-1).exp()


def styblinski_tang(x):
    return -(x**4 - 16 * x**2 + 5 * x).sum(-1) / 2


def ripples(x):
    return (2 * x).cos().sum(-1) - x.square().sum(-1) / 4


S4, C4, B3 = Symmetric(4), Cyclic(4), SignedPermutations(3)
FOUR, RING = [[-4, -1.4, 1.3, 4], [-2.5, 0.5, 3, 4.5], [-3, -2.5, -0.5, 2]], [[-3, 2, 3.5, -1], [1, -2, 0, 3]]
TASKS = {
    # The best point of these three lies off every mirror plane.
    "three bumps, S4": Task(bumps(S4, FOUR, 1), S4, -5, 5, FOUR[0]),
    "two bumps, C4": Task(bumps(C4, RING, 2), C4, -5, 5, RING[0]),
    "four sensors, S4": Task(coverage, S4, 0, 1, [0.125, 0.375, 0.625, 0.875]),
    # The group fixes the best point of these.
    "Ackley, S4": Task(ackley, S4, -5, 10, [0.0] * 4),
    "Styblinski-Tang, S4": Task(styblinski_tang, S4, -5, 5, [-2.903534] * 4),
    "ripples, signed permutations": Task(ripples, B3, -5, 5, [0.0] * 3),
}


def search(task, make_model, seed, starts, steps):
    """The regret after each evaluation."""
    torch.manual_seed(seed)
    bounds = torch.tensor([[task.low], [task.high]], dtype=torch.float64).repeat(1, len(task.best))
    X = task.low + (task.high - task.low) * torch.rand(starts, len(task.best), dtype=torch.float64)
    for _ in range(steps):
        Y = task.function(X)[:, None]
        model = make_model(X, Y, task.group, bounds)
        fit_gpytorch_mll_scipy(ExactMarginalLogLikelihood(model.likelihood, model), options={"ftol": 1e-4})
        acquisition = LogExpectedImprovement(model.eval(), Y.max())
        options = {"maxiter": 15, "sample_around_best": True}
        X = torch.cat(
            [X, optimize_acqf(acquisition, bounds, 1, 4, 256, options, retry_on_optimization_warning=False)[0]]
        )
    return (peak(task) - task.function(X).cummax(0).values).numpy()


def peak(task):
    """Overlapping bumps shift the best point a little."""
    x = torch.tensor(task.best, dtype=torch.float64, requires_grad=True)
    start, optimiser = task.function(x).item(), torch.optim.LBFGS([x], line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        (value := -task.function(x)).backward()
        return value

    if math.isfinite(loss().item() + x.grad.sum().item()):
        optimiser.step(loss)
    return max(start, task.function(x).item())
