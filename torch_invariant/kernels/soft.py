"""A kernel for functions that are only nearly invariant."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.derived import Normalized, least_share, softened
from ..averaging.expressions import Expression
from ..groups.group import Group
from .base import Hyperparameter
from .invariant import GroupKernel, NotCommutingError


class SoftInvariantKernel(GroupKernel):
    """A kernel for nearly invariant functions: ``k̄ + weight · k⊥``, for the cost of one average.

    Here ``k̄`` is the ``InvariantKernel`` of the base, and ``k⊥`` is its ``ResidualKernel``.

    Args:
        base_kernel: a GPyTorch kernel that commutes with the group, so that ``k(gx, gy) = k(x, y)``.
        group: a group from ``torch_invariant.groups``, or None. One from ``from_sampler`` is refused.
        normalize: divide by the standard deviations at both inputs, so that ``k(x, x) = 1``.
        weight: the starting value of the trainable weight. 0 gives the invariant kernel, and 1 gives the base.
        **kwargs: ``commutes``, which declares that a kernel of your own commutes with the group, and GPyTorch's
            ``active_dims`` and ``batch_shape``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant.groups import Symmetric
    >>> kernel, x = SoftInvariantKernel(RBFKernel(), Symmetric(3), weight=1.0), torch.rand(4, 3)
    >>> kernel(x).to_dense().allclose(RBFKernel()(x).to_dense(), atol=1e-5)
    True
    """

    weight = Hyperparameter()

    def __init__(
        self, base_kernel: Kernel, group: Group | None, normalize: bool = False, *, weight: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(base_kernel, group, **kwargs)
        self.normalize = normalize
        self.register_parameter("raw_weight", torch.nn.Parameter(torch.zeros(self.batch_shape, dtype=torch.float64)))
        self.register_constraint("raw_weight", Positive())
        self.weight = weight

    def expression(self, x: Tensor, **params: Any) -> Expression:
        base, listing = self._describe_base(x, params)
        if not listing.may_commute:
            raise NotCommutingError("SoftInvariantKernel cannot take a sampled group. Add a plain kernel instead.")
        if (obstacle := base.obstacle(listing)) and not self.commutes:
            raise NotCommutingError(
                f"SoftInvariantKernel needs a base that commutes with the group, but {obstacle}. Use one lengthscale, "
                "or tie_lengthscales(base_kernel, group)."
            )
        soft = softened(base, listing, self.weight.to(x)[..., None, None], self.commutes)
        return Normalized(soft, soft, least_share(base, listing)) if self.normalize else soft
