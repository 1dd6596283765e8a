"""Compares models for Bayesian optimisation under a symmetry, by their simple regret.

Usage: python benchmarks/optimisation.py [model ...]. It takes about five minutes for each model.
"""

import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import gpytorch
import numpy as np
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from scipy import stats

import torch_invariant as ti

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from search import TASKS, search

SEEDS, STARTS, STEPS = range(10), 6, 30


class Sorted(gpytorch.kernels.Kernel):
    """The base on one image from each orbit. For permutations that is the sorted row."""

    def __init__(self, base, group):
        super().__init__()
        self.base, self.group = base, group

    def forward(self, x1, x2, **params):
        def image(x):
            orbit = self.group.orbit(x)
            best = (orbit @ torch.arange(1, x.shape[-1] + 1).to(x)).argmax(0, keepdim=True)
            return orbit.take_along_dim(best[..., None], 0)[0]

        return self.base.forward(image(x1), image(x2), **params)


class Maximum(Sorted):
    """The maximum over the orbit, projected to be definite on the data and extended from there (Bardou et al.)."""

    def forward(self, x1, x2, diag=False, **params):
        def maximum(x):
            images = self.group.orbit(self.data).flatten(0, 1)
            return self.base.forward(x, images).unflatten(-1, (self.group.order, -1)).amax(-2)

        gram = maximum(self.data)
        values, vectors = torch.linalg.eigh(gram.detach())
        basis = vectors[:, values > 1e-8 * values[-1]]
        a, b = maximum(x1) @ basis, torch.linalg.solve(basis.T @ gram @ basis, basis.T).T
        return (a * (maximum(x2) @ b)).sum(-1) if diag else a @ (maximum(x2) @ b).mT


def build(name, X, Y, group, bounds):
    if name == "plain":
        return SingleTaskGP(X, Y, input_transform=Normalize(X.shape[-1], bounds=bounds))
    model = ti.bayesopt.InvariantSingleTaskGP(X, Y, group, bounds)
    if name == "averaged":
        model.covar_module.normalize = False
        model.covar_module = gpytorch.kernels.ScaleKernel(model.covar_module).double()
    elif name == "sorted":
        kernel = Sorted(get_covar_module_with_dim_scaled_prior(X.shape[-1]), group)
        model = SingleTaskGP(X, Y, covar_module=kernel, input_transform=model.input_transform)
    elif name == "maximum":
        kernel = Maximum(model.covar_module.base_kernel, group)
        kernel.data = model.input_transform.transform(X)
        model = SingleTaskGP(X, Y, covar_module=kernel, input_transform=model.input_transform)
    return model


def run(job):
    task, name, seed = job
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    start = time.process_time()
    regrets = search(TASKS[task], lambda *data: build(name, *data), seed, STARTS, STEPS)
    return regrets, time.process_time() - start


def summarise(regrets):
    """``regrets[task, model]`` has a row for each seed."""
    names = list(dict.fromkeys(name for _, name in regrets))
    print("| task |", " | ".join(names), "| evaluations to match plain | p, worse than plain | p, worse than sorted |")
    for task in TASKS:
        ours, final = regrets[task, "normalised"], {name: regrets[task, name][:, -1] for name in names}
        matched = np.flatnonzero(np.median(ours, axis=0) <= np.median(final["plain"]))
        worse = [stats.mannwhitneyu(ours[:, -1], final[n], alternative="greater").pvalue for n in ("plain", "sorted")]
        cells = [*(f"{np.median(final[n]):.3g}" for n in names), f"{matched[0] + 1}" if len(matched) else "never"]
        print("|", task, "|", " | ".join([*cells, *(f"{p:.2f}" for p in worse)]), "|")


if __name__ == "__main__":
    models = sys.argv[1:] or ["plain", "averaged", "normalised", "sorted", "maximum"]
    regrets = {}
    with ProcessPoolExecutor() as pool:
        for name, task in product(models, TASKS):
            curves, times = zip(*pool.map(run, [(task, name, seed) for seed in SEEDS]), strict=True)
            regrets[task, name] = np.array(curves)
            step, regret = np.median(times) / STEPS, np.median(regrets[task, name][:, -1])
            print(f"{task}, {name}: {step:.3f} s a step, regret {regret:.3g}", flush=True)
    summarise(regrets)
