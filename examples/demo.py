"""
Five charges
============

Learn the energy of five charges on a line from 60 simulations, with and without their symmetry.

The charges are alike, so their order does not matter, and the trap that holds them is its own mirror image.
"""

import matplotlib.pyplot as plt
import numpy as np

import torch_invariant as ti


def simulate(count, seed):
    """Random positions, and the energy of a harmonic trap plus a softened Coulomb repulsion."""
    positions = np.random.default_rng(seed).uniform(-1, 1, (count, 5))
    first, second = np.triu_indices(5, k=1)
    repulsion = 1 / np.hypot(positions[:, first] - positions[:, second], 0.6)
    return positions, (positions**2).sum(axis=1) + repulsion.sum(axis=1)


(X, y), (X_test, y_test) = simulate(60, seed=0), simulate(500, seed=1)
group = ti.groups.Symmetric(5) * ti.groups.SignFlips([[0, 1, 2, 3, 4]])
models = {"No symmetry": ti.GPRegressor(None), f"{group.order} symmetries": ti.GPRegressor(group)}

figure, panels = plt.subplots(1, 2, figsize=(8, 4), sharex=True, sharey=True, layout="constrained")
for axes, (name, model) in zip(panels, models.items(), strict=True):
    predicted = model.fit(X, y).predict(X_test)
    error = np.sqrt(np.mean((predicted - y_test) ** 2))
    print(f"{name:>14}: test RMSE {error:.3f}")
    axes.axline((y.mean(), y.mean()), slope=1, color="0.7", zorder=0)
    axes.scatter(y_test, predicted, s=8)
    axes.set(title=f"{name}: RMSE {error:.3f}", xlabel="simulated energy")
panels[0].set_ylabel("predicted energy")
figure.savefig("demo.png", dpi=110)
print("Saved demo.png")
