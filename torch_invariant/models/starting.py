"""Starting values from the data, so that a fit does not depend on the user's units."""

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, MaternKernel, PeriodicKernel, ScaleKernel
from torch import Tensor

from ..groups.group import Group
from ..groups.listing import orbit_means
from ..kernels.tying import readers, tie_lengthscales


def default_kernel(width: int, group: Group, batch: tuple[int, ...] = ()) -> Kernel:
    positive = on_log_scale(torch.zeros((), dtype=torch.float64))
    matern = MaternKernel(2.5, ard_num_dims=width, batch_shape=torch.Size(batch), lengthscale_constraint=positive)
    return tie_lengthscales(matern, group)


def column_spreads(x: Tensor, group: Group) -> Tensor:
    """The standard deviation of each column over all images of ``x``, pooled where the group mixes columns."""
    rows, listing = x.detach().flatten(0, -2), group.on(x.shape[-1])
    centre = listing.mean_image(rows.mean(0))
    return _unless_constant(listing.column_variances(rows).sqrt(), orbit_means(centre.abs(), listing.column_orbits))


def target_spread(y: Tensor) -> Tensor:
    """The standard deviation along the last dimension."""
    return _unless_constant(y.detach().std(-1, correction=0), y.detach().mean(-1).abs())


def start_lengthscales(kernel: Kernel, spreads: Tensor) -> None:
    """Bring the lengthscales that the user has left alone to the distance between typical points."""
    for part, columns in readers(kernel):
        if not _may_start(part) or part.raw_lengthscale.abs().max() > 1e-6:  # GPyTorch's default is 0
            continue
        read = spreads if columns is None else spreads[columns]
        start = read * len(read) ** 0.5 if part.lengthscale.shape[-1] == len(read) else read.norm()
        if part.raw_lengthscale_constraint.check(start):
            part.lengthscale = start.expand_as(part.lengthscale)


def forget_lengthscales(kernel: Kernel) -> Kernel:
    """Put the lengthscales back to GPyTorch's default, so that they start from the data again."""
    for part, _ in readers(kernel):
        if _may_start(part):
            part.raw_lengthscale.data.zero_()
    return kernel


def with_scale(kernel: Kernel, scale: float) -> ScaleKernel:
    """The kernel times a number of any size, in float64."""
    value = torch.tensor(scale, dtype=torch.float64, device=kernel.device)
    return ScaleKernel(kernel, outputscale_constraint=on_log_scale(0 * value)).to(value).initialize(outputscale=value)


def on_log_scale(floor: Tensor) -> GreaterThan:
    """A constraint that suits values of any size, with its floor in full precision."""
    constraint = GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log).to(floor)
    constraint.lower_bound = floor if floor.numel() > 1 else floor.reshape(())
    return constraint


def _may_start(kernel: Kernel) -> bool:
    """Whether the kernel has a lengthscale in the input's units that is neither frozen nor given a prior."""
    if not kernel.has_lengthscale or isinstance(kernel, PeriodicKernel) or hasattr(kernel, "lengthscale_prior"):
        return False
    return kernel.raw_lengthscale.requires_grad


def _unless_constant(spread: Tensor, size: Tensor) -> Tensor:
    """Constant data have no spread beyond rounding. Their size stands in for it, or 1 if they are all 0."""
    constant = spread <= 4 * torch.finfo(spread.dtype).eps * size
    return torch.where(constant, torch.where(size > 0, size, 1), spread)
