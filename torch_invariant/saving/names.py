"""The only classes and functions that a file can refer to, under names that outlast a move of their code."""

from functools import cache
from importlib import import_module
from typing import Any

import gpytorch
import torch
from gpytorch.utils import transforms

STATEFUL = (torch.nn.Module, torch.distributions.Distribution, torch.distributions.Transform)

# A name on the left is part of the file format: never remove or change one.
_OURS = {
    "groups.Cyclic": "groups.named.Cyclic",
    "groups.Dihedral": "groups.named.Dihedral",
    "groups.Orthogonal": "groups.continuous.Orthogonal",
    "groups.Rotations": "groups.continuous.Rotations",
    "groups.from_sampler": "groups.sampled.SampledGroup",
    "groups.Product": "groups.group.Product",
    "groups.SignFlips": "groups.named.SignFlips",
    "groups.SignedPermutations": "groups.named.SignedPermutations",
    "groups.SquareSymmetries": "groups.named.SquareSymmetries",
    "groups.Symmetric": "groups.named.Symmetric",
    "groups.Translations": "groups.named.Translations",
    "groups.Trivial": "groups.group.Trivial",
    "groups.from_matrices": "groups.generated.MatrixGroup",
    "groups.from_permutations": "groups.generated.PermutationGroup",
    "EquivariantKernel": "kernels.equivariant.EquivariantKernel",
    "ExactKernel": "kernels.exact.ExactKernel",
    "GeneralMaternKernel": "kernels.matern.GeneralMaternKernel",
    "InvariantKernel": "kernels.invariant.InvariantKernel",
    "ResidualKernel": "kernels.invariant.ResidualKernel",
    "SoftInvariantKernel": "kernels.soft.SoftInvariantKernel",
    "Tied": "kernels.tying.Tied",
    "FitResult": "models.fitting.FitResult",
    "GPRegressor": "models.estimators.GPRegressor",
    "InvariantGP": "models.gp.InvariantGP",
    "KernelRidge": "models.estimators.KernelRidge",
    "KernelRidgeClassifier": "models.classifier.KernelRidgeClassifier",
    "RidgePredictor": "models.ridge.RidgePredictor",
    "GradientGP": "models.gradient_gp.GradientGP",
    "GradientRegressor": "models.gradient_regressor.GradientRegressor",
    "molecules.ForceField": "molecules.force_field.ForceField",
    "molecules.MolecularGP": "molecules.model.MolecularGP",
    "SparseGP": "models.nystrom.SparseGP",
    "solvers.ConjugateGradients": "solvers.ConjugateGradients",
    "solvers.Nystrom": "solvers.Nystrom",
    "solvers.SolveResult": "solvers.SolveResult",
    "ntk.Activation": "ntk.networks.Activation",
    "ntk.EmpiricalNTKKernel": "ntk.empirical.EmpiricalNTKKernel",
    "ntk.NNGPKernel": "ntk.infinite.NNGPKernel",
    "ntk.NTKKernel": "ntk.infinite.NTKKernel",
    "ntk.ScaledLinear": "ntk.networks.ScaledLinear",
    "ntk.Symmetrized": "ntk.networks.Symmetrized",
}
_LIBRARIES = (
    gpytorch.constraints,
    gpytorch.kernels,
    gpytorch.likelihoods,
    gpytorch.likelihoods.noise_models,
    gpytorch.means,
    gpytorch.models,
    gpytorch.priors,
    gpytorch.variational,
    torch.distributions,
    torch.nn,
)

# From an optional extra, so imported only for a file that has them.
_BOTORCH = {
    "bayesopt.InvariantSingleTaskGP": "torch_invariant.bayesopt.model.InvariantSingleTaskGP",
    "botorch.AffineInputTransform": "botorch.models.transforms.input.AffineInputTransform",
    "botorch.Standardize": "botorch.models.transforms.outcome.Standardize",
}

FUNCTIONS = {
    "exp": torch.exp,
    "log": torch.log,
    "sigmoid": torch.sigmoid,
    "softplus": torch.nn.functional.softplus,
    "inv_sigmoid": transforms.inv_sigmoid,
    "inv_softplus": transforms.inv_softplus,
}


@cache
def known_classes() -> dict[str, Any]:
    classes = {
        f"{library.__name__}.{name}": kind
        for library in _LIBRARIES
        for name, kind in vars(library).items()
        if isinstance(kind, type) and issubclass(kind, STATEFUL)
    }
    for name, place in _OURS.items():
        module, _, attribute = place.rpartition(".")
        classes[name] = getattr(import_module(f"..{module}", __package__), attribute)
    return classes


def optional_class(name: str) -> Any:
    module, _, attribute = _BOTORCH.get(name, "").rpartition(".")
    return getattr(import_module(module), attribute) if module else None


def user_name(kind: type) -> str:
    if name := {place: name for name, place in _BOTORCH.items()}.get(f"{kind.__module__}.{kind.__name__}"):
        return name
    return f"user.{kind.__name__}"
