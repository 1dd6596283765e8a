"""Groups given by their generators."""

from typing import Any

import numpy as np

from .action import Action
from .closure import action_of, polish
from .columns import is_count, plain
from .group import Group


class PermutationGroup(Group):
    """The group that some reorderings of the first columns generate.

    Args:
        generators: a list of permutations of the first m columns, of shape (generators, m). A permutation ``p`` lists
            each of those columns once, and maps ``x`` to ``x[..., p]``.

    >>> from_permutations([[1, 0, 2, 3], [0, 1, 3, 2]]).order
    4
    """

    def __init__(self, generators: Any) -> None:
        rows = plain(generators)
        if not isinstance(rows, tuple) or not rows or not all(isinstance(row, tuple) and row for row in rows):
            raise ValueError(f"generators must be a list of permutations, such as [[1, 0, 2]]; found {generators!r}.")
        width = len(rows[0])
        for row in rows:
            if not all(is_count(column, least=0) for column in row) or sorted(row) != list(range(width)):
                raise ValueError(
                    f"Generator {list(row)} is not a permutation of {width} columns: it must list each whole "
                    f"number from 0 to {width - 1} once. Write the new order of all columns, not cycles."
                )
        super().__init__(range(width), rows)

    def _make_action(self) -> Action:
        return Action.permuting(np.array(self.arguments[0]))


class MatrixGroup(Group):
    """The finite group that some matrices generate.

    Args:
        generators: a list of real matrices, of shape (generators, m, m). A matrix ``M`` maps the first m columns ``x``
            to ``M @ x``. The matrices need not be orthogonal, but are refused if they generate an infinite group.
            Single-precision ones are moved onto the exact group nearby.

    >>> from_matrices([[[0, -1], [1, 0]]]).order
    4
    """

    def __init__(self, generators: Any) -> None:
        advice = "generators must be a list of finite, real, square matrices of one size"
        try:
            matrices = np.array(plain(generators), dtype=float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{advice}.") from error
        if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2] or not matrices.size:
            raise ValueError(f"{advice}; found shape {matrices.shape}.")
        if not np.isfinite(matrices).all():
            raise ValueError(f"{advice}; found NaN or infinity.")
        super().__init__(range(matrices.shape[1]), plain(matrices))
        _ = self._action  # refuses generators of an infinite group, here and not at first use

    def _make_action(self) -> Action:
        return action_of(np.pad(polish(np.array(self.arguments[0])), ((0, 0), (0, 0), (0, 1))))


from_permutations = PermutationGroup
from_matrices = MatrixGroup
