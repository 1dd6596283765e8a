"""
Ethanol from its distances
==========================

Predict the energy of ethanol from its 36 inverse distances. Twelve reorderings of its hydrogens change nothing.
"""

from real_data import ETHANOL_ATOM_SWAPS, ethanol, on_pairs

import torch_invariant as ti

(X, y), (X_test, y_test) = ethanol("train"), ethanol("test")
swaps = [on_pairs(atoms) for atoms in ETHANOL_ATOM_SWAPS]

results = {}
for name, group in {"plain": None, "invariant": ti.groups.from_permutations(swaps)}.items():
    model = ti.GPRegressor(group).fit(X, y)
    predicted = model.predict(X_test)
    error, change = abs(predicted - y_test).mean(), abs(model.predict(X_test[:, swaps[1]]) - predicted).max()
    print(f"{name:>9}: MAE {error:.3f} kcal/mol, a swap of hydrogens changes {change:.0e}")
    results[name] = error, change
