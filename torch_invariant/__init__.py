"""Exactly invariant kernels, Gaussian processes and kernel ridge regression for GPyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import bayesopt, diagnostics, groups, molecules, ntk, plots, solvers  # noqa: F401
    from .kernels import (
        EquivariantKernel,
        ExactKernel,
        GeneralMaternKernel,
        InvariantKernel,
        ResidualKernel,
        SoftInvariantKernel,
        tie_lengthscales,
    )
    from .models.classifier import KernelRidgeClassifier
    from .models.estimators import GPRegressor, KernelRidge
    from .models.fitting import FitResult, fit
    from .models.gp import InvariantGP
    from .models.gradient_regressor import GradientRegressor
    from .saving import load, save

__version__ = "0.1.0"
# Without bayesopt and plots, whose extras may be missing.
__all__ = [
    "EquivariantKernel",
    "ExactKernel",
    "FitResult",
    "GPRegressor",
    "GeneralMaternKernel",
    "GradientRegressor",
    "InvariantGP",
    "InvariantKernel",
    "KernelRidge",
    "KernelRidgeClassifier",
    "ResidualKernel",
    "SoftInvariantKernel",
    "diagnostics",
    "fit",
    "groups",
    "load",
    "molecules",
    "ntk",
    "save",
    "solvers",
    "tie_lengthscales",
]

# Names load on first use: scikit-learn alone takes a second to import.
_PACKAGES = ("bayesopt", "diagnostics", "groups", "molecules", "ntk", "plots", "solvers")
_HOMES = {
    "FitResult": ".models.fitting",
    "GPRegressor": ".models.estimators",
    "GradientRegressor": ".models.gradient_regressor",
    "InvariantGP": ".models.gp",
    "KernelRidge": ".models.estimators",
    "KernelRidgeClassifier": ".models.classifier",
    "fit": ".models.fitting",
    "load": ".saving",
    "save": ".saving",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, ".kernels"), __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
