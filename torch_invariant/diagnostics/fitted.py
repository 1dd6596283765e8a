"""Sees any fitted model as the ridge regression that gives its predictions."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean, Mean, ZeroMean
from gpytorch.models import ExactGP, IndependentModelList
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..averaging.expressions import Expression
from ..devices import check_float64
from ..groups.columns import is_count
from ..groups.group import Group, as_group
from ..kernels import ExactKernel, InvariantKernel, SoftInvariantKernel
from ..models.estimators import GPRegressor, KernelRidge
from ..models.nystrom import SparseGP
from ..models.reading import check_columns, read_points, read_sample
from ..models.ridge import RidgePredictor
from ..models.starting import forget_lengthscales, with_scale
from .parts import Parts, blend

_PROBED_ROWS = 32  # on which a model's forward must give what its parts do


@dataclass(frozen=True, eq=False)
class Fitted:
    kernel: Kernel
    """The base kernel, scale included."""
    group: Group
    """The group in question."""
    x: Tensor
    y: Tensor
    intercept: float
    alpha: float
    weight: float
    """Of the residual in the kernel that it was trained with: 0 for the invariant kernel, and 1 for the plain one."""
    recipe: GPRegressor | KernelRidge
    """An estimator that is not fitted, and would fit other data in the same way."""

    def own_kernel(self, kernels: Parts[Expression]) -> Expression:
        """The one that it was trained with."""
        return blend(kernels, (1.0, self.weight), self.x)

    def estimator(self, with_symmetry: bool) -> GPRegressor | KernelRidge:
        return clone(self.recipe).set_params(group=self.group if with_symmetry else None)


def count_targets(model: Any) -> int:
    inner = getattr(model, "model_", model)
    if isinstance(inner, RidgePredictor):
        return inner.intercept.numel()
    return len(inner.models) if isinstance(inner, IndependentModelList) else 1


@torch.no_grad()
def read_model(model: Any, group: Group | None, target: int | None) -> Fitted:
    """``group`` is for a model that has none, and ``target`` picks one of several."""
    if isinstance(model, GPRegressor | KernelRidge):
        check_is_fitted(model)
    elif not isinstance(model, ExactGP):
        raise TypeError(f"Expected a fitted GPRegressor, KernelRidge or ExactGP; found {type(model).__name__}.")
    if isinstance(getattr(model, "model_", None), SparseGP | torch.nn.ModuleList):
        raise ValueError("A Nyström model keeps no training data. Ask about one fitted exactly to a few thousand rows.")
    count = count_targets(model)
    index = 0 if target is None and count == 1 else target
    if index is None or not is_count(index, least=0) or index >= count:
        raise ValueError(f"The model has {count} targets. Pick one with target=, from 0 to {count - 1}.")
    inner = getattr(model, "model_", model)
    if isinstance(inner, RidgePredictor):
        kernel, own_group, x, alpha = deepcopy(inner.base_kernel), inner.group, inner.centers, inner.alpha
        y, intercept = inner.targets.reshape(len(x), -1)[:, index], inner.intercept.flatten()[index].item()
        weight = float(inner.averaging != "kernel")
        recipe = clone(model).set_params(averaging="predictor" if inner.averaging == "predictor" else "kernel")
    else:
        gp = inner.models[index] if isinstance(inner, IndependentModelList) else inner
        check_float64(gp.train_targets.device)
        base, scale, own_group, weight, intercept = _read_gp(gp)
        x, y, alpha = gp.train_inputs[0], gp.train_targets, gp.likelihood.noise.item()
        kernel = with_scale(deepcopy(base).double(), scale)
        recipe = (
            GPRegressor(None, forget_lengthscales(deepcopy(base)), weight > 0, device=x.device)
            if model is gp
            else clone(model)
        )

    asked = as_group(group).resolve(list(getattr(model, "feature_names_in_", []))) if group else own_group
    asked = asked if group else getattr(model, "group_", asked)  # a soft model may have dropped its group
    if asked.order == 1:
        raise ValueError("The model has no symmetry. Name the one to ask about, with group=.")
    weight = weight if own_group.order > 1 else 1.0
    if weight != 1 and asked != own_group:
        raise ValueError(f"The model was trained with {own_group!r}. To ask about another group, fit one with none.")
    asked.on(x.shape[-1])
    return Fitted(kernel, asked, x.detach().double(), y.detach().double(), intercept, alpha, weight, recipe)


def read_new_points(model: Any, fitted: Fitted, x: Any, least: int = 1) -> Tensor:
    check_columns("x", x, getattr(model, "feature_names_in_", None))
    return read_points(read_sample(x, fitted.group, least)[0], fitted.x)


def _read_gp(gp: ExactGP) -> tuple[Kernel, float, Group, float, float]:
    """The base kernel, its scale, the group, the weight of the residual and the constant mean."""
    if hasattr(gp, "input_transform") or hasattr(gp, "outcome_transform"):
        raise ValueError(
            "This model transforms its inputs or its targets, so its kernel and data are not in your units. Build it "
            "with no input_transform and outcome_transform=None, or give its base kernel and data to the diagnostics "
            "that take those."
        )
    kernels, means = ([part for part in gp.children() if isinstance(part, kind)] for kind in (Kernel, Mean))
    plain_mean = len(means) == 1 and type(means[0]) in (ConstantMean, ZeroMean)
    if (
        len(kernels) != 1
        or not plain_mean
        or type(gp.likelihood) is not GaussianLikelihood
        or gp.train_targets.dim() > 1
    ):
        raise ValueError(
            "Only a GP with one kernel, a constant or zero mean, a GaussianLikelihood and no batch can be read. "
            "Give its base kernel and data to the diagnostics that take those."
        )
    kernel, scale, group = kernels[0], 1.0, as_group(None)
    while type(kernel) in (ScaleKernel, ExactKernel) and kernel.active_dims is None:
        kernel, scale = kernel.base_kernel, scale * float(getattr(kernel, "outputscale", 1))
    whole, weight = kernel, 0.0
    if type(kernel) in (InvariantKernel, SoftInvariantKernel) and kernel.active_dims is None and not kernel.normalize:
        kernel, group, weight = kernel.base_kernel, kernel.group, float(getattr(kernel, "weight", 0))
    constant = float(getattr(means[0], "constant", 0))
    x = gp.train_inputs[0][:: -(-len(gp.train_targets) // _PROBED_ROWS)]
    prior, expected = gp.forward(x), scale * whole(x).to_dense()
    if (prior.mean != constant).any():
        raise ValueError(
            "This model's forward adds to its constant mean, which the diagnostics cannot split. Subtract that trend "
            "from the targets, and fit a model without it."
        )
    hidden_average = group.order == 1 and any(
        isinstance(part, InvariantKernel | SoftInvariantKernel) for part in kernel.modules()
    )
    if hidden_average or not prior.covariance_matrix.allclose(expected, rtol=1e-3, atol=1e-4 * expected.max().item()):
        raise ValueError(
            "Only a GP whose covariance is a scaled InvariantKernel of its inputs as they are, not normalised, can be "
            "read. Give its base kernel and data to the diagnostics that take those."
        )
    return kernel, scale, group, weight, constant
