"""A group on inputs of one width: its elements, a slice at a time, and the facts that kernels ask about."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .action import MAX_ORDER, ROUNDING, Action, Embedding, Matrix, Table

if TYPE_CHECKING:
    from .group import Group

MAX_ORBIT_ENTRIES = 2_000_000_000
_KEPT_ENTRIES = 1 << 20


class Listing:
    """Elements are rows of an integer table: image ``g`` of ``x`` is ``readings(x)[table[g]]``."""

    def __init__(self, group: "Group", positions: list[int], width: int) -> None:
        self.group, self.width, self._positions = group, width, positions

    def __reduce__(self) -> tuple[Any, ...]:
        return self.group.on, (self.width,)

    @property
    def order(self) -> int:
        return self.group.order

    def check_listable(self) -> None:
        limit = min(MAX_ORDER, MAX_ORBIT_ENTRIES // max(1, self.width))
        if self.order > limit:
            raise ValueError(
                f"{self.group!r} has order {spell_count(self.order)}, and a sum over it would not finish: the "
                f"limit is {limit:,} elements on {self.width:,} columns. Use a subgroup (such as Cyclic, or "
                "Symmetric on fewer columns), or give a plain kernel features that are already invariant, such as "
                "sorted columns."
            )

    def elements(self, start: int, stop: int) -> Table:
        """Elements ``start`` to ``stop``, with shape (count, width). Element 0 is the identity."""
        if self.order * self.width <= _KEPT_ENTRIES:
            return self._all_elements[start:stop]
        return self._compose(start, stop)

    @cached_property
    def identity(self) -> Table:
        return np.arange(self.width)[None]

    @property
    def generators(self) -> Table:
        return self._action.generators[:, : self.width]

    def readings(self, x: Tensor) -> Tensor:
        if self._action.size == self.width:
            return x
        x = x if x.is_floating_point() else x.double()
        extras = torch.as_tensor(self._extras).to(x)
        return torch.cat([x, x @ extras[:, :-1].T + extras[:, -1]], dim=-1)

    def readings_backward(self, gradient: Tensor) -> Tensor:
        """Turn a gradient in the readings into one in the columns."""
        if self._action.size == self.width:
            return gradient
        extras = torch.as_tensor(self._extras[:, :-1]).to(gradient)
        return gradient[..., : self.width] + gradient[..., self.width :] @ extras

    def images(self, x: Tensor, elements: Table) -> Tensor:
        """Images of the rows of ``x``, with shape (..., elements, rows, width)."""
        return self.readings(x)[..., torch.as_tensor(elements, device=x.device)].transpose(-2, -3)

    def random_images(self, x: Tensor, random: np.random.Generator) -> Tensor:
        """Each row of a matrix, moved by a uniformly random element of its own."""
        table = np.repeat(self.identity, len(x), axis=0)
        for level in reversed(self._levels):
            table = level[random.integers(len(level), size=(len(x), 1)), table]
        return self.readings(x).gather(-1, torch.as_tensor(table, device=x.device))

    def mean_image(self, x: Tensor) -> Tensor:
        """The average of each row's images, without listing them: a reading averages over its own orbit."""
        generators = self._action.generators
        moves = np.tile(np.arange(self._action.size), len(generators)), generators.ravel()
        orbits = _components(self._action.size, *moves)
        return orbit_means(self.readings(x), orbits)[..., : self.width]

    @cached_property
    def column_orbits(self) -> Table:
        """A label for each column, shared by the columns that the group mixes."""
        mixed = sum((abs(matrix) for matrix in self._matrices), sparse.eye_array(self.width)).tocoo()
        return _components(self.width, mixed.row, mixed.col)

    @cached_property
    def is_isometry(self) -> bool:
        return all(abs(m @ m.T - sparse.eye_array(self.width)).max() < ROUNDING for m in self._matrices)

    @cached_property
    def only_reorders_and_flips(self) -> bool:
        return self.is_isometry and all(matrix.nnz == self.width for matrix in self._matrices)

    @cached_property
    def fixes_origin(self) -> bool:
        return not self._extras[:, -1].any()

    @cached_property
    def _embedding(self) -> Embedding:
        """Made on demand: a group that is too large to sum over can take gigabytes even for its generators."""
        return self.group._action.embed(self._positions, self.width)

    @cached_property
    def _action(self) -> Action:
        return Action(self._embedding.widen(self.group._action.generators), self._embedding.extras)

    @cached_property
    def _matrices(self) -> list[sparse.csr_array]:
        return [affine[:, :-1] for affine in self._action.affine_maps]

    @cached_property
    def _extras(self) -> Matrix:
        return self._action.extras.toarray()

    @cached_property
    def _levels(self) -> list[Table]:
        self.check_listable()
        return [self._embedding.widen(level) for level in self.group._make_levels()]

    @cached_property
    def _all_elements(self) -> Table:
        return self._compose(0, self.order)

    def _compose(self, start: int, stop: int) -> Table:
        levels = self._levels
        number = np.arange(start, min(stop, self.order))
        table = np.repeat(self.identity, len(number), axis=0)
        for level in reversed(levels):
            number, digit = np.divmod(number, len(level))
            table = level[digit[:, None], table]
        return table


@dataclass(frozen=True)
class Images:
    """The elements that one side of a sum runs over: the whole group, or the identity alone."""

    listing: Listing
    whole: bool

    @property
    def count(self) -> int:
        return self.listing.order if self.whole else 1

    def tables(self, step: int) -> Iterator[Table]:
        if not self.whole:
            return iter([self.listing.identity])
        return (self.listing.elements(start, start + step) for start in range(0, self.count, step))


def orbit_means(values: Tensor, orbits: Table) -> Tensor:
    """Replace each entry of the last dimension by the mean of those with the same label."""
    labels = torch.as_tensor(orbits, device=values.device)
    sums = torch.zeros_like(values).index_add(-1, labels, values)
    return sums[..., labels] / labels.bincount()[labels]


def spell_count(count: int) -> str:
    """A count of any size, short enough for a message."""
    if count < 10**20:
        return f"{count:,}"
    exponent, fraction = divmod(math.log10(count), 1)
    return f"{10**fraction:.2f}e+{int(exponent)}"


def _components(size: int, sources: Table, targets: Table) -> Table:
    links = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1].astype(np.int64)
