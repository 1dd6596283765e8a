"""The kernels at the leaves of an expression: a profile that we evaluate, or a function that we only call."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import has_float64
from ..groups.listing import Listing
from .distances import centre_of, squared_distances
from .elementwise import at_each
from .expressions import Expression, batch_of, on_both, select
from .profiles import Profile


class Form(Enum):
    """How a kernel reads its two inputs."""

    RADIAL = "a weighted distance"
    DOT = "a weighted inner product"
    PER_COLUMN = "the size of the difference in each column"


@dataclass(frozen=True)
class Structure:
    """What is known of a kernel whatever its parameters."""

    name: str
    form: Form | None
    columns: list[int] | None = None
    """The input columns that it reads, if not all."""
    ties: list[Any] | None = None
    """For each column read, a label for its own parameters. None if all columns share them."""

    @property
    def reads(self) -> frozenset[int] | None:
        return None if self.columns is None else frozenset(self.columns)

    def columns_read(self, width: int) -> np.ndarray:
        return np.arange(width) if self.columns is None else np.array(self.columns)

    def obstacle(self, listing: Listing) -> str | None:
        if listing.order == 1:
            return None
        if not listing.may_commute:
            return "the group is known only through a sample"
        columns = range(listing.width) if self.columns is None else self.columns
        if self.form is None:
            return f"nothing is known of {self.name}; pass commutes=True if k(gx, gy) = k(x, y)"
        if not listing.is_isometry:
            return "the group does not preserve distances"
        if self.form is Form.DOT and not listing.fixes_origin:
            return f"{self.name} reads inner products, and the group moves the origin"
        if self.form is Form.PER_COLUMN and not listing.only_reorders_and_flips:
            return f"{self.name} reads columns one by one, and the group blends them"
        if self.columns is None and self.ties is None:
            return None
        labels = defaultdict(list)
        for column, label in zip(columns, self.ties or [0] * len(columns), strict=True):
            labels[column].append(label)
        first_of_orbit: dict[int, int] = {}
        for column, orbit in enumerate(listing.column_orbits.tolist()):
            other = first_of_orbit.setdefault(orbit, column)
            if len(labels[column]) != len(labels[other]):
                return f"the group mixes columns {other} and {column}, which {self.name}'s active_dims separate"
            if sorted(labels[column]) != sorted(labels[other]):
                return (
                    f"the group mixes columns {other} and {column}, which have separate lengthscales in "
                    f"{self.name}; tie_lengthscales ties them"
                )
        return None


@dataclass(frozen=True, eq=False)
class Profiled(Expression):
    """``scale * profile(s, theta)``, with ``s`` a squared distance or inner product that has ``weights``."""

    structure: Structure
    profile: Profile
    weights: Tensor  # (..., 1, columns), or (..., 1, 1)
    theta: Tensor  # (..., 1, 1), or (..., 1, 2) for a profile that reads norms
    scale: Tensor  # (..., 1, 1)

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        a, b = select(self.structure.columns, x1, x2)
        s = squared_distances(a, b, self.weights) if self.profile.radial else (a * self.weights) @ b.mT
        return self.scale * self.at(s, *self.norms(x1, x2))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        x1, x2 = select(self.structure.columns, x1, x2)
        s = (self.weights * ((x1 - x2).square() if self.profile.radial else x1 * x2)).sum(-1, keepdim=True)
        return (self.scale * self.at(s, *(self._norms(x) for x in (x1, x2) if self.profile.reads_norms)))[..., 0]

    def at(self, s: Tensor, *norms: Tensor) -> Tensor:
        """The profile, without the scale."""
        return at_each(self.profile, s, *norms, *self.theta.split(1, dim=-1))

    def norms(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, ...]:
        """What ``at`` needs beside ``s``, for all pairs."""
        if not self.profile.reads_norms:
            return ()
        x1, x2 = select(self.structure.columns, x1, x2)
        return self._norms(x1), self._norms(x2).mT

    def column_weights(self, width: int) -> Tensor:
        """One for every column of the input, and 0 for those that the kernel does not read."""
        weights, columns = self.weights, self.structure.columns
        if columns is None:
            return weights.expand(*weights.shape[:-1], width)
        index, spread = torch.tensor(columns, device=weights.device), weights.expand(*weights.shape[:-1], len(columns))
        return weights.new_zeros(*weights.shape[:-1], width).index_add(-1, index, spread)

    def _norms(self, x: Tensor) -> Tensor:
        return (self.weights * x * x).sum(-1, keepdim=True)

    def obstacle(self, listing: Listing) -> str | None:
        return self.structure.obstacle(listing)

    def scaled(self, factor: Tensor) -> "Profiled":
        return replace(self, scale=self.scale * factor)

    @cached_property
    def cost(self) -> float:
        return 5 + self.profile.cost

    @cached_property
    def reads(self) -> frozenset[int] | None:
        return self.structure.reads


@dataclass(frozen=True, eq=False)
class Opaque(Expression):
    """A kernel that can only be called, as ``function(parameters, x1, x2, diagonal)``."""

    structure: Structure
    function: Callable[[tuple[Tensor, ...], Tensor, Tensor, bool], Tensor]
    parameters: tuple[Tensor, ...]
    batch: torch.Size
    outputs_per_input: int
    careful: bool = True
    """Whether to make up for the digits that the function may lose on the blocks of a sum."""

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.careful and self.structure.form in (Form.RADIAL, Form.PER_COLUMN):
            centre = centre_of(x1)
            x1, x2 = on_both(lambda x: x - centre, x1, x2)
        if self.careful and x1.dtype == torch.float32 and has_float64(x1.device):
            try:
                doubled = tuple(parameter.double() for parameter in self.parameters)
                return self.function(doubled, *on_both(Tensor.double, x1, x2), False).float()
            except RuntimeError:  # it holds single-precision tensors of its own
                pass
        return self.function(self.parameters, x1, x2, False)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        if x2 is x1:  # the only case in which GPyTorch promises a diagonal
            # Without the batch on x, GPyTorch would take n diagonals of n points for a matrix.
            x1 = x1.expand(*batch_of(self, x1, x1), -1, -1)
            return self.function(self.parameters, x1, x1, True)
        blocks = zip(x1.split(128, dim=-2), x2.split(128, dim=-2), strict=True)
        return torch.cat([self.dense(*block).diagonal(dim1=-2, dim2=-1) for block in blocks], dim=-1)

    def obstacle(self, listing: Listing) -> str | None:
        return self.structure.obstacle(listing)

    @cached_property
    def cost(self) -> float:
        return 15

    @cached_property
    def reads(self) -> frozenset[int] | None:
        return self.structure.reads

    @cached_property
    def outputs(self) -> int:
        return self.outputs_per_input

    @cached_property
    def batch_shape(self) -> torch.Size:
        return self.batch
