"""Groups with a name, whose order and elements follow from a formula."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Never

import numpy as np
from scipy import sparse

from .action import Action, Table, powers
from .columns import Blocks, Columns, first_columns, flatten, is_count, plain, position, read_blocks
from .forms import Form, Reorderings, Shifts
from .group import Group
from .listing import too_large

Cycle = tuple[Table, int]

MAX_FLIPS = 1_024  # each needs a generator of its own


class _Named(Group):
    """A group in which each element is one product of powers of a few cycles."""

    @abstractmethod
    def _cycles(self) -> Iterator[Cycle]:
        """Permutations of the readings, each with the number of its powers to use."""

    def _generators(self) -> list[Table]:
        return [cycle for cycle, _ in self._cycles()]

    def _make_action(self) -> Action:
        return Action.permuting(np.array(self._generators()))

    def _count(self) -> int:
        return math.prod(count for _, count in self._cycles())

    def _make_levels(self) -> list[Table]:
        return [powers(cycle, count) for cycle, count in self._cycles()]


class _OfBlocks(_Named):
    """A group that moves whole blocks of columns. A single column is a block of one."""

    blocks: Blocks

    def __init__(self, columns: Columns, *_: Never) -> None:
        if _:
            name = type(self).__name__
            raise TypeError(f"{name} takes one argument. Put the columns or blocks in a list: {name}({[columns, *_]}).")
        self._hold(read_blocks(columns))

    def _hold(self, blocks: Blocks, *arguments: Any) -> None:
        vars(self)["blocks"] = blocks
        super().__init__(flatten(blocks), blocks if len(blocks[0]) > 1 else flatten(blocks), *arguments)

    def resolve(self, names: Sequence[str]) -> Group:
        names = list(names)
        blocks = [[position(column, names) for column in block] for block in self.blocks]
        return type(self)(blocks, *self.arguments[1:])

    def _grid(self) -> Table:
        return np.arange(len(self.columns)).reshape(len(self.blocks), -1)

    def _turn(self, count: int) -> Table:
        """Shift the first ``count`` blocks round by one."""
        grid = self._grid()
        grid[:count] = np.roll(grid[:count], -1, axis=0)
        return grid.ravel()

    def _turn_and_swap(self) -> list[Table]:
        return [self._turn(len(self.blocks)), self._turn(2)]

    def _reorderings(self) -> Iterator[Cycle]:
        return ((self._turn(count), count) for count in range(len(self.blocks), 0, -1))


class Symmetric(_OfBlocks):
    """All reorderings of the columns, or of the blocks of columns. For m of them, the order is m!.

    Args:
        columns: a count of leading columns, a list of columns by position or name, or a list of equally long blocks of
            columns. A block moves as a whole.

    >>> Symmetric([[1, 5, 9], [2, 6, 10], [3, 7, 11]]).order
    6
    """

    def _cycles(self) -> Iterator[Cycle]:
        return self._reorderings()

    def _generators(self) -> list[Table]:
        return self._turn_and_swap()

    @cached_property
    def form(self) -> Form:
        return Reorderings(np.array(self.blocks), permuted=True)

    def _count(self) -> int:
        return math.factorial(len(self.blocks))


class Cyclic(_OfBlocks):
    """Cyclic shifts of the columns, or of the blocks, as of sites on a ring. For m of them, the order is m.

    Args:
        columns: a count of leading columns, a list of columns by position or name, or a list of equally long blocks of
            columns. A block moves as a whole.

    >>> sorted(Cyclic(3).orbit([1.0, 2.0, 3.0]).tolist())
    [[1.0, 2.0, 3.0], [2.0, 3.0, 1.0], [3.0, 1.0, 2.0]]
    """

    def _cycles(self) -> Iterator[Cycle]:
        yield self._turn(len(self.blocks)), len(self.blocks)

    @cached_property
    def form(self) -> Form | None:
        return Shifts(np.array(self.blocks).T)


class Dihedral(Cyclic):
    """Cyclic shifts and reversals, as of sites on a ring that may also be turned over.

    For m ≥ 3 columns or blocks, the order is 2m.

    Args:
        columns: a count of leading columns, a list of columns by position or name, or a list of equally long blocks of
            columns. A block moves as a whole.

    >>> Dihedral(5).order
    10
    """

    def _cycles(self) -> Iterator[Cycle]:
        yield from super()._cycles()
        if len(self.blocks) > 2:  # on fewer sites a reversal is already a shift
            yield self._grid()[::-1].ravel(), 2

    @cached_property
    def form(self) -> None:
        return None

    @property
    def factors(self) -> tuple[Group, ...]:
        half = len(self.blocks) // 2
        reversal = [Symmetric([flatten(self.blocks[:half]), flatten(self.blocks[::-1][:half])])] if half else []
        return Cyclic(self.blocks), *reversal


class SignFlips(_OfBlocks):
    """Independent reflections ``x -> 2 * center - x`` of each column, or of each block as a whole.

    For m columns or blocks, the order is ``2**m``. ``SignFlips([[0, 1, 2]])`` is the single reflection ``x -> -x``.

    Args:
        columns: a count of leading columns, a list of columns by position or name, or a list of equally long blocks of
            columns. Kernels can average over at most 1,024 reflections.
        center: the point to reflect about, as one number, or one for each column.

    >>> SignFlips(1, center=0.5).orbit([0.25]).tolist()
    [[0.25], [0.75]]
    """

    def __init__(self, columns: Columns, center: float | Sequence[float] = 0) -> None:
        blocks = read_blocks(columns)
        try:
            centers = np.array(plain(center), dtype=float).ravel()
        except (TypeError, ValueError):
            centers = np.empty(0)
        if len(centers) not in (1, len(flatten(blocks))) or not np.isfinite(centers).all():
            raise ValueError(
                f"center must be one finite number, or one for each of the {len(flatten(blocks))} columns; "
                f"found {center!r}."
            )
        self._hold(blocks, plain(centers.squeeze()))

    def _cycles(self) -> Iterator[Cycle]:
        if len(self.blocks) > MAX_FLIPS:
            raise too_large(self, f"the limit is {MAX_FLIPS:,} independent flips")
        return _flips(self._grid())

    @cached_property
    def form(self) -> Form:
        centres = np.broadcast_to(self.arguments[1], len(self.columns)).reshape(len(self.blocks), -1)
        return Reorderings(np.array(self.blocks), permuted=False, centres=centres.copy())

    def _make_action(self) -> Action:
        return _with_mirror_images(super()._make_action(), self.arguments[1])

    def _count(self) -> int:
        return int(2 ** len(self.blocks))


class SignedPermutations(_OfBlocks):
    """All reorderings and sign flips of the columns, or of the blocks. These are the symmetries of a cube.

    For m columns or blocks, the order is ``2**m * m!``.

    Args:
        columns: a count of leading columns, a list of columns by position or name, or a list of equally long blocks of
            columns. A block moves as a whole.

    >>> SignedPermutations(3).order
    48
    """

    def _cycles(self) -> Iterator[Cycle]:
        for turn, count in self._reorderings():
            yield np.concatenate([turn, turn + len(turn)]), count
        yield from _flips(self._grid())

    def _generators(self) -> list[Table]:
        return [np.concatenate([turn, turn + len(turn)]) for turn in self._turn_and_swap()] + [
            next(_flips(self._grid()))[0]
        ]

    @cached_property
    def form(self) -> Form:
        return Reorderings(np.array(self.blocks), permuted=True, centres=np.zeros(np.shape(self.blocks)))

    def _make_action(self) -> Action:
        return _with_mirror_images(super()._make_action(), 0.0)

    def _count(self) -> int:
        return int(2 ** len(self.blocks) * math.factorial(len(self.blocks)))


class SquareSymmetries(_Named):
    """The quarter turns and mirror images of a flattened square image.

    Args:
        side: the width of the image in pixels. The group acts on the first ``side * side`` columns.

    >>> SquareSymmetries(28).order
    8
    """

    def __init__(self, side: int) -> None:
        side = plain(side)
        if not is_count(side):
            raise ValueError(f"side must be a positive whole number of pixels; found {side!r}.")
        super().__init__(first_columns(side * side), side)

    def _cycles(self) -> Iterator[Cycle]:
        (side,) = self.arguments
        pixels = np.arange(side * side).reshape(side, side)
        yield np.rot90(pixels).ravel(), 4 if side > 1 else 1
        yield pixels.T.ravel(), 2 if side > 1 else 1


class Translations(_Named):
    """Shifts, with wrap-around, along every axis of an array that is flattened in row-major order.

    Args:
        shape: the shape of the array, or its length. The group acts on as many leading columns as it has entries.

    >>> Translations((28, 28)).order
    784
    """

    def __init__(self, shape: int | Sequence[int]) -> None:
        sides = plain(shape)
        sides = sides if isinstance(sides, tuple) else (sides,)
        if not sides or not all(map(is_count, sides)):
            raise ValueError(f"shape must be positive whole numbers, such as (28, 28); found {shape!r}.")
        super().__init__(first_columns(math.prod(sides)), sides)

    def _cycles(self) -> Iterator[Cycle]:
        (shape,) = self.arguments
        pixels = np.arange(len(self.columns)).reshape(shape)
        return ((np.roll(pixels, 1, axis).ravel(), side) for axis, side in enumerate(shape))

    @cached_property
    def form(self) -> Form:
        return Shifts(np.reshape(self.columns, (1, *self.arguments[0])))


def _flips(grid: Table) -> Iterator[Cycle]:
    """For each block, the exchange of its columns with their mirror images."""
    for block in grid:
        flip = np.arange(2 * grid.size)
        flip[block], flip[block + grid.size] = block + grid.size, block
        yield flip, 2


def _with_mirror_images(action: Action, center: float | tuple[float, ...]) -> Action:
    width = action.size // 2
    offsets = sparse.csr_array(2 * np.broadcast_to(center, width)[:, None])
    return Action(action.generators, sparse.hstack([-sparse.eye_array(width), offsets], format="csr"))
