"""BoTorch's default model, with a symmetry."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms.input import AffineInputTransform
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from torch import Tensor

from ..groups.group import Group, as_group
from ..groups.listing import Listing
from ..groups.sampled import SampledGroup
from ..kernels import InvariantKernel, SoftInvariantKernel, tie_lengthscales
from ..kernels.exact import overrides_forward, prior_at
from ..models.reading import as_tensor, check_finite
from ..models.starting import column_spreads

# Where each parameter has its outputs, for subset_output.
_OUTPUT_DIMENSIONS = {
    "mean_module.raw_constant": -1,
    "covar_module.raw_weight": -1,
    "covar_module.base_kernel.raw_lengthscale": -3,
    "likelihood.noise_covar.raw_noise": -2,
}


class InvariantSingleTaskGP(SingleTaskGP):
    """BoTorch's ``SingleTaskGP``, with its kernel averaged over ``group``.

    The kernel is also normalised, so that no region looks more uncertain than another before there are data. The model
    scales its own inputs, so do not add an input transform.

    Args:
        train_X: inputs of shape (..., n, d).
        train_Y: observations of shape (..., n, outputs).
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        bounds: the lower and the upper bounds of a box that the group maps to itself, with shape (2, d). Inputs are
            scaled by the sides of the box, or by the spread of ``train_X`` if there is none.
        soft: allow the function to be only nearly invariant.
        base_kernel: the kernel to average, which sees the scaled inputs. By default it is BoTorch's, with tied
            lengthscales.
        **kwargs: ``train_Yvar``, ``likelihood``, ``mean_module`` and ``outcome_transform``, which are passed on to
            ``SingleTaskGP``.

    >>> from torch_invariant.groups import Symmetric
    >>> X = torch.rand(8, 2, dtype=torch.float64)
    >>> model = InvariantSingleTaskGP(X, X.prod(-1, keepdim=True), Symmetric(2), bounds=[[0, 0], [1, 1]])
    >>> new = torch.tensor([[0.2, 0.7], [0.7, 0.2]], dtype=torch.float64)
    >>> torch.allclose(*model.posterior(new).mean)
    True
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        group: Group | None,
        bounds: Any = None,
        soft: bool = False,
        *,
        base_kernel: Kernel | None = None,
        **kwargs: Any,
    ) -> None:
        self._validate_tensor_args(X=train_X, Y=train_Y)
        check_finite("train_X", train_X)
        group, batch = as_group(group), self.get_batch_dimensions(train_X, train_Y)[1]
        if default := base_kernel is None:
            base_kernel = tie_lengthscales(get_covar_module_with_dim_scaled_prior(train_X.shape[-1], batch), group)
        scaling = _scaling(train_X, group, bounds)
        if isinstance(group, SampledGroup):  # no scaling is known to commute with it, so it acts in the user's units
            sampler, action, *rest = group.arguments
            group = SampledGroup(sampler, partial(_act_unscaled, action, scaling), *rest)
        kernel = (SoftInvariantKernel if soft else InvariantKernel)(base_kernel, group, normalize=True)
        kernel(train_X[..., :0, :])  # refuses now a kernel that has no average
        super().__init__(train_X, train_Y, covar_module=kernel, input_transform=scaling, **kwargs)
        if default and not kwargs.keys() & {"likelihood", "mean_module"}:
            self._subset_batch_dict = _OUTPUT_DIMENSIONS

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], **kwargs: Any
    ) -> tuple[Any, ...]:
        if overrides_forward(self, InvariantSingleTaskGP):
            return super()._get_test_prior_mean_and_covariances(train_inputs, test_inputs, **kwargs)
        (train_x,), (x,) = train_inputs, test_inputs
        return *prior_at(self, x, x, train_x), MultivariateNormal


def _act_unscaled(action: Any, scaling: AffineInputTransform, element: Any, x: Tensor) -> Tensor:
    return scaling.transform(action(element, scaling.untransform(x)))


def _scaling(x: Tensor, group: Group, bounds: Any) -> AffineInputTransform:
    """To a box with sides of 1. It keeps a point that the group fixes in place, and so commutes with the group."""
    listing = group.on(x.shape[-1])
    if bounds is None:
        middle, sides = x.detach().flatten(0, -2).mean(0), 12**0.5 * column_spreads(x, group)
    else:
        box = _read_bounds(as_tensor(bounds).to(x), listing)
        middle, sides = box.mean(0), torch.where(box[1] > box[0], box[1] - box[0], 1)
    offset = listing.mean_image(middle) - sides * listing.mean_image(0 * middle)
    return AffineInputTransform(x.shape[-1], coefficient=sides, offset=offset)


def _read_bounds(box: Tensor, listing: Listing) -> Tensor:
    if box.shape != (2, listing.width) or not (box.isfinite().all() and (box[0] <= box[1]).all()):
        raise ValueError(f"bounds must be a row of {listing.width} finite lower bounds, and one of upper bounds.")
    if isinstance(listing.group, SampledGroup):  # whose action on a box cannot be checked
        return box
    slack = 1e-6 * (box[1] - box[0])
    images = (image.sort(0).values for image in listing.generator_images(box))
    if not listing.only_reorders_and_flips or any(((image - box).abs() > slack).any() for image in images):
        raise ValueError(
            f"{listing.group!r} does not preserve the bounds {box.tolist()}. Give interchangeable columns the same "
            "bounds, and put the centre of a flip in their middle. No box survives a rotation: leave bounds out then."
        )
    return box
