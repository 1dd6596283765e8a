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
    """``size`` points with no symmetry predict as well as ``size / value`` points with it."""

    value: float
    low: float
    high: float
    """``low`` to ``high`` is a 95% interval. 0 or infinity means that the curves end before they settle it."""
    size: int
    plain_error: float
    invariant_error: float
    """The mean squared errors from ``size`` points."""

    def __str__(self) -> str:
        if np.isinf(self.high):
            return f"at least {self.low:.3g} times the data"
        if self.low == 0:
            return f"at most {self.high:.2g} times the data"
        value, low, high = (float(f"{factor:.2g}") for factor in (self.value, self.low, self.high))
        return f"{value:g} times the data (95% interval {low:g} to {high:g})"


@dataclass(frozen=True, eq=False)
class LearningCurves:
    """Mean squared errors against the number of training points."""

    sizes: np.ndarray
    plain: np.ndarray
    invariant: np.ndarray
    worth: Worth
    measured_gap: np.ndarray
    predicted_gap: np.ndarray | None
    gap_bound: np.ndarray | None
    """The gaps are those of a plain model with the fitted kernel and ridge. None if the theory does not apply."""


def symmetry_worth(
    model: Any, group: Group | None = None, *, target: int | None = None, max_size: int = MAX_SIZE, seed: int = 0
) -> Worth:
    """How many times the data the symmetry is worth, by five-fold cross-validation on the model's training data.

    The model is fitted afresh on each subset, with and without the group, so any kernel and any inputs will do. The
    largest subset has four fifths of the data, and at most ``max_size`` points. The other arguments are those of
    ``split``.
    """
    return worth_of(read_model(model, group, target), max_size, seed)


def learning_curves(
    model: Any, group: Group | None = None, *, target: int | None = None, max_size: int = MAX_SIZE, seed: int = 0
) -> LearningCurves:
    """The whole curves behind ``symmetry_worth``, which takes the same arguments, and the gap at each size."""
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
