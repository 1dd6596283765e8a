"""Exactly invariant kernels, Gaussian processes and kernel ridge regression for GPyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import diagnostics, groups, ntk, plots, solvers
    from .kernels import ExactKernel, GeneralMaternKernel, InvariantKernel, ResidualKernel, tie_lengthscales
    from .models.classifier import KernelRidgeClassifier
    from .models.estimators import GPRegressor, KernelRidge
    from .models.fitting import FitResult, fit
    from .models.gp import InvariantGP
    from .saving import load, save

__version__ = "0.1.0"
__all__ = [
    "ExactKernel",
    "FitResult",
    "GPRegressor",
    "GeneralMaternKernel",
    "InvariantGP",
    "InvariantKernel",
    "KernelRidge",
    "KernelRidgeClassifier",
    "ResidualKernel",
    "diagnostics",
    "fit",
    "groups",
    "load",
    "ntk",
    "plots",
    "save",
    "solvers",
    "tie_lengthscales",
]

# Names load on first use: scikit-learn alone takes a second to import.
_HOMES = {
    ".kernels": ("ExactKernel", "GeneralMaternKernel", "InvariantKernel", "ResidualKernel", "tie_lengthscales"),
    ".models.classifier": ("KernelRidgeClassifier",),
    ".models.estimators": ("GPRegressor", "KernelRidge"),
    ".models.fitting": ("FitResult", "fit"),
    ".models.gp": ("InvariantGP",),
    ".saving": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home, __name__), name)
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
