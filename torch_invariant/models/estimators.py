"""scikit-learn estimators on the torch models."""

import math
import warnings
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import IndependentModelList
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from ..groups.columns import is_count
from ..groups.group import Group
from ..solvers import Exact, Nystrom, SolveResult, read_solver
from .estimating import FLOATS, all_or_nothing, in_runs, untorched, warn_unless_converged
from .fitting import FitResult, fit, log_evidence
from .gp import InvariantGP
from .nystrom import SparseGP, fit_nystrom
from .reading import group_for, read_device
from .ridge import AVERAGING, Ridge, RidgePredictor, choose_kernel, choose_ridge, fit_ridge, ridge_matrix
from .starting import target_spread, with_scale
from .table import Table

FIT_POINTS = 3_000
_LEAST_LEAD = 3  # in log likelihood, over independent noise
_ALL_NOISE_ADVICE = (
    "With this kernel, the fit is no better than taking the targets for noise. If the columns have different "
    "units, one lengthscale cannot serve them all: give it ard_num_dims and use tie_lengthscales, or leave it out."
)


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Reads the data and the settings that both regressors have."""

    group: Group | None
    kernel: Kernel | None
    solver: Any = "auto"
    fit_points: int | None = FIT_POINTS
    device: Any = "cpu"

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model. A fit that fails or is interrupted leaves the estimator as it was.

        Args:
            X: inputs of shape (n, d), as an array, a list, a DataFrame or a tensor.
            y: targets of shape (n,) or (n, targets).

        Returns:
            This estimator.
        """
        if self.kernel is not None and not isinstance(self.kernel, Kernel):
            raise TypeError(f"kernel must be a GPyTorch kernel, such as RBFKernel(), or None; found {self.kernel!r}.")
        if self.fit_points is not None and not is_count(self.fit_points, least=2):
            raise ValueError(f"fit_points must be a whole number from 2, or None for all; found {self.fit_points!r}.")
        solver, self.group_ = read_solver(self.solver), group_for(X, self.group)
        X, y = validate_data(self, untorched(X), untorched(y), dtype=FLOATS, multi_output=True, y_numeric=True)
        self.group_.on(X.shape[1])
        y, shared = check_array(y, dtype=FLOATS, ensure_2d=False, input_name="y"), getattr(solver, "distributed", False)
        self._fit(Table(X, y, read_device(self.device), shared), solver)
        return self

    def _fit(self, table: Table, solver: Exact | Nystrom) -> None:
        raise NotImplementedError

    def _own_kernel(self) -> Kernel | None:
        return None if self.kernel is None else deepcopy(self.kernel).to(self.device, torch.float64)


