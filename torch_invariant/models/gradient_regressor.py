"""A scikit-learn style estimator for values and gradients."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_array, validate_data
from torch import Tensor

from ..averaging.derivatives import Sites
from ..groups.group import Group
from .estimating import all_or_nothing, in_runs, untorched, warn_unless_converged
from .fitting import fit_to_loss
from .gradient_gp import GradientGP
from .reading import as_tensor, check_finite, column_names, group_for, read_device, read_targets
from .starting import column_spreads, default_kernel, start_lengthscales, with_scale

_FIT_SIZE = 2_000  # observations
_RUN = 1_024


class GradientRegressor(RegressorMixin, BaseEstimator):
    """An invariant GP that learns from values, gradients or both, and predicts both.

    Args:
        group: a finite group that is small enough to list, or None. It acts on the features, if there are any.
        kernel: an RBF, rational quadratic, Matérn-5/2 or Matérn-3/2 kernel that commutes with the group, of which a
            copy is fitted. By default it is Matérn-5/2 with tied lengthscales.
        features: a differentiable function from a tensor of shape (n, d) to one of shape (n, features), on which the
            kernel then acts. Gradients are still taken with respect to the original inputs.
        device: the torch device to compute on. Results are NumPy arrays on any device.

    Attributes:
        model_: the GP, as a torch module.
        fit_result_: the ``FitResult`` of its hyperparameters.
        group_: the group, with positions in place of column names.
        features_: the feature map in use. It is a copy if ``features`` is a torch module.

    >>> from torch_invariant.groups import SignFlips
    >>> X = np.linspace(0, 2, 6)[:, None]
    >>> model = GradientRegressor(SignFlips(1)).fit(X, np.cos(X[:, 0]), gradients=-np.sin(X))
    >>> model.predict([[-1.0]]).round(2), model.predict_gradients([[-1.0]]).round(2)
    (array([0.54]), array([[0.84]]))
    """

    def __init__(
        self,
        group: Group | None = None,
        kernel: Kernel | None = None,
        features: Callable[[Tensor], Tensor] | None = None,
        *,
        device: Any = "cpu",
    ) -> None:
        self.group = group
        self.kernel = kernel
        self.features = features
        self.device = device

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, gradients: Any = None) -> Self:
        """Fit to values, gradients or both. A fit that fails or is interrupted leaves the estimator as it was.

        Args:
            X: inputs of shape (n, d), with at least two rows.
            y: values of shape (n,), or None. Gradients alone determine the function only up to a constant.
            gradients: gradients of shape (n, d), or None.

        Returns:
            This estimator.
        """
        if y is None and gradients is None:
            raise ValueError("Give the values y, their gradients, or both.")
        device, self.group_ = read_device(self.device), group_for(X if self.features is None else None, self.group)
        if (names := column_names(X)) and set(column_names(gradients) or ()) == set(names):
            gradients = gradients[names]
        x = as_tensor(validate_data(self, untorched(X), dtype=np.float64, ensure_min_samples=2)).to(device)
        self.features_ = self.features
        if isinstance(self.features, torch.nn.Module):  # a copy, since the user may go on training theirs
            self.features_ = deepcopy(self.features).to(device, torch.float64).eval()
        columns = [] if y is None else [read_targets(y, x)[:, None]]
        if gradients is not None:
            slopes = as_tensor(check_array(untorched(gradients), input_name="gradients")).to(x)
            if slopes.shape != x.shape:
                raise ValueError(f"gradients must have the shape of X, {tuple(x.shape)}; found {tuple(slopes.shape)}.")
            columns.append(slopes)
        self._fit(self._sites(x, y is not None, gradients is not None), torch.cat(columns, dim=1))
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the function's values at new inputs.

        Args:
            X: inputs of shape (m, d).
            return_std: also return the standard deviations. They include the noise if values were observed.

        Returns:
            ``mean``, or ``(mean, std)``. Each is an array of shape (m,).
        """
        results = tuple(part[:, 0] for part in self._predict(X, False, return_std))
        return results if return_std else results[0]

    def predict_gradients(self, X: Any, return_std: bool = False) -> Any:
        """Predict the function's gradients at new inputs.

        Args:
            X: inputs of shape (m, d).
            return_std: also return the standard deviations. They include the noise if gradients were observed.

        Returns:
            ``mean``, or ``(mean, std)``. Each is an array of shape (m, d).
        """
        results = self._predict(X, True, return_std)
        return results if return_std else results[0]

    def _fit(self, sites: Sites, targets: Tensor) -> None:
        points = sites.points
        kernel = default_kernel(points.shape[1], self.group_) if self.kernel is None else deepcopy(self.kernel)
        start_lengthscales(kernel.to(points), column_spreads(points, self.group_))
        model = GradientGP(with_scale(kernel, 1.0).to(points), self.group_, sites, targets)
        model.check_size(len(points), sites.each)
        rows = torch.from_numpy(np.random.default_rng(0).permutation(len(points))[: max(2, _FIT_SIZE // sites.each)])
        self.fit_result_ = warn_unless_converged(
            fit_to_loss(model, lambda: model.loss(sites.rows(rows), targets[rows]))
        )
        model.condition(sites, targets)
        self.model_ = model

    def _predict(self, X: Any, slopes: bool, with_std: bool) -> tuple[np.ndarray, ...]:
        def moments(x: Tensor) -> Tensor:
            sites = self._sites(x.to(self.model_.centre), not slopes, slopes)
            values, gradients = self.model_.predict(sites.points)
            mean = (sites.directions @ gradients[..., None])[..., 0] if slopes else values[:, None]
            return torch.stack([mean, self.model_.variances(sites).sqrt()] if with_std else [mean], dim=1)

        return tuple(in_runs(self, X, moments, _RUN).swapaxes(0, 1))

    def _sites(self, x: Tensor, with_values: bool, with_slopes: bool) -> Sites:
        features = self.features_ or (lambda rows: rows)
        points = features(x).detach()
        if points.dim() != 2 or len(points) != len(x):
            raise ValueError(f"features must give one row for each of the {len(x)}; found shape {tuple(points.shape)}.")
        axes = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
        steps = [axis.expand_as(x) for axis in axes] if with_slopes else []
        slopes = [torch.autograd.functional.jvp(features, x, step)[1] if self.features_ else step for step in steps]
        directions = torch.stack(slopes, dim=1) if slopes else points[:, None][:, :0]
        check_finite("The feature map or its derivative", torch.cat([points[:, None], directions], dim=1))
        return Sites(points.to(x), directions.to(x), with_values)
