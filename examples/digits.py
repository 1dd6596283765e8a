"""
Turned digits
=============

Classify scikit-learn's 8×8 digits, each turned and shifted at random, with the plain and the invariant NTK.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import torch_invariant as ti

SIZES = [25, 50, 100, 200, 400, 800]
random, digits = np.random.default_rng(0), load_digits()
order = random.permutation(len(digits.target))
moved = [np.roll(np.rot90(image, random.integers(4)), random.integers(8, size=2), (0, 1)) for image in digits.images]
X, y = np.reshape(moved, (-1, 64))[order], digits.target[order]
X = (X - X.mean()) / X.std()  # one scale for all pixels keeps the symmetry

quarter_turns = ti.groups.from_permutations([np.rot90(np.arange(64).reshape(8, 8)).ravel()])
groups = {"plain": None, "invariant": quarter_turns * ti.groups.Translations((8, 8))}
errors = {}
for name, group in groups.items():
    model = ti.KernelRidgeClassifier(group, ti.ntk.NTKKernel(depth=3))
    errors[name] = [1 - model.fit(X[:n], y[:n]).score(X[-500:], y[-500:]) for n in SIZES]
    print(name, *(f"{error:.1%} from {n}," for n, error in zip(SIZES, errors[name], strict=True)))
    plt.semilogx(SIZES, errors[name], "o-", label=name)
plt.gca().set(xlabel="training images", ylabel="test error", ylim=(0, 1))
plt.legend()
plt.savefig("digits.png", dpi=90)