class GPRegressor(_Regressor):
    """Gaussian process regression that is exactly invariant, with hyperparameters fitted by marginal likelihood.

    Args:
        group: a group from ``torch_invariant.groups``, which may use a DataFrame's column names, or None for no
            symmetry.
        kernel: the base kernel, of which a copy is fitted. By default it is Matérn-5/2 with tied lengthscales.
        soft: allow the function to be only nearly invariant. With the default kernel, a model with no symmetry and no
            tied lengthscales is fitted too, and kept if its evidence is higher.
        restarts: the number of further fits from random starts. The best fit is kept.
        solver: "auto", "cholesky", "cg", "nystrom", or settings from ``torch_invariant.solvers``. "auto" takes Cholesky
            while that fits in memory, and conjugate gradients beyond.
        fit_points: hyperparameters are chosen on at most this many random rows. None takes all rows.
        device: the torch device to compute on. Results are NumPy arrays on any device.

    Attributes:
        model_: the ``InvariantGP``, or an ``IndependentModelList`` of them if ``y`` had columns. With Nyström, it is a
            module that computes the mean and has a ``variance`` method, or a ``ModuleList`` of them.
        fit_result_: the ``FitResult``, or a list of them if ``y`` had columns.
        solve_result_: the ``SolveResult``, or a list of them if ``y`` had columns.
        group_: the group, with positions in place of column names.

    >>> from torch_invariant.groups import Symmetric
    >>> X = np.random.default_rng(0).random((40, 3))
    >>> model = GPRegressor(Symmetric(3)).fit(X, X.prod(axis=1))
    >>> model.predict([[0.2, 0.5, 0.8], [0.8, 0.2, 0.5]]).round(2)
    array([0.08, 0.08])
    """

    soft = False

    def __init__(
        self,
        group: Group | None = None,
        kernel: Kernel | None = None,
        soft: bool = False,
        *,
        restarts: int = 0,
        solver: Any = "auto",
        fit_points: int | None = FIT_POINTS,
        device: Any = "cpu",
    ) -> None:
        self.group = group
        self.kernel = kernel
        self.soft = soft
        self.restarts = restarts
        self.solver = solver
        self.fit_points = fit_points
        self.device = device

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the posterior mean at new inputs.

        Args:
            X: inputs of shape (m, d).
            return_std: also return the standard deviation of a new observation, which includes the noise.

        Returns:
            ``mean``, or ``(mean, std)``. Each is an array of shape (m,), or (m, targets) if ``y`` had columns.
        """

        def moments(x: Tensor) -> Tensor:
            if isinstance(self.model_, IndependentModelList | torch.nn.ModuleList):
                models: Any = getattr(self.model_, "models", self.model_)
                return torch.stack([_moments(model, x, return_std) for model in models], dim=-1)
            return _moments(self.model_, x, return_std)

        outputs = in_runs(self, X, moments)
        return (outputs[:, 0], outputs[:, 1]) if return_std else outputs[:, 0]

    def _fit(self, table: Table, solver: Exact | Nystrom) -> None:
        columns = range(table.y.shape[1]) if table.y.ndim == 2 else [None]
        models, fits, solves = map(list, zip(*(self._fit_one(table, solver, c) for c in columns), strict=True))
        if table.y.ndim == 1:
            self.model_, self.fit_result_, self.solve_result_ = models[0], fits[0], solves[0]
        else:
            self.model_ = torch.nn.ModuleList(models) if isinstance(solver, Nystrom) else IndependentModelList(*models)
            self.model_.training, self.fit_result_, self.solve_result_ = False, fits, solves

    def _fit_one(self, table: Table, solver: Exact | Nystrom, column: int | None) -> tuple[Any, FitResult, SolveResult]:
        def rows(most: int | None) -> tuple[Tensor, Tensor]:
            x, y = table.sample(most)
            return x, y if column is None else y[:, column].contiguous()

        def fit_hyperparameters() -> tuple[InvariantGP, FitResult]:
            models = [InvariantGP(x, y, self.group_, self._own_kernel(), soft=self.soft)]
            models += [InvariantGP(x, y, None)] if self.soft and self.kernel is None else []
            model, result = max(((m, fit(m, restarts=self.restarts)) for m in models), key=lambda r: log_evidence(*r))
            if self.kernel is not None and _is_all_noise(y, result):
                warnings.warn(_ALL_NOISE_ADVICE, ConvergenceWarning, stacklevel=2)
            return model, warn_unless_converged(result)

        x, y = rows(self.fit_points)
        model, result = table.agreed(fit_hyperparameters)
        if not isinstance(solver, Nystrom):
            model.set_train_data(*rows(None), strict=False)
            model.solver = solver
            return model, result, model.solve()
        whole = model.covar_module
        kernel = with_scale(whole.base_kernel if self.soft else model.base_kernel, whole.outputscale.item())
        noise, mean = model.likelihood.noise.item(), model.mean_module.constant.detach()
        ridge = Ridge(kernel, self.group_, "none" if self.soft else "kernel", noise, mean)
        return fit_nystrom(ridge, table, solver, column), result, SolveResult("nystrom")


class KernelRidge(_Regressor):
    """Kernel ridge regression that is exactly invariant.

    Args:
        group: a group from ``torch_invariant.groups``, which may use a DataFrame's column names, or None for no
            symmetry.
        kernel: the base kernel, used exactly as given. By default it is Matérn-5/2 with tied lengthscales, fitted by
            marginal likelihood to the targets scaled to variance 1.
        alpha: the ridge, which is added to the diagonal of the Gram matrix exactly as given. By default it is the one
            with the least leave-one-out error.
        averaging: ``"kernel"`` trains with the invariant kernel, and is usually the best. ``"predictor"`` trains with
            the base kernel and averages the result over the group. ``"none"`` does not average.
        fit_intercept: subtract the targets' mean before the fit, and add it to predictions.
        solver: "auto", "cholesky", "cg", "nystrom", or settings from ``torch_invariant.solvers``. "auto" takes Cholesky
            while that fits in memory, and conjugate gradients beyond.
        fit_points: hyperparameters are chosen on at most this many random rows. None takes all rows.
        device: the torch device to compute on. Results are NumPy arrays on any device.

    Attributes:
        model_: the fitted function, as a differentiable torch module.
        solve_result_: the ``SolveResult``.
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
        *,
        solver: Any = "auto",
        fit_points: int | None = FIT_POINTS,
        device: Any = "cpu",
    ) -> None:
        self.group = group
        self.kernel = kernel
        self.alpha = alpha
        self.averaging = averaging
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.fit_points = fit_points
        self.device = device

    def predict(self, X: Any) -> np.ndarray:
        """Evaluate the fitted function at new inputs.

        Args:
            X: inputs of shape (m, d).

        Returns:
            An array of shape (m,), or (m, targets) if ``y`` had columns.
        """
        return in_runs(self, X, lambda x: self.model_(x))

    @property
    def alpha_(self) -> float:
        """The ridge that the fit used, whether it was given or chosen."""
        return self.model_.alpha

    @property
    def kernel_(self) -> Kernel:
        """The base kernel that the fit used, whether it was given or chosen."""
        return self.model_.base_kernel

    @property
    def dual_coef_(self) -> np.ndarray:
        """The weight of the kernel at each centre, of shape (centres,) or (centres, targets).

        The centres are the training points, or those of them that the Nyström solver chose.
        """
        return self.model_.weights.numpy(force=True)

    @property
    def intercept_(self) -> Any:
        """The constant that is added to every prediction. It is a number, or has shape (targets,)."""
        return self.model_.intercept.numpy(force=True)[()]

    def _fit(self, table: Table, solver: Exact | Nystrom) -> None:
        if self.averaging not in AVERAGING:
            raise ValueError(f"averaging must be one of {AVERAGING}; found {self.averaging!r}.")
        if self.alpha is not None and not (isinstance(self.alpha, Real) and 0 <= float(self.alpha) < math.inf):
            raise ValueError(f"alpha must be a finite number from 0, or None to choose it; found {self.alpha!r}.")
        some, centre = table.sample(self.fit_points), bool(self.fit_intercept)
        kernel, alpha = table.agreed(lambda: self._choose(*some, centre))
        ridge = Ridge(kernel, self.group_, self.averaging, alpha, table.mean_target() * centre)
        if isinstance(solver, Nystrom):
            self.model_: RidgePredictor = fit_nystrom(ridge, table, solver)
            self.solve_result_ = SolveResult("nystrom")
        else:
            self.model_, self.solve_result_ = fit_ridge(ridge, *table.sample(None), solver)

    def _choose(self, x: Tensor, y: Tensor, centre: bool) -> tuple[Kernel, float]:
        """The kernel and the ridge, where the user has left them out."""
        kernel = self._own_kernel()
        if kernel is None:
            kernel, result = choose_kernel(x, y, self.group_, self.averaging == "kernel", centre)
            warn_unless_converged(result)
        matrix = partial(ridge_matrix, kernel, self.group_, self.averaging, x)
        matrix(x[:1]).check_size()  # refuses now what could never predict
        return kernel, choose_ridge(matrix(), y, centre) if self.alpha is None else float(self.alpha)


def _is_all_noise(y: Tensor, result: FitResult) -> bool:
    loss_of_noise = math.log(2 * math.pi * math.e) / 2 + target_spread(y).log().item()
    return len(y) * (loss_of_noise - result.loss) < _LEAST_LEAD


def _moments(model: InvariantGP | SparseGP, x: Tensor, with_std: bool) -> Tensor:
    if isinstance(model, SparseGP):
        return torch.stack([model(x), (model.variance(x) + model.alpha).sqrt()] if with_std else [model(x)], dim=-1)
    if model.training:
        model.eval()
    posterior = model(x[None])  # as a batch, or GPyTorch warns when x is the training data
    rows = [posterior.mean, (posterior.variance + model.likelihood.noise).sqrt()] if with_std else [posterior.mean]
    return torch.cat(rows).T
