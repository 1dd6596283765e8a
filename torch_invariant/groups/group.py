"""The base class of groups, and their product."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from .action import Action, Embedding, Table
from .closure import action_of
from .columns import Column
from .forms import Form
from .listing import Listing


class Group:
    """A compact group that acts on some columns of the input. The other columns stay fixed.

    This is the base class. Make a group with one of its subclasses, or with ``from_permutations``, ``from_matrices`` or
    ``from_sampler``. ``G * H`` is the group that ``G`` and ``H`` generate together.

    Groups are immutable values: they compare, hash, pickle and print as the call that made them.

    Args:
        columns: the columns on which the group acts, by position or name.
        *arguments: the plain values from which the subclass's constructor makes this group again.

    Attributes:
        is_finite: False for a continuous or sampled group.

    >>> from torch_invariant.groups import Cyclic, Symmetric
    >>> (Symmetric([0, 1]) * Cyclic([2, 3, 4])).order
    6
    """

    columns: tuple[Column, ...]
    """The columns on which the group acts."""

    arguments: tuple[Any, ...]
    """Plain constructor arguments that make this group again."""

    is_finite = True

    def __init__(self, columns: Sequence[Column], *arguments: Any) -> None:
        vars(self).update(columns=tuple(columns), arguments=arguments, _listings={})

    def _make_action(self) -> Action:
        """The generators of a finite group, acting on ``self.columns`` in that order."""
        raise NotImplementedError

    def _make_listing(self, whole: "Group", positions: list[int], width: int) -> Listing:
        """For ``whole``, a product in which this factor is the hardest to list."""
        return Listing(whole, positions, width)

    def _shown_arguments(self) -> tuple[object, ...]:
        return self.arguments

    @property
    def factors(self) -> tuple["Group", ...]:
        """The groups whose product this one is, as a tuple. It holds just this group if that has no factors."""
        return (self,)

    @cached_property
    def form(self) -> Form | None:
        """The structure that the closed-form averages use, or None if there is none. It is for internal use."""
        return None

    def _count(self) -> int:
        return self._action.order()

    def _make_levels(self) -> list[Table]:
        """Sets of permutations such that each element is one product with a factor from each, in turn."""
        return self._action.transversals()

    @cached_property
    def _action(self) -> Action:
        return self._make_action()

    @cached_property
    def order(self) -> Any:
        """The number of elements, found without listing them. Infinity for a continuous or sampled group."""
        return self._count() if self.is_finite else math.inf

    def resolve(self, names: Sequence[str]) -> "Group":
        """Replace the group's column names with positions.

        Args:
            names: the names of all the input's columns in their order, such as a DataFrame's ``columns``.

        Returns:
            The same group, with each column name replaced by its position in ``names``.

        >>> from torch_invariant.groups import Symmetric
        >>> Symmetric(["left", "right"]).resolve(["time", "left", "right"])
        Symmetric([1, 2])
        """
        return self

    def on(self, width: int) -> Listing:
        """The group as it acts on inputs of ``width`` columns."""
        listings = vars(self)["_listings"]
        if width not in listings:
            hardest = min(self.factors, key=lambda factor: (factor.is_finite, len(factor.columns)))
            listings[width] = hardest._make_listing(self, self._positions(width), width)
        return listings[width]

    def orbit(self, x: Any) -> Tensor:
        """Apply every element of the group to ``x``. The group must be finite, and small enough to list.

        Args:
            x: points of shape (..., d), as a tensor, an array or a list.

        Returns:
            A tensor of shape ``(order, *x.shape)`` with all the images. The first is ``x`` itself.

        >>> from torch_invariant.groups import Symmetric
        >>> Symmetric(2).orbit([1.0, 2.0, 3.0]).tolist()
        [[1.0, 2.0, 3.0], [2.0, 1.0, 3.0]]
        """
        x = _as_tensor(x)
        listing = self.on(x.shape[-1])
        listing.check_listable()
        return listing.images(x[..., None, :], listing.elements(0, self.order))[..., 0, :].movedim(-2, 0)

    def random_images(self, x: Any, seed: int = 0) -> Tensor:
        """Move each row of ``x`` by a random element of its own. The group may be of any size.

        Args:
            x: points of shape (..., d), as a tensor, an array or a list.
            seed: for the random elements.

        Returns:
            A floating-point tensor with the shape of ``x``.
        """
        x = _as_tensor(x)
        rows = (x if x.is_floating_point() else x.double()).reshape(-1, x.shape[-1])
        return self.on(x.shape[-1]).random_images(rows, np.random.default_rng([seed, 1])).reshape(x.shape)

    def _positions(self, width: int) -> list[int]:
        positions = [column for column in self.columns if isinstance(column, int)]
        if len(positions) < len(self.columns):
            raise ValueError(
                f"{self!r} names its columns, but the input has no names. Fit an estimator on a DataFrame, "
                "or turn names into positions with group.resolve(frame.columns)."
            )
        if max(positions, default=-1) >= width:
            raise ValueError(
                f"{self!r} acts on column {max(positions)}, so it needs at least {max(positions) + 1} "
                f"columns, but the input is too narrow: found {width} feature(s). Columns count from 0."
            )
        return positions

    def __mul__(self, other: "Group") -> "Group":
        return Product(self, other) if isinstance(other, Group) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and (type(self), self.arguments) == (type(other), other.arguments)

    def __hash__(self) -> int:
        return hash((type(self), self.arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A group is immutable. Make a new one instead.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("A group is immutable. Make a new one instead.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(_abridge(argument) for argument in self._shown_arguments())})"


class Trivial(Group):
    """No symmetry: what ``group=None`` stands for."""

    def __init__(self) -> None:
        super().__init__(())

    def _make_action(self) -> Action:
        return Action.permuting(np.zeros((0, 0), dtype=np.int64))

    def _count(self) -> int:
        return 1

    def _make_levels(self) -> list[Table]:
        return []


class Product(Group):
    """``G * H``: the group that both generate. It is the direct product only where they commute."""

    def __init__(self, first: Group, second: Group) -> None:
        super().__init__(tuple(dict.fromkeys(first.columns + second.columns)), first, second)
        vars(self)["is_finite"] = first.is_finite and second.is_finite
        # A product that has no average is refused here, and not at first use.
        if self.is_finite and not self._disjoint:
            _ = self._action
        elif not self.is_finite and all(isinstance(column, int) for column in self.columns):
            self.on(max(map(int, self.columns), default=0) + 1)

    @property
    def factors(self) -> tuple[Group, ...]:
        return tuple(dict.fromkeys(factor for group in self.arguments for factor in group.factors))

    @property
    def _disjoint(self) -> bool:
        return len(self.columns) == sum(len(factor.columns) for factor in self.arguments)

    @cached_property
    def _embeddings(self) -> list[tuple[Group, Embedding]]:
        width = len(self.columns)
        place = {column: index for index, column in enumerate(self.columns)}
        extras = [factor._action.extras.shape[0] for factor in self.arguments]
        return [
            (
                factor,
                factor._action.embed([place[c] for c in factor.columns], width, skip, width + sum(extras)),
            )
            for factor, skip in zip(self.arguments, (0, extras[0]), strict=True)
        ]

    def _make_action(self) -> Action:
        generators = np.concatenate([place.widen(group._action.generators) for group, place in self._embeddings])
        side_by_side = Action(generators, sparse.vstack([e.extras for _, e in self._embeddings], format="csr"))
        if self._disjoint or side_by_side.size == side_by_side.width:
            return side_by_side
        # On shared columns, each factor also moves the readings of the other.
        return action_of(np.array([matrix.toarray() for matrix in side_by_side.affine_maps]))

    def _count(self) -> int:
        return math.prod(factor.order for factor in self.arguments) if self._disjoint else super()._count()

    def _make_levels(self) -> list[Table]:
        if not self._disjoint:
            return super()._make_levels()
        return [place.widen(level) for group, place in self._embeddings for level in group._make_levels()]

    def resolve(self, names: Sequence[str]) -> Group:
        return Product(*(factor.resolve(names) for factor in self.arguments))

    def __repr__(self) -> str:
        return " * ".join(map(repr, self.arguments))


_TRIVIAL = Trivial()


def as_group(group: Group | None) -> Group:
    if group is None:
        return _TRIVIAL
    if not isinstance(group, Group):
        raise TypeError(
            f"group must come from torch_invariant.groups, such as Symmetric(3), or be None; found {group!r}."
        )
    return group


def _as_tensor(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, order="C"))


def _abridge(argument: object) -> str:
    if not isinstance(argument, tuple):
        return repr(argument)
    if len(argument) > 12:
        return f"[{_abridge(argument[0])}, {_abridge(argument[1])}, ..., {_abridge(argument[-1])}]"
    return f"[{', '.join(map(_abridge, argument))}]"
