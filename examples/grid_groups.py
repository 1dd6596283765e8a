"""
Which symmetry holds
====================

Let the grid-stability data say which symmetry they have.
"""

from real_data import grid_stability

import torch_invariant as ti
from torch_invariant.groups import Cyclic, Symmetric

X, y = (table[:500] for table in grid_stability())
consumers = [[f"{quantity}{node}" for quantity in ("tau", "p", "g")] for node in (2, 3, 4)]
true, delays_alone = Symmetric(consumers), Symmetric(["tau2", "tau3", "tau4"])
swaps = [Symmetric(consumers[:left_out] + consumers[left_out + 1 :]) for left_out in range(3)]

ranking = ti.diagnostics.select_group(X, y, [true, Cyclic(consumers), *swaps, delays_alone])
pvalues = {group: ti.diagnostics.symmetry_test(X, y, group).pvalue for group in (true, delays_alone)}
print(ranking, *(f"p = {pvalue:.2g} for {group}" for group, pvalue in pvalues.items()), sep="\n")
