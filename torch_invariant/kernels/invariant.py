"""The invariant part of a kernel, and the rest."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.derived import Normalized, normalized, residual
from ..averaging.expressions import Expression
from ..averaging.leaves import Structure
from ..averaging.methods import average, methods
from ..groups.group import Group, as_group
from ..groups.listing import Listing
from .base import WrappingKernel
from .describe import as_opaque, describe

_PROBE_POINTS = 6


class NotCommutingError(ValueError):
    """A base kernel was taken to commute with a group, and does not."""


class GroupKernel(WrappingKernel):
    def __init__(self, base_kernel: Kernel, group: Group | None, *, commutes: bool = False, **kwargs: Any) -> None:
        super().__init__(base_kernel, **kwargs)
        self.group = as_group(group)
        self.commutes = commutes

    def explain(self, x: Tensor) -> str:
        """Say which method computes this kernel on inputs like ``x``, and why.

        Args:
            x: points of shape (..., n, d). The method can depend on their width and their device.

        Returns:
            Text with one line for each sum over the group.
        """
        x = self.selected(x)
        return "\n".join(methods(self.expression(x), x.device)) or "no sum is needed"

    def raw_variances(self, x: Tensor) -> Tensor:
        """Compute the prior variances ``k(x, x)`` as they are before ``normalize`` divides by them.

        Args:
            x: points of shape (..., n, d).

        Returns:
            The variances, of shape (..., n), or (..., n·t) for a kernel with t outputs.
        """
        x = self.selected(x)
        kernel = self.expression(x)
        return (kernel.inner if isinstance(kernel, Normalized) else kernel).diagonal(x, x)

    def extra_repr(self) -> str:
        return f"group={self.group!r}"

    def _describe_base(self, x: Tensor, params: dict[str, Any]) -> tuple[Expression, Listing]:
        listing = self.group.on(x.shape[-1])
        base = describe(self.base_kernel, x, **params)
        if self.commutes and x.numel() and base.obstacle(listing):
            self._probe(x, listing, params)
        return base, listing

    @torch.no_grad()
    def _probe(self, x: Tensor, listing: Listing, params: dict[str, Any]) -> None:
        """Refuse a false claim. Fresh parameters are often all equal, so perturbed ones are tried too."""
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.rand(like.shape, generator=generator, device="cpu").to(like)

        rows = x.flatten(0, -2)[:_PROBE_POINTS]
        # Short lengthscales see only near pairs, and the data may be one point that the group fixes.
        points = torch.cat([rows, *(rows + step * (1 + rows.abs()) * noise(rows) for step in (1e-3, 0.03, 0.5))])
        base = as_opaque(self.base_kernel, x, Structure("", None), True, params)
        perturbed = base.bind([value + 0.3 * (1 + value.abs()).sqrt() * noise(value) for value in base.tensors])
        for kernel in (base, perturbed):
            expected = kernel.dense(points, points).nan_to_num(0)
            for moved in listing.generator_images(points):
                error = (kernel.dense(moved, moved) - expected).nan_to_num(0).abs().max()
                if error > torch.finfo(x.dtype).eps ** 0.4 * expected.abs().max():
                    raise NotCommutingError(
                        f"commutes=True is false: {type(self.base_kernel).__name__} does not commute with "
                        f"{self.group!r}, as k(gx, gy) and k(x, y) differ by {error:.2g} at some parameter values. "
                        "Leave it out for the double sum, which is right for any kernel, or use tie_lengthscales."
                    )


class InvariantKernel(GroupKernel):
    """``base_kernel`` averaged over ``group`` in both inputs. Every function that it models is invariant.

    Args:
        base_kernel: any GPyTorch kernel. The group acts before the base selects its ``active_dims``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        normalize: divide by the standard deviations at both inputs, so that ``k(x, x) = 1``.
        commutes: declare that a kernel of your own has ``k(gx, gy) = k(x, y)`` for all its parameter values, which
            saves a factor of ``group.order``. The claim is checked numerically, and refused if false.
        **kwargs: GPyTorch's ``active_dims``, the columns to select before the group acts, and ``batch_shape``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant.groups import Symmetric
    >>> kernel = InvariantKernel(RBFKernel(), Symmetric(2), normalize=True)
    >>> round(kernel(torch.tensor([[0.0, 1.0]]), torch.tensor([[1.0, 0.0]])).to_dense().item(), 5)
    1.0
    """

    def __init__(
        self,
        base_kernel: Kernel,
        group: Group | None,
        normalize: bool = False,
        *,
        commutes: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(base_kernel, group, commutes=commutes, **kwargs)
        self.normalize = normalize

    @torch.no_grad()
    def invariance_error(self, x: Any, seed: int = 0) -> float:
        """Measure how much the Gram matrix changes when the points on one side are moved by random group elements.

        Args:
            x: points of shape (..., n, d).
            seed: for the random elements.

        Returns:
            The root mean square change of the entries, relative to their root mean square. It is only rounding error,
            unless the group comes from ``from_sampler``.
        """
        x = self.selected(x)
        gram, moved = (self._evaluate(rows, x, False).to_dense() for rows in (x, self.group.random_images(x, seed)))
        return ((moved - gram).norm() / gram.norm()).nan_to_num(0).item()

    def expression(self, x: Tensor, **params: Any) -> Expression:
        return (normalized if self.normalize else average)(*self._describe_base(x, params), declared=self.commutes)


class ResidualKernel(GroupKernel):
    """What averaging removes from ``base_kernel``. Every function that it models averages to 0 over ``group``.

    For a base that commutes with the group, this is the base minus its ``InvariantKernel``.

    Args:
        base_kernel: any GPyTorch kernel. The group acts before the base selects its ``active_dims``.
        group: a group from ``torch_invariant.groups``, or None for no symmetry.
        commutes: declare that a kernel of your own has ``k(gx, gy) = k(x, y)`` for all its parameter values, which
            saves a factor of ``group.order``. The claim is checked numerically, and refused if false.
        **kwargs: GPyTorch's ``active_dims``, the columns to select before the group acts, and ``batch_shape``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant.groups import Symmetric
    >>> base, group, x = RBFKernel(), Symmetric(3), torch.rand(4, 3)
    >>> total = InvariantKernel(base, group)(x).to_dense() + ResidualKernel(base, group)(x).to_dense()
    >>> total.allclose(base(x).to_dense(), atol=1e-5)
    True
    """

    def expression(self, x: Tensor, **params: Any) -> Expression:
        return residual(*self._describe_base(x, params), x, declared=self.commutes)
