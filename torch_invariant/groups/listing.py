"""A group on inputs of one width: its elements, a slice at a time, and the facts that kernels ask about."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from ..devices import from_float64, in_float64
from .action import MAX_ORDER, ROUNDING, Action, Embedding, Matrix, Table
from .sifting import random_elements

if TYPE_CHECKING:
    from .group import Group

MAX_ORBIT_ENTRIES = 2_000_000_000
_KEPT_ENTRIES = 1 << 20
_MAX_PARTIAL_IMAGES = 200_000  # times their columns
_BURN_IN, _THINNING = 50, 20  # of the random walk through a group that cannot be listed


class Listing:
    """Elements are rows of an integer table: image ``g`` of ``x`` is ``readings(x)[table[g]]``."""

    may_commute = True
    """Whether a kernel can get the single sum. Over a mere sample of the group, that would be no kernel."""

    def __init__(self, group: "Group", positions: list[int], width: int) -> None:
        self.group, self.width, self._positions = group, width, positions
        self._images_of: dict[tuple[int, ...], Table | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return self.group.on, (self.width,)

    @property
    def order(self) -> Any:
        return self.group.order

    @property
    def is_listable(self) -> bool:
        return self.order <= self._most_elements

    def check_listable(self) -> None:
        if not self.is_listable:
            raise self.refusal("this needs every element")

    def refusal(self, reason: str) -> ValueError:
        return too_large(self.group, f"{reason}, and the limit is {self._most_elements:,} elements at this width")

    def elements(self, start: int, stop: int) -> Table:
        """Elements ``start`` to ``stop``, with shape (count, width). Element 0 is the identity."""
        if self.order * self.width <= _KEPT_ENTRIES:
            return self._all_elements[start:stop]
        return self._compose(start, stop)

    @cached_property
    def identity(self) -> Table:
        return np.arange(self.width)[None]

    @property
    def affine_maps(self) -> list[sparse.csr_array]:
        return self._action.affine_maps

    @property
    def generators(self) -> Table:
        """As permutations of all readings."""
        return self._action.generators

    def matrix_of(self, element: Table) -> Tensor:
        """The linear part of an element."""
        return torch.from_numpy(self._action.readings[element[: self.width]].toarray()[:, :-1])

    def generator_images(self, x: Tensor) -> Iterator[Tensor]:
        return (self.readings(x)[..., generator[: self.width]] for generator in self._action.generators)

    def images_of(self, columns: tuple[int, ...]) -> Table | None:
        """The distinct images of some columns, as readings. None if they are too many to be worth finding."""
        if columns not in self._images_of:
            self._images_of[columns] = _orbit_of(columns, self._action.generators, self.order)
        return self._images_of[columns]

    def readings(self, x: Tensor) -> Tensor:
        if self._action.size == self.width:
            return x
        x = x if x.is_floating_point() else x.double()
        # In float32, autocast or TF32 would round the images to three digits, and the kernel would be no kernel.
        wide = in_float64(x)
        extras = torch.as_tensor(self._extras, device=wide.device)
        return torch.cat([x, from_float64(wide @ extras[:, :-1].T + extras[:, -1], like=x)], dim=-1)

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
        if self.is_listable:
            for level in reversed(self._levels):
                table = level[random.integers(len(level), size=(len(x), 1)), table]
        else:
            walk = islice(random_elements(self._action.generators, random), _BURN_IN * self.width, None, _THINNING)
            for row, element in zip(table, walk, strict=False):
                row[:] = element[: self.width]
        return self.readings(x).gather(-1, torch.as_tensor(table, device=x.device))

    def mean_image(self, x: Tensor) -> Tensor:
        """The average of each row's images, without listing them: a reading averages over its own orbit."""
        generators = self._action.generators
        moves = np.tile(np.arange(self._action.size), len(generators)), generators.ravel()
        orbits = linked(self._action.size, *moves)
        return orbit_means(self.readings(x), orbits)[..., : self.width]

    def column_variances(self, rows: Tensor) -> Tensor:
        """Over all images of the rows, pooled where the group mixes columns."""
        return orbit_means((rows - self.mean_image(rows.mean(0))).square().mean(0), self.column_orbits)

    @cached_property
    def column_orbits(self) -> Table:
        """A label for each column, shared by the columns that the group mixes."""
        mixed = self._stacked_matrices.tocoo()
        return linked(self.width, mixed.row % self.width, mixed.col)

    @cached_property
    def is_isometry(self) -> bool:
        if self.only_reorders_and_flips:
            return True
        matrices = (affine[:, :-1] for affine in self.affine_maps)
        unit = sparse.eye_array(self.width)
        return all(abs(matrix @ matrix.T - unit).max() < ROUNDING for matrix in matrices)

    @cached_property
    def only_reorders_and_flips(self) -> bool:
        entries = self._stacked_matrices
        return entries.nnz == entries.shape[0] and bool((abs(abs(entries.data) - 1) < ROUNDING).all())

    @cached_property
    def fixes_origin(self) -> bool:
        return not self._action.extras[:, -1:].count_nonzero()

    @cached_property
    def _embedding(self) -> Embedding:
        """Made on demand: a group that is too large to sum over can take gigabytes even for its generators."""
        return self.group._action.embed(self._positions, self.width)

    @cached_property
    def _action(self) -> Action:
        return Action(self._embedding.widen(self.group._action.generators), self._embedding.extras)

    @cached_property
    def _stacked_matrices(self) -> sparse.csr_array:
        """Those of the generators, one below the other."""
        return self._action.readings[:, :-1][self._action.generators[:, : self.width].ravel()]

    @property
    def _most_elements(self) -> int:
        return min(MAX_ORDER, MAX_ORBIT_ENTRIES // max(1, self.width))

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


def orbit_means(values: Tensor, orbits: Table) -> Tensor:
    """Replace each entry of the last dimension by the mean of those with the same label."""
    labels = torch.as_tensor(orbits, device=values.device)
    sums = torch.zeros_like(values).index_add(-1, labels, values)
    return sums[..., labels] / labels.bincount()[labels]


def too_large(group: "Group", reason: str) -> ValueError:
    return ValueError(
        f"{group!r} has order {spell_count(group.order)}, and a sum over it would not finish: {reason}. Use a "
        "subgroup (such as Cyclic, or Symmetric on fewer columns), a base with a closed form or one that reads only a "
        "few columns, from_sampler, or give a plain kernel features that are already invariant, such as sorted columns."
    )


def spell_count(count: int | float) -> str:
    """A count of any size, short enough for a message."""
    if count == math.inf:
        return "infinity"
    if count < 10**20:
        return f"{count:,}"
    exponent, fraction = divmod(math.log10(count), 1)
    return f"{10**fraction:.2f}e+{int(exponent)}"


def linked(size: int, sources: Table, targets: Table) -> Table:
    links = sparse.coo_array((np.ones(len(sources)), (sources, targets)), shape=(size, size))
    return sparse.csgraph.connected_components(links, directed=False)[1].astype(np.int64)


def _orbit_of(columns: tuple[int, ...], generators: Table, order: int) -> Table | None:
    found, frontier = {columns: None}, [columns]
    while frontier:
        if (
            len(found) > order // 2
            or max(len(found), len(frontier) * len(generators) // 8) * len(columns) > _MAX_PARTIAL_IMAGES
        ):
            return None
        images = dict.fromkeys(map(tuple, generators[:, frontier].reshape(-1, len(columns)).tolist()))
        frontier = [image for image in images if image not in found]
        found |= images
    return np.array(list(found))
