"""The shapes of group for which averages have a formula. Each holds positions of columns."""

from dataclasses import dataclass

from .action import Matrix, Table


@dataclass(frozen=True, eq=False)
class Reorderings:
    """All reorderings of some blocks, all their sign flips, or both."""

    columns: Table
    """Shape (blocks, columns in a block)."""
    permuted: bool
    centres: Matrix | None = None
    """Of the flips, if there are any, shaped like ``columns``."""


@dataclass(frozen=True, eq=False)
class Shifts:
    """All shifts, with wrap-around, along every axis of ``columns`` but the first, which holds the channels."""

    columns: Table


@dataclass(frozen=True, eq=False)
class Turns:
    """All rotations of some points together, about the origin."""

    columns: Table
    """Shape (points, dimensions)."""
    mirrored: bool
    tolerance: float


Form = Reorderings | Shifts | Turns
