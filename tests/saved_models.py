"""The models in tests/saved. Those files were written by a released version, and must never be written again.

To add a kind of model, add it to MODELS and run this file as a script: it writes only the files that are missing.
"""

import json
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import sklearn
import torch
from gpytorch import kernels, priors
from gpytorch.constraints import Interval

import torch_invariant as ti
from torch_invariant import groups

SAVED = Path(__file__).parent / "saved"
X = np.random.default_rng(0).random((12, 4))
Y = np.sin(4 * X).sum(axis=1) + 0.1 * np.cos(100 * X[:, 0])
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "<é>"])


def composed_kernel():
    return (
        kernels.ScaleKernel(kernels.RQKernel(lengthscale_prior=priors.GammaPrior(3, 6), active_dims=[0, 1]))
        + kernels.LinearKernel(variance_prior=priors.LogNormalPrior(0, 1))
        * kernels.PeriodicKernel(period_length_prior=priors.SmoothedBoxPrior(0.5, 4))
        + kernels.MaternKernel(
            0.5, lengthscale_constraint=Interval(0.1, 5), lengthscale_prior=priors.UniformPrior(0, 6)
        )
    )


def fitted_gp():
    model = ti.InvariantGP(X, Y, groups.Symmetric(2) * groups.SignFlips([2], center=0.5), composed_kernel())
    ti.fit(model, max_iterations=5)
    return model


def kernel_on_every_group():
    tied = ti.tie_lengthscales(kernels.RBFKernel(ard_num_dims=4), groups.Cyclic(3))
    every = [
        None, groups.Dihedral(4), groups.SignedPermutations(2), groups.SquareSymmetries(2), groups.Translations((2, 2)),
        groups.from_permutations([[1, 0, 2]]), groups.from_matrices([[[0, -1], [1, -1]]]),
    ]  # fmt: skip
    parts = [ti.InvariantKernel(tied, group, normalize=True) for group in every]
    return ti.ExactKernel(kernels.AdditiveKernel(ti.ResidualKernel(tied, groups.Cyclic(3)), *parts)).double()


def water():
    coords = torch.tensor(
        [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]] + 0.1 * X[:, None, 1:] * X[:, :3, None], requires_grad=True
    )
    energies = torch.sin(30 * ti.molecules.inverse_distances(coords)).sum(-1)
    forces = -torch.autograd.grad(energies.sum(), coords)[0]
    # Noise keeps the model well conditioned, and so its outputs alike on every machine.
    return coords, energies + 0.1 * (1e3 * energies).cos(), forces + 3 * (1e3 * forces).cos()


class OwnKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params))


