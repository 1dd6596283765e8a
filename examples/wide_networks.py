"""
Wide networks
=============

Train real networks on a symmetric target, and watch them approach what their tangent kernel predicts.
"""

import copy

import matplotlib.pyplot as plt
import numpy as np
import torch

import torch_invariant as ti
from torch_invariant import diagnostics, ntk

WIDTHS, SEEDS, STEPS, NOISE = [64, 256, 1024, 4096], range(6), 300, 0.2
kernel, group = ntk.NTKKernel(depth=1), ti.groups.Cyclic(4)
x_test = 2 * diagnostics.sample_sphere(200, 4, seed=100)


def training_set(seed):
    x = 2 * diagnostics.sample_sphere(40, 4, seed)
    return x, (x * x.roll(1, -1)).sum(-1) / 2 + NOISE * diagnostics.sample_gaussian(40, 1, seed + 200)[:, 0]


def trained(net, x, y, rate, x_new):
    """Gradient descent on the change of the network's output, which starts at 0 as the kernel's does."""
    start, net, x = net, copy.deepcopy(net), x.float()
    optimiser, goal = torch.optim.SGD(net.parameters(), rate), y + start(x)[:, 0].detach()
    for _ in range(STEPS):
        optimiser.zero_grad()
        ((net(x)[:, 0] - goal).square().sum() / 2).backward()
        optimiser.step()
    return (net(x_new.float()) - start(x_new.float()))[..., 0].detach()


def experiment(width, seed):
    (x, y), net = training_set(seed), kernel.network(4, width, seed=seed)
    plain, invariant = (ntk.Dynamics(kernel, group, x, y, averaging) for averaging in ("none", "kernel"))
    rate, exact = plain.max_learning_rate / 2, kernel(x).to_dense().detach()
    on_orbits = trained(net, x, y, rate, group.orbit(x_test))
    augmented = trained(net, group.orbit(x).flatten(0, 1), y.repeat(group.order), rate / group.order, x_test)
    symmetrized = trained(ntk.Symmetrized(net, group), x, y, rate, x_test)

    def error(found, expected):
        return ((found - expected).norm() / expected.norm()).item()

    # Stopping early at time t acts much like a ridge of 1 / t.
    return {
        "empirical kernel": error(ntk.EmpiricalNTKKernel(net)(x).to_dense(), exact),
        "plain": error(on_orbits[0], plain.descent(x_test, STEPS, rate)),
        "augmented": error(augmented, invariant.descent(x_test, STEPS, rate)),
        "symmetrised": error(symmetrized, invariant.descent(x_test, STEPS, rate)),
        "measured": on_orbits.var(0, correction=0).mean().item(),
        "predict_gap": diagnostics.predict_gap(kernel, group, x, y, alpha=1 / (STEPS * rate)).value,
    }


runs = [[experiment(width, seed) for seed in SEEDS] for width in WIDTHS]
results = {name: np.array([np.mean([run[name] for run in row]) for row in runs]) for name in runs[0][0]}
results["width^(−1/2)"] = results["empirical kernel"][0] * (np.array(WIDTHS) / WIDTHS[0]) ** -0.5
PANELS = {
    "Relative error of the kernel": {"empirical kernel": "o-", "width^(−1/2)": "k:"},
    "Relative distance from the kernel's prediction": dict.fromkeys(["plain", "augmented", "symmetrised"], "o-"),
    "Gap of the plain network": {"measured": "o-", "predict_gap": "--"},
}
figure, panels = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
for axes, (title, styles) in zip(panels, PANELS.items(), strict=True):
    for name, style in styles.items():
        axes.loglog(WIDTHS, results[name], style, label=name)
        print(f"{name}: {results[name].round(4)}")
    axes.set(title=title, xlabel="width")
    axes.legend()
panels[2].set(yscale="linear", ylim=(0, 1.3 * max(results["measured"].max(), results["predict_gap"].max())))
figure.savefig("wide_networks.png", dpi=90)
