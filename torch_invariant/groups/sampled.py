"""A compact group of the user's own, known only through a sample of its elements."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .action import Table
from .columns import is_count
from .group import Group
from .listing import Listing

MAX_SIZE = 10_000


class SampledGroup(Group):
    """A compact group of your own, over which kernels average by a fixed sample of random elements in both inputs.

    The kernels are then only nearly invariant. Such a group cannot be a factor of a product.

    Args:
        sampler: a function that takes a NumPy ``Generator``, and returns one uniformly random element, in any form.
        action: a function that takes an element and a tensor of shape (..., d), and returns the image of that tensor,
            of the same shape.
        size: the number of elements to draw, at most 10,000. The invariance error falls as one over its square root,
            and the time grows as its square.
        seed: for drawing those elements.

    >>> circle = from_sampler(lambda random: random.random(), lambda shift, x: (x + shift) % 1, size=32)
    """

    is_finite = False

    def __init__(
        self,
        sampler: Callable[[np.random.Generator], Any],
        action: Callable[[Any, Tensor], Tensor],
        size: int = 64,
        seed: int = 0,
    ) -> None:
        if not callable(sampler) or not callable(action):
            raise TypeError("from_sampler takes two functions: sampler(generator), and action(element, x).")
        if not is_count(size) or size > MAX_SIZE or not is_count(seed, least=0):
            raise ValueError(
                f"size must be a whole number from 1 to {MAX_SIZE:,}, and seed from 0; found {size!r} and {seed!r}."
            )
        super().__init__((), sampler, action, int(size), int(seed))
        random = np.random.default_rng(seed)
        vars(self)["sample"] = [sampler(random) for _ in range(size)]

    def _make_listing(self, whole: Group, positions: list[int], width: int) -> Listing:
        if whole is not self:
            raise ValueError("A group from a sampler cannot be a factor. Give from_sampler the whole product.")
        return SampledListing(self, positions, width)

    def __repr__(self) -> str:
        return f"from_sampler(..., size={self.arguments[2]})"


class SampledListing(Listing):
    """Nothing is known of the action, so no kernel is known to commute with it."""

    may_commute = is_isometry = only_reorders_and_flips = fixes_origin = False

    def side_by_side(self, x: Tensor) -> Tensor:
        """``x`` and all its images in the sample, as one input for ``wide``."""
        return torch.cat([x, *self.generator_images(x)], dim=-1)

    @cached_property
    def wide(self) -> Listing:
        return _SideBySide(self.group, [], self.width)

    def generator_images(self, x: Tensor) -> Iterator[Tensor]:
        return (self._act(element, x) for element in vars(self.group)["sample"])

    def random_images(self, x: Tensor, random: np.random.Generator) -> Tensor:
        return torch.cat([self._act(self.group.arguments[0](random), row) for row in x.split(1)])

    def mean_image(self, x: Tensor) -> Tensor:
        return torch.stack(list(self.generator_images(torch.atleast_2d(x)))).mean(0).reshape(x.shape)

    @cached_property
    def column_orbits(self) -> Table:
        return np.arange(self.width)

    def column_variances(self, rows: Tensor) -> Tensor:
        images = self.side_by_side(rows).reshape(-1, self.width)
        return images.var(0, correction=0)

    def _act(self, element: Any, x: Tensor) -> Tensor:
        image = self.group.arguments[1](element, x.clone())
        if not isinstance(image, Tensor) or image.shape != x.shape:
            found = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
            raise ValueError(f"action(element, x) must return a tensor of shape {tuple(x.shape)}; found {found}.")
        return image.to(x)


class _SideBySide(Listing):
    """Takes inputs that already hold all their images."""

    @property
    def order(self) -> int:
        return self.group.arguments[2]

    def elements(self, start: int, stop: int) -> Table:
        return self.identity + self.width * (1 + np.arange(start, min(stop, self.order))[:, None])

    def readings(self, x: Tensor) -> Tensor:
        return x

    def readings_backward(self, gradient: Tensor) -> Tensor:
        return gradient


from_sampler = SampledGroup
