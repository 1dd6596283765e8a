"""
Ethanol from its coordinates
============================

Learn ethanol's energy from its raw coordinates, with every rotation, mirror image and atom permutation.

The lengthscale is chosen by cross-validation. On raw coordinates, marginal likelihood takes everything for noise.
"""

import numpy as np
from gpytorch.kernels import RBFKernel
from real_data import ETHANOL_ATOM_SWAPS, ethanol, molecule, on_pairs
from sklearn.model_selection import GridSearchCV

import torch_invariant as ti
from torch_invariant.groups import Orthogonal, from_permutations


def coordinates(split):
    frames = molecule("ethanol", split)
    return (frames["coords"] - frames["coords"].mean(axis=1, keepdims=True)).reshape(-1, 27), frames["energies"]


atom_swaps = from_permutations([np.arange(27).reshape(9, 3)[atoms].ravel() for atoms in ETHANOL_ATOM_SWAPS])
MODELS = {
    "coordinates, no symmetry": (coordinates, None),
    "coordinates, O(3) and permutations": (coordinates, Orthogonal(3, points=9) * atom_swaps),
    "inverse distances, permutations": (ethanol, from_permutations([on_pairs(atoms) for atoms in ETHANOL_ATOM_SWAPS])),
}
errors = {}
for name, (features, group) in MODELS.items():
    (X, y), (X_test, y_test) = features("train"), features("test")
    spread = np.linalg.norm(X[:300].std(axis=0))
    grid = {
        "kernel": [RBFKernel().initialize(lengthscale=float(factor * spread)) for factor in 2.0 ** np.arange(-2, 4)]
    }
    model = GridSearchCV(ti.KernelRidge(group), grid, scoring="neg_mean_squared_error").fit(X[:300], y[:300])
    errors[name] = np.abs(model.predict(X_test) - y_test).mean()
    print(f"{name}: test MAE {errors[name]:.2f} kcal/mol")
