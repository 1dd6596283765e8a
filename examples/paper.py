"""
The source paper
================

Theorem 1 of Elesedy, "Provably Strict Generalisation Benefit for Invariance in Kernel Methods" (2021).

Its noise term is a lower bound on the gap. The middle panel shows that the bound as printed is not.
"""

import matplotlib.pyplot as plt
import numpy as np
from gpytorch.kernels import LinearKernel, RBFKernel

import torch_invariant as ti
from torch_invariant import diagnostics

SIZES, TRAINING_SETS = [10, 20, 40, 80, 160], 20
LINEAR, RBF = LinearKernel().initialize(variance=1.0), RBFKernel().initialize(lengthscale=0.4)
PANELS = {
    "Linear kernel on the sphere, noise 0.5": (LINEAR, diagnostics.sample_sphere, 5, lambda x: x.sum(-1) / 5, 1.0, 0.5),
    "The counter-example: no noise": (LINEAR, diagnostics.sample_sphere, 5, lambda x: x.sum(-1), 0.001, 0.0),
    "RBF on the cube, noise 0.1": (RBF, diagnostics.sample_cube, 3, lambda x: (4 * x).sin().sum(-1), 0.01, 0.1),
}


def gaps(n, kernel, sample, dim, target, alpha, noise):
    group, points = ti.groups.Symmetric(dim), sample(1000, dim, seed=1000)
    measured, predicted = [], []
    for seed in range(TRAINING_SETS):
        x = sample(n, dim, seed)
        y = target(x) + noise * diagnostics.sample_gaussian(n, 1, seed + 100)[:, 0]
        model = ti.KernelRidge(group, kernel, alpha, averaging="none", fit_intercept=False).fit(x, y)
        measured.append(diagnostics.measure_gap(model, points).value)
        predicted.append(diagnostics.predict_gap(kernel, group, x, y, alpha=alpha).value)
    bound = diagnostics.gap_bound(kernel, group, points, n=n, alpha=alpha, noise_variance=noise**2).value
    term = diagnostics.target_term(kernel, group, points, target(points), n=n, alpha=alpha).value
    return np.mean(measured), np.mean(predicted), bound or np.nan, bound + term


figure, panels = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
results = {title: np.array([gaps(n, *setting) for n in SIZES]).T for title, setting in PANELS.items()}
for axes, (title, curves) in zip(panels, results.items(), strict=True):
    styles = {"measured": "o-", "predict_gap": "--", "gap_bound (noise term)": ":", "bound as printed": "-."}
    for values, (label, style) in zip(curves, styles.items(), strict=True):
        axes.loglog(SIZES, values, style, label=label)
    axes.set(title=title, xlabel="training points")
panels[0].set_ylabel("mean gap")
figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
figure.savefig("paper.png", dpi=90)
print("Saved paper.png")
