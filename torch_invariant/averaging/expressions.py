"""A kernel as a tree of plain values, whose tensors can be taken out and put back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..groups.listing import Listing

Changed = TypeVar("Changed")


@dataclass(frozen=True, eq=False)
class Expression:
    """A kernel with its parameter values. Passing the same tensor as ``x1`` and ``x2`` means a Gram matrix."""

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        """(..., n, d) and (..., m, d) give (..., n * outputs, m * outputs)."""
        raise NotImplementedError

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The diagonal of ``dense``, at a cost linear in n."""
        raise NotImplementedError

    def product(self, x1: Tensor, x2: Tensor, vector: Tensor) -> Tensor | None:
        """``dense(x1, x2) @ vector`` with no batch, if there is a way that stores no entry. None otherwise."""
        return None

    def obstacle(self, listing: Listing) -> str | None:
        """Why ``k(gx, gy) = k(x, y)`` is not proved for every value of the parameters. None if it is."""
        return next(filter(None, (part.obstacle(listing) for part in self.children)), None)

    def check_size(self, entries: int, device: torch.device) -> None:
        """Refuse to start on this many entries if they would not finish."""
        for part in self.children:
            part.check_size(entries, device)

    def scaled(self, factor: Tensor) -> "Expression":
        """This kernel times a factor of shape (..., 1, 1)."""
        return Scaled(factor, self)

    @cached_property
    def cost(self) -> float:
        """Of one entry, in terms of the fused loop. A core does about a billion of those a second."""
        return 1 + sum(part.cost for part in self.children)

    @cached_property
    def footprint(self) -> int:
        """How many numbers ``dense`` holds for each entry."""
        return max((part.footprint for part in self.children), default=6)

    @cached_property
    def reads(self) -> frozenset[int] | None:
        """The only columns on which it depends. None for all."""
        parts = [part.reads for part in self.children]
        return None if None in parts else frozenset().union(*filter(None, parts))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether that is sure. It is not for an average over one input only."""
        return getattr(self, "symmetric", True) and all(part.is_symmetric for part in self.children)

    @cached_property
    def outputs(self) -> int:
        return max((part.outputs for part in self.children), default=1)

    @cached_property
    def batch_shape(self) -> torch.Size:
        own = [value.shape[:-2] for value in self._members if isinstance(value, Tensor)]
        return broadcast(*own, *(part.batch_shape for part in self.children))

    @cached_property
    def children(self) -> list["Expression"]:
        return [value for value in self._members if isinstance(value, Expression)]

    def walk(self) -> Iterator["Expression"]:
        yield self
        for part in self.children:
            yield from part.walk()

    @cached_property
    def tensors(self) -> list[Tensor]:
        nested = (member.tensors if isinstance(member, Expression) else [member] for member in self._members)
        return [tensor for tensors in nested for tensor in tensors]

    def bind(self, tensors: Sequence[Tensor]) -> Self:
        """The same kernel with other tensors, in the order of ``tensors``."""
        if all(new is old for new, old in zip(tensors, self.tensors, strict=True)):
            return self
        supply = iter(tensors)

        def rebind(member: Any) -> Any:
            return member.rebuilt(rebind) if isinstance(member, Expression) else next(supply)

        return self.rebuilt(rebind)

    def rebuilt(self, change: Callable[[Any], Any]) -> Self:
        """A copy in which ``change`` has replaced each tensor and each child."""

        def visit(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(visit, value))
            return change(value) if isinstance(value, Tensor | Expression) else value

        return replace(self, **{name: visit(getattr(self, name)) for name in self.__dataclass_fields__})

    @cached_property
    def _members(self) -> list[Any]:
        values = (getattr(self, name) for name in self.__dataclass_fields__)
        items = (item for value in values for item in (value if type(value) is tuple else (value,)))
        return [item for item in items if isinstance(item, Tensor | Expression)]


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    value: Tensor

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.value.expand(*batch_of(self, x1, x2), x1.shape[-2], x2.shape[-2])

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.value[..., 0].expand(*batch_of(self, x1, x2), x1.shape[-2])


@dataclass(frozen=True, eq=False)
class Scaled(Expression):
    factor: Tensor
    inner: Expression

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.factor * self.inner.dense(x1, x2)

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.factor[..., 0] * self.inner.diagonal(x1, x2)

    def scaled(self, factor: Tensor) -> Expression:
        return Scaled(self.factor * factor, self.inner)


@dataclass(frozen=True, eq=False)
class Sum(Expression):
    parts: tuple[Expression, ...]

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return reduce(torch.add, (part.dense(x1, x2) for part in self.parts))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return reduce(torch.add, (part.diagonal(x1, x2) for part in self.parts))

    def scaled(self, factor: Tensor) -> Expression:
        return Sum(tuple(part.scaled(factor) for part in self.parts))


@dataclass(frozen=True, eq=False)
class Product(Expression):
    parts: tuple[Expression, ...]

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return reduce(torch.mul, (part.dense(x1, x2) for part in self.parts))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return reduce(torch.mul, (part.diagonal(x1, x2) for part in self.parts))


@dataclass(frozen=True, eq=False)
class Selected(Expression):
    """A kernel that sees only some columns."""

    columns: list[int] | None
    inner: Expression

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.inner.dense(*select(self.columns, x1, x2))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.inner.diagonal(*select(self.columns, x1, x2))

    def scaled(self, factor: Tensor) -> Expression:
        return Selected(self.columns, self.inner.scaled(factor))

    @cached_property
    def reads(self) -> frozenset[int] | None:
        return self.inner.reads if self.columns is None else frozenset(self.columns)


@dataclass(frozen=True, eq=False)
class Average(Expression):
    """A kernel that has been through a group."""

    def method(self, device: torch.device) -> str:
        """How it is computed and why, if that is worth a line."""
        return ""

    def obstacle(self, listing: Listing) -> str | None:
        return None if listing.order == 1 else "the base is itself an average"

    @cached_property
    def reads(self) -> frozenset[int] | None:
        return None


@dataclass(frozen=True, eq=False)
class Mapped(Average):
    """A kernel of inputs that are changed first, on the left, on the right or on both sides."""

    inner: Expression
    change: Callable[[Tensor], Tensor]
    left: bool
    right: bool
    description: str

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.inner.dense(*self._changed(x1, x2))

    def diagonal(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.inner.diagonal(*self._changed(x1, x2))

    def method(self, device: torch.device) -> str:
        return self.description

    def scaled(self, factor: Tensor) -> Expression:
        return replace(self, inner=self.inner.scaled(factor))

    @property
    def symmetric(self) -> bool:
        return self.left == self.right

    def _changed(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        if self.left and self.right:
            return on_both(self.change, x1, x2)
        return (self.change(x1), x2) if self.left else (x1, self.change(x2))


def select(columns: list[int] | None, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    return (x1, x2) if columns is None else on_both(lambda x: x[..., columns], x1, x2)


def on_both(change: Callable[[Tensor], Changed], x1: Tensor, x2: Tensor) -> tuple[Changed, Changed]:
    """Change both inputs, and keep them the same tensor if they were."""
    first = change(x1)
    return first, first if x2 is x1 else change(x2)


def batch_of(expression: Expression, x1: Tensor, x2: Tensor) -> torch.Size:
    return broadcast(expression.batch_shape, x1.shape[:-2], x2.shape[:-2])


def broadcast(*shapes: torch.Size) -> torch.Size:
    # torch's own takes tens of microseconds, which a small training step feels.
    different = {shape for shape in shapes if shape}
    return torch.Size(np.broadcast_shapes(*different) if len(different) > 1 else next(iter(different), ()))
