"""scikit-learn estimators on the torch models."""

import math
import warnings
from copy import copy, deepcopy
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import IndependentModelList
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..groups.group import Group, as_group
from .fitting import FitResult, fit
from .gp import InvariantGP, as_tensor, check_finite
from .ridge import AVERAGING, RidgePredictor, choose_kernel


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Reads the data, and fits a copy of itself so that a failed fit changes nothing."""

    group: Group | None
    kernel: Kernel | None

    def fit(self, X: Any, y: Any) -> Self:
        """``X`` has shape (n, d), and ``y`` (n,) or (n, targets): arrays, lists, DataFrames or tensors."""
        if self.kernel is not None and not isinstance(self.kernel, Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel, such as RBFKernel(), or None; found {self.kernel!r}.")
        fitted = copy(self)
        X, y = validate_data(fitted, untorched(X), untorched(y), dtype=np.float64, multi_output=True, y_numeric=True)
        group = as_group(self.group)
        fitted.group_ = group.resolve(fitted.feature_names_in_) if hasattr(fitted, "feature_names_in_") else group
        fitted.group_.on(X.shape[1])
        with torch.inference_mode(False):
            targets = as_tensor(y).double()
            check_finite("y", targets)
            fitted._fit(as_tensor(X), targets)
        self.__dict__ = fitted.__dict__
        return self

    def _fit(self, x: Tensor, y: Tensor) -> None:
        raise NotImplementedError

    def _own_kernel(self) -> Kernel | None:
        return None if self.kernel is None else deepcopy(self.kernel).to("cpu", torch.float64)

    def _read(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return as_tensor(validate_data(self, untorched(X), dtype=np.float64, reset=False))


class GPRegressor(_Regressor):
    """Gaussian process regression that is exactly invariant, with hyperparameters by marginal likelihood.

    Args:
        group: a group from ``torch_invariant.groups``, which may use a DataFrame's column names, or None.
        kernel: the base kernel, of which a copy is fitted. Matérn-5/2 with tied lengthscales by default.
        restarts: further fits from random starts. The best is kept.

    Attributes:
        model_: the ``InvariantGP``, or an ``IndependentModelList`` of them if ``y`` had columns.
        fit_result_: the ``FitResult``, or a list of them if ``y`` had columns.
        group_: the group, with positions in place of column names.

    >>> from torch_invariant.groups import Symmetric
    >>> X = np.random.default_rng(0).random((40, 3))
    >>> model = GPRegressor(Symmetric(3)).fit(X, X.prod(axis=1))
    >>> model.predict([[0.2, 0.5, 0.8], [0.8, 0.2, 0.5]]).round(2)
    array([0.08, 0.08])
    """

    def __init__(self, group: Group | None = None, kernel: Kernel | None = None, *, restarts: int = 0) -> None:
        self.group = group
        self.kernel = kernel
        self.restarts = restarts

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean at each row and, if asked, the standard deviation of a new observation, noise included."""
        x = self._read(X)
        several = isinstance(self.model_, IndependentModelList)
        moments = [_moments(model, x, return_std) for model in (self.model_.models if several else [self.model_])]
        outputs = (np.stack(moments, axis=-1) if several else moments[0]).copy()
        return tuple(outputs) if return_std else outputs[0]

    def _fit(self, x: Tensor, y: Tensor) -> None:
        models = [InvariantGP(x, column, self.group_, self._own_kernel()) for column in y.reshape(len(y), -1).T]
        results = [_warn_unless_converged(fit(model, restarts=self.restarts)) for model in models]
        self.model_ = IndependentModelList(*models).eval() if y.dim() == 2 else models[0]
        self.fit_result_ = results if y.dim() == 2 else results[0]


class KernelRidge(_Regressor):
    """Kernel ridge regression that is exactly invariant.

    Args:
        group: a group from ``torch_invariant.groups``, which may use a DataFrame's column names, or None.
        kernel: the base kernel, used exactly as given. By default Matérn-5/2 with tied lengthscales, fitted by
            marginal likelihood to the targets scaled to variance 1.
        alpha: the ridge, used exactly as given. By default the one with the least leave-one-out error.
        averaging: ``"kernel"`` trains with the invariant kernel, and is usually the best. ``"predictor"`` trains
            as usual and averages the result. ``"none"`` does not average.
        fit_intercept: subtract the targets' mean before the fit, and add it to predictions.

    Attributes:
        model_: the fitted function, as a differentiable torch module.
        alpha_, kernel_, dual_coef_, intercept_: its ridge, base kernel, weights and intercept.
        group_: the group, with positions in place of column names.

    >>> from torch_invariant.groups import SignFlips
    >>> X = np.linspace(0, 1, 20)[:, None]
    >>> KernelRidge(SignFlips(1)).fit(X, np.cos(X[:, 0])).predict([[-0.5]]).round(3)
    array([0.878])
    """

    def __init__(
        self,
        group: Group | None = None,
        kernel: Kernel | None = None,
        alpha: float | None = None,
        averaging: str = "kernel",
        fit_intercept: bool = True,
    ) -> None:
        self.group = group
        self.kernel = kernel
        self.alpha = alpha
        self.averaging = averaging
        self.fit_intercept = fit_intercept

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        x = self._read(X)
        return self.model_(x).numpy(force=True)

    @property
    def alpha_(self) -> float:
        return self.model_.alpha

    @property
    def kernel_(self) -> Kernel:
        return self.model_.base_kernel

    @property
    def dual_coef_(self) -> np.ndarray:
        return self.model_.weights.numpy(force=True)

    @property
    def intercept_(self) -> Any:
        return self.model_.intercept.numpy(force=True)[()]

    def _fit(self, x: Tensor, y: Tensor) -> None:
        if self.averaging not in AVERAGING:
            raise ValueError(f"averaging must be one of {AVERAGING}; found {self.averaging!r}.")
        if self.alpha is not None and not (isinstance(self.alpha, Real) and 0 <= float(self.alpha) < math.inf):
            raise ValueError(f"alpha must be a finite number from 0, or None to choose it; found {self.alpha!r}.")
        kernel, centre = self._own_kernel(), bool(self.fit_intercept)
        if kernel is None:
            kernel, result = choose_kernel(x, y, self.group_, self.averaging == "kernel", centre)
            _warn_unless_converged(result)
        alpha = None if self.alpha is None else float(self.alpha)
        self.model_ = RidgePredictor(x, y, self.group_, kernel, alpha, self.averaging, centre).eval()


@torch.no_grad()
def _moments(model: InvariantGP, x: Tensor, with_std: bool) -> np.ndarray:
    posterior = model.eval()(x[None])  # as a batch, or GPyTorch warns when x is the training data
    rows = [posterior.mean, (posterior.variance + model.likelihood.noise).sqrt()] if with_std else [posterior.mean]
    return torch.cat(rows).numpy(force=True)


def untorched(values: Any) -> Any:
    return values.detach().double().cpu().numpy() if isinstance(values, Tensor) else values


def _warn_unless_converged(result: FitResult) -> FitResult:
    if not result.converged:
        warnings.warn(f"The fit of the hyperparameters did not converge: {result.message}.", ConvergenceWarning, 2)
    return result