class OwnGP(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(torch.tensor(X), torch.tensor(Y), gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean(constant_prior=priors.NormalPrior(0, 1))
        self.kernel = ti.InvariantKernel(OwnKernel(), groups.Symmetric(3))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(5)
        super().__init__(gpytorch.variational.VariationalStrategy(self, torch.tensor(X[:5]), distribution))
        self.kernel = ti.InvariantKernel(kernels.RBFKernel(), groups.Cyclic(4))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x[..., 0] * 0, self.kernel(x))


class OwnInvariantGP(ti.InvariantGP):
    """A subclass with a constructor and an attribute of its own."""

    def __init__(self):
        super().__init__(X, Y, groups.Cyclic(4), OwnKernel())
        self.notes = {"rows": len(X), "columns": ("a", "b")}


class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rate", torch.tensor(1.5))

    def forward(self, x):
        return (self.rate * x).sin()


class Shift(torch.nn.Module):
    """A sampler with one argument, and its action with two."""

    def forward(self, first, x=None):
        return first.random() if x is None else (x + first) % 1


CLASSES = [OwnKernel, OwnGP, Variational, OwnInvariantGP, Features, Shift]


def variational():
    model = Variational().double().eval()
    model(torch.tensor(X))  # which sets its variational parameters
    return model


def priors_everywhere():
    base = kernels.RQKernel(ard_num_dims=4, lengthscale_prior=priors.LogNormalPrior(0.0, 0.7))
    base.register_prior("alpha_prior", priors.HalfCauchyPrior(2.0), "alpha")
    model = ti.InvariantGP(X, Y, groups.Symmetric(3), ti.tie_lengthscales(base, groups.Symmetric(3)))
    model.covar_module.register_prior("outputscale_prior", priors.HalfNormalPrior(3.0), "outputscale")
    model.likelihood.noise_covar.register_prior("noise_prior", priors.GammaPrior(2.0, 20.0), "noise")
    model.mean_module.register_prior("mean_prior", priors.NormalPrior(1.0, 2.0), "constant")
    model.base_kernel.raw_alpha.requires_grad_(False)
    return model.eval()


def parts_that_are_shared():
    shared = kernels.MaternKernel(1.5, lengthscale_constraint=gpytorch.constraints.LessThan(4.0))
    return (
        kernels.ScaleKernel(ti.InvariantKernel(shared, groups.Symmetric(2), active_dims=[3, 1]))
        + ti.SoftInvariantKernel(shared, groups.Cyclic(4), normalize=True, weight=0.3) * kernels.PolynomialKernel(2)
        + ti.InvariantKernel(OwnKernel(), groups.Symmetric(3), commutes=True)
        + kernels.ConstantKernel()
    ).double()


def other_gpytorch_kernels():
    parts = (
        kernels.SpectralMixtureKernel(2, ard_num_dims=4),
        kernels.PiecewisePolynomialKernel(1),
        kernels.RFFKernel(3, num_dims=4),
        kernels.CosineKernel(active_dims=[0]),
    )
    invariant = ti.InvariantKernel(kernels.AdditiveKernel(*parts), groups.Symmetric(2))
    return kernels.MultitaskKernel(invariant, num_tasks=2).double()


def botorch_with_known_noise():
    targets = torch.tensor(np.column_stack([Y, Y**2]))
    bounds = [[0.0] * 4, [1.0] * 4]
    variances = torch.full_like(targets, 0.01)
    group = groups.Symmetric(2) * groups.SignFlips([3], center=0.5)
    return ti.bayesopt.InvariantSingleTaskGP(torch.tensor(X), targets, group, bounds, True, train_Yvar=variances).eval()


def with_requests():
    with sklearn.config_context(enable_metadata_routing=True):
        model = ti.GradientRegressor(groups.Cyclic(4)).set_fit_request(gradients="slopes")
    return model.fit(X, Y, np.cos(50 * X))


MODELS = {
    "gp_regressor": lambda: ti.GPRegressor(groups.Symmetric(["a", "b", "<é>"])).fit(FRAME, Y),
    "gp_regressor_two_targets": lambda: ti.GPRegressor(groups.Cyclic(4)).fit(X, np.column_stack([Y, Y**2])),
    "kernel_ridge": lambda: ti.KernelRidge(groups.Symmetric([[0, 1], [2, 3]])).fit(X, Y),
    "kernel_ridge_predictor": lambda: ti.KernelRidge(groups.Cyclic(4), composed_kernel(), 0.1, "predictor").fit(X, Y),
    "invariant_gp": fitted_gp,
    "kernel": kernel_on_every_group,
    "rotations": lambda: ti.GPRegressor(
        groups.Orthogonal(2) * groups.Rotations(2, columns=[2, 3], tolerance=1e-6), ti.GeneralMaternKernel(2.0)
    ).fit(X, Y),
    "sparse_gp": lambda: ti.GPRegressor(groups.Cyclic(4), solver=ti.solvers.Nystrom(6)).fit(
        X, np.column_stack([Y, -Y])
    ),
    "iterative_gp": lambda: ti.GPRegressor(groups.Cyclic(4), solver=ti.solvers.ConjugateGradients(1e-10)).fit(X, Y),
    "soft_gp": lambda: ti.GPRegressor(groups.Cyclic(4), kernels.MaternKernel(), soft=True).fit(X, Y),
    "gradient_regressor": lambda: ti.GradientRegressor(groups.Cyclic(4)).fit(X, Y, 4 * np.cos(4 * X)),
    "equivariant": lambda: ti.EquivariantKernel(kernels.RBFKernel(), groups.Cyclic(4), [[[0, -1], [1, 0]]]).double(),
    "botorch": lambda: ti.bayesopt.InvariantSingleTaskGP(
        torch.tensor(X), torch.tensor(Y)[:, None], groups.Cyclic(4)
    ).eval(),
    "force_field": lambda: ti.molecules.ForceField([8, 1, 1]).fit(*water()),
    "classifier": lambda: ti.KernelRidgeClassifier(groups.Cyclic(4), ti.ntk.NTKKernel(2, "gelu")).fit(X, Y > 1),
    "network_kernels": lambda: (
        ti.ntk.NNGPKernel(1, "leaky_relu", bias_variance=0)
        + ti.ntk.EmpiricalNTKKernel(ti.ntk.Symmetrized(ti.ntk.NTKKernel(1).network(4, 3), groups.Cyclic(4)))
    ),
    "priors": priors_everywhere,
    "shared_parts": parts_that_are_shared,
    "other_kernels": other_gpytorch_kernels,
    "named_product": lambda: ti.KernelRidge(
        groups.Symmetric(["a", "<é>"]) * groups.SignFlips(["a", "<é>", "c"], center=0.5), fit_intercept=False
    ).fit(FRAME, np.column_stack([Y, -Y])),
    "named_rotations": lambda: ti.KernelRidge(
        groups.Rotations(2, columns=[["a", "b"], ["c", "<é>"]]) * groups.Symmetric([["a", "b"], ["c", "<é>"]]),
        kernels.RBFKernel(),
        0.01,
    ).fit(FRAME, Y),
    "sampled_group": lambda: ti.InvariantKernel(kernels.RBFKernel(), groups.from_sampler(Shift(), Shift(), 3, seed=1)),
    "sparse_ridge": lambda: ti.KernelRidge(groups.Cyclic(4), None, 0.1, solver=ti.solvers.Nystrom(6, seed=1)).fit(X, Y),
    "plain_ridge": lambda: ti.KernelRidge(None, kernels.RBFKernel(), 0.1, "none").fit(X, Y),
    "text_classes": lambda: ti.KernelRidgeClassifier(groups.Symmetric(["a", "b"]), alpha=0.1).fit(
        FRAME, pd.Series(["low", "mid", "high"] * 4)
    ),
    "batched_gp": lambda: ti.InvariantGP(X, np.stack([Y, Y**2]), groups.Dihedral(4), soft=True).eval(),
    "gradients_of_features": lambda: ti.GradientRegressor(groups.Cyclic(4), kernels.RQKernel(), Features()).fit(
        X, Y, np.cos(50 * X)
    ),
    "vector_outputs": lambda: ti.EquivariantKernel(kernels.MaternKernel(), groups.Symmetric(3), "vector").double(),
    "botorch_known_noise": botorch_with_known_noise,
    "own_classes": lambda: OwnGP().double().eval(),
    "own_subclass": lambda: OwnInvariantGP().eval(),
    "variational": variational,
    "metadata_requests": with_requests,
    "force_field_with_device": lambda: ti.molecules.ForceField([8, 1, 1], device="cpu").fit(*water()),
}


def outputs(model):
    x = FRAME + 0.1 if hasattr(model, "feature_names_in_") else X + 0.1
    if isinstance(model, ti.molecules.ForceField):
        return np.concatenate([part.ravel() for part in model.predict(1.01 * water()[0], return_std=True)])
    if isinstance(model, ti.GPRegressor | ti.GradientRegressor):
        return np.array(model.predict(x, return_std=True))
    if hasattr(model, "decision_function"):
        return model.decision_function(x)
    if hasattr(model, "predict"):
        return model.predict(x)
    with torch.no_grad():
        result = model(torch.tensor(x))
        return (
            result.to_dense() if isinstance(model, kernels.Kernel) else torch.stack([result.mean, result.variance])
        ).numpy(force=True)


if __name__ == "__main__":
    for name, make in MODELS.items():
        if not (SAVED / f"{name}.ti").exists():
            ti.save(model := make(), SAVED / f"{name}.ti")
            (SAVED / f"{name}.json").write_text(json.dumps(outputs(model).tolist()) + "\n")
