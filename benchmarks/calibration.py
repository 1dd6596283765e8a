"""How often symmetry_test rejects at level 5%, in 400 runs of 200 points under S3."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch

import torch_invariant as ti

CASES = {
    "invariant": {},
    "invariant, skewed inputs": {"skew": 2},
    "invariant with kinks, skewed inputs, uneven noise": {"skew": 2, "rough": True},
    "an asymmetric part with the noise's spread": {"asymmetry": 1},
}


def rejects(seed, skew=1, rough=False, asymmetry=0):
    torch.set_num_threads(1)
    random = np.random.default_rng(seed)
    x = random.random((200, 3)) ** np.array([1 / skew, 1, skew])
    mean, noise = (3 * np.median(x, axis=1), 0.2 * x.max(axis=1) ** 2) if rough else (np.sin(4 * x).sum(axis=1), 0.1)
    part = np.sin(5 * x[:, 0]) * x[:, 1] - np.sin(5 * x[:, 1]) * x[:, 0]
    y = mean + noise * (asymmetry * part / part.std() + random.standard_normal(200))
    return ti.diagnostics.symmetry_test(x, y, ti.groups.Symmetric(3)).pvalue <= 0.05


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for name, options in CASES.items():
            print(f"{name}: {np.mean(list(pool.map(partial(rejects, **options), range(400)))):.1%}", flush=True)
