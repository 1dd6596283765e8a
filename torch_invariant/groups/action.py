"""One form for every finite group: a permutation of *readings*.

A reading is an affine function of the input row. The first readings are the columns themselves. A sign flip
adds ``-x[k]``, and a rotation adds weighted sums of columns. A finite group permutes a finite
set of readings, so each image ``gx`` is a gather from them, and elements compose as exact integers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from .sifting import sifted_order

Table = NDArray[np.int64]
Matrix = NDArray[np.float64]

ROUNDING = 1e-11
MAX_ORDER = 10_000_000


@dataclass(frozen=True, eq=False)
class Action:
    """Generators as permutations of readings: ``(gx)[k]`` is reading ``g[k]`` of ``x``."""

    generators: Table
    """Shape (generators, readings)."""

    extras: sparse.csr_array
    """The readings beyond the columns, one a row: a coefficient for each column, then an offset."""

    @classmethod
    def permuting(cls, generators: Table) -> "Action":
        return cls(generators, sparse.csr_array((0, generators.shape[1] + 1)))

    @property
    def width(self) -> int:
        return int(self.extras.shape[1]) - 1

    @property
    def size(self) -> int:
        return self.generators.shape[1]

    @cached_property
    def readings(self) -> sparse.csr_array:
        return sparse.vstack([sparse.eye_array(self.width, self.width + 1, format="csr"), self.extras], format="csr")

    @cached_property
    def affine_maps(self) -> list[sparse.csr_array]:
        """Each generator as a matrix, with its offset in a last column."""
        return [self.readings[generator[: self.width]] for generator in self.generators]

    def embed(self, columns: Sequence[int], width: int, skip: int = 0, size: int = 0) -> "Embedding":
        """Place this action on ``columns`` of a wider input, whose first ``skip`` extras belong to others."""
        own_extras = width + skip + np.arange(self.size - self.width)
        coefficients = self.extras.tocoo()
        extras = sparse.csr_array(
            (coefficients.data, (coefficients.row, np.append(columns, width).astype(int)[coefficients.col])),
            shape=(len(own_extras), width + 1),
        )
        places = np.concatenate([columns, own_extras]).astype(np.int64)
        return Embedding(places, size or width + len(own_extras), extras)

    def transversals(self) -> list[Table]:
        """The levels of a stabiliser chain, from SymPy."""
        chain = self._sympy_group.basic_transversals
        return [np.array([element.array_form for element in level.values()]) for level in chain]

    def order(self) -> int:
        """Proved by SymPy for any group that can be listed."""
        order = sifted_order(self.generators)
        return order if order > MAX_ORDER else int(self._sympy_group.order())

    @cached_property
    def _sympy_group(self) -> Any:
        from sympy.combinatorics import Permutation, PermutationGroup  # a third of a second, so on demand

        return PermutationGroup([Permutation(generator) for generator in self.generators.tolist()])


@dataclass(frozen=True, eq=False)
class Embedding:
    """Where an action's readings lie among those of a wider input."""

    places: Table
    size: int
    extras: sparse.csr_array

    def widen(self, permutations: Table) -> Table:
        wide = np.tile(np.arange(self.size), (len(permutations), 1))
        wide[:, self.places] = self.places[permutations]
        return wide


def powers(permutation: Table, count: int) -> Table:
    """The first ``count`` powers of a permutation, from the identity on."""
    table = np.empty((count, len(permutation)), dtype=np.int64)
    table[0] = np.arange(len(permutation))
    for exponent in range(1, count):
        table[exponent] = permutation[table[exponent - 1]]
    return table
