"""
Bayesian optimisation
=====================

Maximise a function of four interchangeable inputs, with and without knowing that they are.
"""

import matplotlib.pyplot as plt
import numpy as np
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from search import TASKS, search

import torch_invariant as ti

MODELS = {
    "SingleTaskGP": lambda X, Y, group, bounds: SingleTaskGP(X, Y, input_transform=Normalize(4, bounds=bounds)),
    "InvariantSingleTaskGP": ti.bayesopt.InvariantSingleTaskGP,
}
regrets = {}
for name, make_model in MODELS.items():
    runs = np.array([search(TASKS["four sensors, S4"], make_model, seed, starts=6, steps=20) for seed in range(3)])
    regrets[name], evaluations = np.median(runs, axis=0), np.arange(1, runs.shape[1] + 1)
    plt.semilogy(evaluations, regrets[name], label=name)
    plt.fill_between(evaluations, runs.min(axis=0), runs.max(axis=0), alpha=0.2)
    print(f"{name}: median regret {regrets[name][-1]:.2g}")
plt.gca().set(xlabel="evaluations", ylabel="regret")
plt.legend()
plt.savefig("bayesian_optimisation.png", dpi=90)
