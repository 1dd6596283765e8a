"""Learning curves by cross-validation, and from them the amount of data that a symmetry is worth."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from ..groups.group import Group
from ..kernels.invariant import NotCommutingError
from ..models.reading import read_count
from ..progress import progress_bar
from .bounds import gap_bound
from .fitted import Fitted, read_model
from .functions import ridge_solver
from .gap import held_out_gaps
from .parts import kernel_parts
from .samples import generator, looks_invariant

MAX_SIZE = 2_000
LEAST_POINTS = 10
_LEAST_SIZE = 4
_SHRINK = 0.6
_FOLDS = 5
_MOST_HELD_OUT = 2_000
_RESAMPLES = 400


@dataclass(frozen=True)
class Worth:
    """How many times the data a symmetry is worth.

    ``size`` points with no symmetry predict as well as ``size / value`` points with it.

    Attributes:
        value: the factor. Above 1 the symmetry helps.
        low: the lower end of a 95% interval for it. 0 means that the learning curves end before they settle this.
        high: the upper end of that interval. Infinity means that the learning curves end before they settle this.
        size: the number of training points in the largest subset.
        plain_error: the cross-validated mean squared error from ``size`` points, with no symmetry.
        invariant_error: the cross-validated mean squared error from ``size`` points, with the symmetry.
    """

    value: float
    low: float
    high: float
    size: int
    plain_error: float
    invariant_error: float

    def __str__(self) -> str:
        if np.isinf(self.high):
            return f"at least {self.low:.3g} times the data"
        if self.low == 0:
            return f"at most {self.high:.2g} times the data"
        value, low, high = (float(f"{factor:.2g}") for factor in (self.value, self.low, self.high))
        return f"{value:g} times the data (95% interval {low:g} to {high:g})"


@dataclass(frozen=True, eq=False)
class LearningCurves:
    """Cross-validated mean squared errors against the number of training points.

    Every array has one entry for each size. The gaps are the errors that averaging over the group removes from a model
    that has the fitted kernel and ridge, but no symmetry.

    Attributes:
        sizes: the numbers of training points, in increasing order.
        plain: the errors with no symmetry.
        invariant: the errors with the symmetry.
        worth: the ``Worth`` that these two curves give.
        measured_gap: the gaps, measured by leaving out one point at a time.
        predicted_gap: the gaps as ``predict_gap`` estimates them, or None if the theory does not apply. It needs a
            kernel that commutes with the group, and inputs that are invariant in distribution.
        gap_bound: the lower bounds on the gaps, or None if the theory does not apply.
    """

    sizes: np.ndarray
    plain: np.ndarray
    invariant: np.ndarray
    worth: Worth
    measured_gap: np.ndarray
    predicted_gap: np.ndarray | None
    gap_bound: np.ndarray | None


def symmetry_worth(
    model: Any, group: Group | None = None, *, target: int | None = None, max_size: int = MAX_SIZE, seed: int = 0
) -> Worth:
    """Estimate how many times the data the symmetry is worth, by five-fold cross-validation on the training data.

    The model is fitted afresh on each subset, with and without the group, so any kernel and any inputs will do. It
    needs at least 10 training points.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0. It is required if the model has several.
        max_size: the most training points in a subset. The largest subset also has at most four fifths of the data.
        seed: for the folds, the subsets and the other random choices.

    Returns:
        A ``Worth``, with the factor and its 95% interval.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import KernelRidge, diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> worth = symmetry_worth(KernelRidge(groups.Symmetric(3), RBFKernel()).fit(x, x.prod(-1)))
    >>> worth.size, worth.value > 1
    (32, True)
    """
    return worth_of(read_model(model, group, target), max_size, seed)


def learning_curves(
    model: Any, group: Group | None = None, *, target: int | None = None, max_size: int = MAX_SIZE, seed: int = 0
) -> LearningCurves:
    """Compute the whole learning curves behind ``symmetry_worth``, and the gap at each size.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0. It is required if the model has several.
        max_size: the most training points in a subset. The largest subset also has at most four fifths of the data.
        seed: for the folds, the subsets and the other random choices.

    Returns:
        The ``LearningCurves``, which ``plots.learning_curves`` can draw.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import KernelRidge, diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> learning_curves(KernelRidge(groups.Symmetric(3), RBFKernel()).fit(x, x.prod(-1))).sizes.tolist()
    [4, 7, 11, 19, 32]
    """
    fitted = read_model(model, group, target)
    with _validating(fitted, max_size, seed) as validation:
        sizes = validation.sizes[::-1]
        plain, invariant = (
            np.array([validation.errors(side, size).mean() for size in sizes]) for side in (False, True)
        )
        subsets = [[rows[:size] for rows in validation.training] for size in sizes]
        return LearningCurves(np.array(sizes), plain, invariant, validation.worth(), *_gaps(fitted, subsets, seed))


def worth_of(model: Fitted, max_size: int, seed: int) -> Worth:
    with _validating(model, max_size, seed) as validation:
        return validation.worth()


def noise_variance_of(model: Fitted) -> float:
    """The noise of the GP that predicts as this model does, at its most likely scale."""
    kernels = kernel_parts(model.kernel, model.group, model.x, "The bound")
    solver = ridge_solver(model.own_kernel(kernels), model.x, model.alpha)
    return model.alpha * solver.whiten((model.y - model.intercept)[:, None]).square().mean().item()


class _Validation:
    def __init__(self, model: Fitted, max_size: int, seed: int, bar: tqdm) -> None:
        self.model, self.bar, self.random = model, bar, generator(seed)
        order = self.random.permutation(len(model.x))
        folds = np.array_split(order, _FOLDS)
        self.held_out = np.array([fold[: min(len(folds[-1]), _MOST_HELD_OUT)] for fold in folds])
        self.training = [self.random.permutation(np.setdiff1d(order, fold)) for fold in folds]
        self.sizes = [min(len(self.training[0]), read_count("max_size", max_size, least=2 * _LEAST_SIZE))]
        while round(self.sizes[-1] * _SHRINK) >= _LEAST_SIZE:
            self.sizes.append(round(self.sizes[-1] * _SHRINK))
        self.errors = cache(self._errors)

    def worth(self) -> Worth:
        # The first resample is the data as they are. The others draw folds, and then points within them.
        folds = self.random.integers(_FOLDS, size=(_RESAMPLES, _FOLDS, 1))
        points = self.random.integers(self.held_out.shape[1], size=(_RESAMPLES, *self.held_out.shape))
        folds[0, :, 0], points[0] = range(_FOLDS), range(self.held_out.shape[1])

        def log_errors(with_symmetry: bool, size: int) -> np.ndarray:
            return np.log(self.errors(with_symmetry, size)[folds, points].mean(axis=(1, 2)) + 1e-300)

        top = self.sizes[0]
        lead = log_errors(False, top) - log_errors(True, top)
        factors = np.ones(_RESAMPLES)
        for better, power in ((True, 1), (False, -1)):
            # Take data from the better model until it is no better than the other is with all of it.
            waiting, previous, goal = power * lead > 0, -power * lead, log_errors(not better, top)
            for larger, size in zip(self.sizes, self.sizes[1:], strict=False):
                if waiting.mean() < 0.02 and not waiting[0]:
                    break
                excess = log_errors(better, size) - goal
                met = waiting & (excess >= 0)
                matched = larger * (size / larger) ** (previous[met] / (previous[met] - excess[met]))
                factors[met], waiting, previous = (top / matched) ** power, waiting & ~met, excess
            factors[waiting] = np.inf**power
        reach = top / self.sizes[-1]
        low, high = np.quantile(factors, [0.025, 0.975], method="nearest")
        errors = (float(self.errors(side, top).mean()) for side in (False, True))
        value = float(np.clip(factors[0], 1 / reach, reach))
        return Worth(value, float(min(low, value)), float(max(high, value)), top, *errors)

    def _errors(self, with_symmetry: bool, size: int) -> np.ndarray:
        """Squared errors, with a row for each fold."""
        x, y, errors = self.model.x.numpy(force=True), self.model.y.numpy(force=True), []
        for rows, held_out in zip(self.training, self.held_out, strict=True):
            estimator = self.model.estimator(with_symmetry).fit(x[rows[:size]], y[rows[:size]])
            errors.append((estimator.predict(x[held_out]) - y[held_out]) ** 2)
            self.bar.update()
        return np.array(errors)


@contextmanager
def _validating(model: Fitted, max_size: int, seed: int) -> Iterator[_Validation]:
    if len(model.x) < LEAST_POINTS:
        raise ValueError(f"Cross-validation needs at least {LEAST_POINTS} training points; found {len(model.x)}.")
    # A fit to a handful of points may well not converge. Its error is what a user with so few would get.
    with (
        progress_bar("Cross-validating", "fits") as bar,
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        yield _Validation(model, max_size, seed, bar)


def _gaps(model: Fitted, subsets: list[list[np.ndarray]], seed: int) -> tuple[np.ndarray, Any, Any]:
    kernel, group, x, y, alpha = model.kernel, model.group, model.x, model.y - model.intercept, model.alpha
    kernels = kernel_parts(kernel, group, x, None)
    gaps = [[held_out_gaps(kernels, group, x[rows], y[rows], alpha, seed) for rows in folds] for folds in subsets]
    measured, predicted = np.array(gaps, dtype=float).mean(axis=1).T
    most = replace(model, x=x[subsets[-1][0]], y=model.y[subsets[-1][0]])
    try:
        noise = noise_variance_of(most)
    except NotCommutingError:
        return measured, None, None
    if not looks_invariant(most.x, group):
        return measured, None, None
    bounds = [gap_bound(kernel, group, most.x, n=len(folds[0]), alpha=alpha, noise_variance=noise) for folds in subsets]
    return measured, predicted, np.array(bounds, dtype=float)
