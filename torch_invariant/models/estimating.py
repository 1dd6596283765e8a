"""What every estimator does around its own fit and prediction."""

import warnings
from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ..progress import progress_bar
from .fitting import FitResult
from .reading import as_tensor

FLOATS = [np.float64, np.float32]  # either stays as it is, so a memory-mapped array is not copied

Fit = TypeVar("Fit", bound=Callable[..., Any])


def all_or_nothing(fit: Fit) -> Fit:
    """Runs ``fit`` on a copy of the estimator, so that one that fails changes nothing."""

    @wraps(fit)
    def on_a_copy(self: Any, *arguments: Any, **options: Any) -> Any:
        with torch.inference_mode(False):
            self.__dict__ = fit(copy(self), *arguments, **options).__dict__
        return self

    return cast(Fit, on_a_copy)


@torch.no_grad()
def in_runs(estimator: Any, X: Any, predict: Callable[[Tensor], Tensor], length: int = 4_096) -> np.ndarray:
    """``predict`` on the rows of ``X``. Memory beyond the result does not depend on their number."""
    check_is_fitted(estimator)
    X, result = validate_data(estimator, untorched(X), dtype=FLOATS, reset=False), np.empty(0)
    starts = range(0, len(X), length)
    for start in progress_bar("Predicting", "runs", starts) if len(starts) > 1 else starts:
        values = predict(as_tensor(X[start : start + length]).double()).numpy(force=True)
        result = result if start else np.empty((len(X), *values.shape[1:]))
        result[start : start + length] = values
    return result


def untorched(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if isinstance(values, Tensor) else values


def warn_unless_converged(result: FitResult) -> FitResult:
    if not result.converged:
        warnings.warn(f"The fit of the hyperparameters did not converge: {result.message}.", ConvergenceWarning, 2)
    return result
