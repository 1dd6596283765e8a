"""
A power grid
============

Predict the stability of a power grid whose three consumers are interchangeable.
"""

import numpy as np
from real_data import grid_stability

import torch_invariant as ti

X, y = grid_stability()
X_train, y_train, X_test, y_test = X[:1000], y[:1000], X[-2000:], y[-2000:]
consumers = ti.groups.Symmetric([["tau2", "p2", "g2"], ["tau3", "p3", "g3"], ["tau4", "p4", "g4"]])

swapped = X_test.rename(columns=lambda name: name.translate(str.maketrans("23", "32")))[X.columns]
results = {}
for name, group in {"plain": None, "invariant": consumers}.items():
    model = ti.GPRegressor(group).fit(X_train, y_train)
    mean, std = model.predict(X_test, return_std=True)
    rmse, coverage = np.sqrt(np.mean((mean - y_test) ** 2)), np.mean(abs(mean - y_test) < 1.96 * std)
    change = abs(model.predict(swapped) - mean).max()
    print(f"{name:>9}: RMSE {rmse:.5f}, 95% intervals cover {coverage:.1%}, a swap of consumers changes {change:.0e}")
    results[name] = rmse, coverage, change
