"""
What the grid's symmetry is worth
=================================

Ask what the grid's symmetry is worth from the training rows alone, and check the answer on the test rows.
"""

import numpy as np
from real_data import grid_stability

import torch_invariant as ti

X, y = (table.to_numpy() for table in grid_stability())
group = ti.groups.Symmetric([[1, 5, 9], [2, 6, 10], [3, 7, 11]])


def log_test_error(symmetry, rows):
    return np.log(np.mean((ti.GPRegressor(symmetry).fit(X[rows], y[rows]).predict(X[-2000:]) - y[-2000:]) ** 2))


results = {}
for n in (500, 1000):
    report = ti.diagnostics.report(ti.GPRegressor(group).fit(X[:n], y[:n]))
    random, sizes = np.random.default_rng(0), np.array([n, n // 2, n // 4, n // 8])
    curve = [np.mean([log_test_error(group, random.permutation(n)[:size]) for _ in range(3)]) for size in sizes]
    on_test_rows = n / np.exp(np.interp(log_test_error(None, slice(n)), curve, np.log(sizes)))
    print(f"{report}\n\nOn the test rows it is worth {on_test_rows:.1f} times the data.\n")
    results[n] = report.worth.value, on_test_rows
