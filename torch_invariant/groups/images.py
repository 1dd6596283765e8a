"""What one side of a sum runs over."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from .action import Matrix, Table
from .listing import Listing


@dataclass(frozen=True)
class Run:
    """Some of the terms of a sum."""

    move: Callable[[Tensor], Tensor]
    """From (..., rows, width) to (..., terms, rows, width)."""
    shares: Matrix
    """The weight of each term."""


@dataclass(frozen=True, eq=False)
class Images:
    """The whole group, or the identity alone."""

    listing: Listing
    whole: bool

    @property
    def count(self) -> int:
        return self.listing.order if self.whole else 1

    def tables(self, step: int) -> Iterator[Table]:
        if not self.whole:
            return iter([self.listing.identity])
        return (self.listing.elements(start, start + step) for start in range(0, self.count, step))

    def runs(self, step: int) -> Iterator[Run]:
        if not self.whole or self.listing.group.order == 1:
            yield Run(lambda x: x[..., None, :, : self.listing.width], np.ones(1))
            return
        for table in self.tables(step):
            yield Run(partial(self.listing.images, elements=table), np.full(len(table), 1 / self.count))


@dataclass(frozen=True, eq=False)
class PartialImages(Images):
    """The distinct images of a few columns, for a kernel that reads no others."""

    columns: list[int]
    readings: Table
    """Shape (images, columns)."""

    @property
    def count(self) -> int:
        return len(self.readings)

    def tables(self, step: int) -> Iterator[Table]:
        for start in range(0, self.count, step):
            table = np.repeat(self.listing.identity, min(step, self.count - start), axis=0)
            table[:, self.columns] = self.readings[start : start + step]
            yield table


def table_pairs(left: Images, right: Images, columns: Table, most_entries: int) -> Iterator[tuple[Table, Table]]:
    """All pairs of a left and a right element, in runs whose tables stay small. The tables keep only ``columns``."""
    step = max(1, most_entries // left.listing.width)
    for left_table in left.tables(step):
        for right_table in right.tables(max(1, step // len(left_table))):
            yield left_table.take(columns, axis=1), right_table.take(columns, axis=1)
