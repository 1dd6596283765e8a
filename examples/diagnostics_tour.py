"""
Diagnostics
===========

Every diagnostic plot, on small problems with a mirror symmetry and a swap.
"""

import matplotlib.pyplot as plt
import numpy as np
from gpytorch.kernels import RBFKernel

import torch_invariant as ti

random = np.random.default_rng(0)
figure, panels = plt.subplots(3, 3, figsize=(14, 11), layout="constrained")
kernel = RBFKernel().initialize(lengthscale=0.3)

x, mirror = random.uniform(-0.6, 1, (9, 1)), ti.groups.SignFlips(1)
y = np.cos(5 * x[:, 0]) + 0.1 * random.standard_normal(9)
ti.plots.split(ti.KernelRidge(None, kernel, alpha=0.01).fit(x, y), panels[0, 0], group=mirror)
ti.plots.posterior(ti.GPRegressor(mirror).fit(x, y), panels[0, 1])

x, swap = random.random((20, 2)), ti.groups.Symmetric(2)
y = np.sin(6 * x).sum(axis=1) + 0.1 * random.standard_normal(20)
ti.plots.posterior(ti.GPRegressor(swap).fit(x, y), panels[0, 2])
ti.plots.split(ti.KernelRidge(None, kernel, alpha=0.01).fit(x, y), panels[1], group=swap)

x, reorderings = random.random((200, 4)), ti.groups.Symmetric(4)
model = ti.GPRegressor(reorderings).fit(x, np.sin(4 * x).sum(axis=1) + 0.1 * random.standard_normal(200))
ti.plots.spectra(ti.diagnostics.spectrum(kernel, reorderings, ti.diagnostics.sample_cube(1000, 4)), panels[2, 0])
ti.plots.learning_curves(ti.diagnostics.learning_curves(model), panels[2, 1])
ti.plots.posterior(model, panels[2, 2], columns=[0, 1])
figure.savefig("diagnostics_tour.png", dpi=80)
print(ti.diagnostics.report(model))
