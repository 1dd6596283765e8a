"""
Choosing hyperparameters
========================

Choose a lengthscale and a ridge by cross-validation on a grid, and by marginal likelihood.
"""

import numpy as np
from gpytorch.kernels import RBFKernel
from sklearn.model_selection import GridSearchCV

import torch_invariant as ti

group = ti.groups.Symmetric(3)
grid = {
    "kernel": [RBFKernel().initialize(lengthscale=float(value)) for value in np.geomspace(0.1, 2, 7)],
    "alpha": np.geomspace(1e-5, 1, 6),
}
errors = {"cross-validation": [], "marginal likelihood": []}
for seed in range(5):
    random = np.random.default_rng(seed)
    X, X_test = random.random((50, 3)), random.random((1000, 3))
    y, y_test = np.sin(4 * X).sum(axis=1) + 0.1 * random.standard_normal(50), np.sin(4 * X_test).sum(axis=1)

    search = GridSearchCV(ti.KernelRidge(group), grid, scoring="neg_mean_squared_error").fit(X, y)
    gp = ti.GPRegressor(group, RBFKernel()).fit(X, y)
    for name, model in zip(errors, (search, gp), strict=True):
        errors[name].append(np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)))
    print(
        f"lengthscale {search.best_params_['kernel'].lengthscale.item():.2f} from {7 * 6 * 5} solves, or "
        f"{gp.model_.base_kernel.lengthscale.item():.2f} from {gp.fit_result_.evaluations}"
    )
for name, values in errors.items():
    print(f"{name}: test RMSE {np.mean(values):.3f}")
