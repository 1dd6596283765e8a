"""Samples from invariant distributions: drawn afresh, made from a user's own, and recognised."""

import warnings

import numpy as np
import torch
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..groups.group import Group
from ..kernels import ExactKernel
from ..models.reading import read_count
from ..models.starting import column_spreads

_TESTED_ROWS = 400  # with more, a departure too small to matter would count
_TESTED_IMAGES = 6
_PLAINLY = 8  # standard errors, which an invariant sample exceeds less than once in 2,000 times


class NotInvariantWarning(UserWarning):
    """The inputs are plainly not invariant in distribution, so a figure that assumes they are was not given."""


def sample_gaussian(count: int, dim: int, seed: int = 0) -> Tensor:
    """Draw points from the standard normal distribution.

    Args:
        count: the number of points.
        dim: the number of columns.
        seed: for the random numbers.

    Returns:
        A float64 tensor of shape (count, dim).
    """
    return torch.as_tensor(np.random.default_rng(seed).standard_normal(_shape(count, dim)))


def sample_sphere(count: int, dim: int, seed: int = 0) -> Tensor:
    """Draw points uniformly from the unit sphere in ``dim`` dimensions.

    Args:
        count: the number of points.
        dim: the number of columns.
        seed: for the random numbers.

    Returns:
        A float64 tensor of shape (count, dim).
    """
    return torch.nn.functional.normalize(sample_gaussian(count, dim, seed), dim=-1)


def sample_cube(count: int, dim: int, seed: int = 0, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Draw points uniformly from a cube.

    Args:
        count: the number of points.
        dim: the number of columns.
        seed: for the random numbers.
        low: the lower bound of every column.
        high: the upper bound of every column.

    Returns:
        A float64 tensor of shape (count, dim).
    """
    return torch.as_tensor(np.random.default_rng(seed).uniform(low, high, _shape(count, dim)))


def generator(seed: int) -> np.random.Generator:
    # A stream of its own: the user's sample may well come from default_rng(seed).
    return np.random.default_rng([seed, 1])


def symmetrized(x: Tensor, group: Group, seed: int, size: int = 0) -> Tensor:
    """A sample of the invariant distribution nearest to that of ``x``: copies of ``x``, each row moved.

    There are as many copies as fit in ``size`` rows, and one at least. If whole orbits fit, they are what is given.
    """
    copies = max(1, size // len(x))
    if group.order <= copies:
        return group.orbit(x).flatten(0, 1)
    return group.on(x.shape[1]).random_images(x.repeat(copies, 1), generator(seed))


def some_rows(count: int, most: int, seed: int) -> Tensor:
    """The numbers of at most ``most`` rows, at random but in order."""
    return torch.from_numpy(np.sort(generator(seed).permutation(count)[:most]))


@torch.no_grad()
def looks_invariant(x: Tensor, group: Group) -> bool:
    """False if the rows plainly do not have the same distribution as their images, as when they are sorted.

    The mean of a residual kernel over pairs of rows is 0 for an invariant distribution, and positive otherwise.
    """
    x = x[some_rows(len(x), _TESTED_ROWS, seed=0)]
    base = RBFKernel(ard_num_dims=x.shape[1]).to(x)
    base.lengthscale = column_spreads(x, group) * x.shape[1] ** 0.5
    # A few images stand in for the group, which may have no average for this kernel.
    points = torch.cat([x, symmetrized(x, group, 0, _TESTED_IMAGES * len(x))])
    signs = x.new_full((len(points) // len(x),), -len(x) / (len(points) - len(x))).index_fill(
        0, torch.tensor(0, device=x.device), 1
    )
    blocks = ExactKernel(base)(points).to_dense().view(len(signs), len(x), len(signs), len(x))
    pairs = (signs @ (signs @ blocks.flatten(1)).view(len(x), len(signs), len(x))).fill_diagonal_(0)
    return bool(pairs.sum() <= _PLAINLY * 2**0.5 * pairs.norm() + 1e-10 * pairs.numel())


def warn_not_invariant(group: Group, consequence: str) -> str:
    note = f"The rows of x are not distributed like their images under {group!r} (are they sorted?). {consequence}"
    warnings.warn(note, NotInvariantWarning, stacklevel=3)
    return note


def _shape(count: int, dim: int) -> tuple[int, int]:
    return read_count("count", count), read_count("dim", dim)
