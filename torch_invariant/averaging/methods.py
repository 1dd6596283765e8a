"""Chooses how each part of a kernel is averaged: every exact method that applies is offered, and the cheapest taken."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..groups.continuous import TurningListing
from ..groups.factoring import Split, components, product_of, splits
from ..groups.forms import Reorderings, Shifts, Turns
from ..groups.group import Group, as_group
from ..groups.images import Images, PartialImages
from ..groups.listing import Listing
from ..groups.sampled import SampledListing
from . import profiles
from .closed.fused_shifts import FusedShiftAverage
from .closed.gaussian import Factor, GaussianAverage, OverElements
from .closed.reorderings import OverReorderings
from .closed.turns import OverTurns
from .expressions import Average, Constant, Expression, Mapped, Product, Sum
from .gpu.average import GpuAverage, fused_kind
from .leaves import Opaque, Profiled
from .mixtures import mixture_of
from .quadrature import Quadrature
from .tiled import TiledAverage

_CHEAP = 100  # below this cost, no other method repays its set-up
_GPU_LEAD = 20  # costs are for the CPU. On a GPU only sums have compiled loops, and gain this much on the closed forms
COMMUTES = "the base commutes with the group"


def average(
    kernel: Expression,
    listing: Listing,
    *,
    left: bool = True,
    right: bool = True,
    declared: bool = False,
    alone: bool = True,
) -> Expression:
    """The kernel averaged over its left input, its right input or both.

    ``declared`` takes the caller's word that the kernel commutes with the group.
    """
    if isinstance(kernel, Constant):
        return kernel
    if not (left or right):
        listing = as_group(None).on(listing.width)
    declared = declared and listing.may_commute
    obstacle = kernel.obstacle(listing)
    if isinstance(kernel, Sum) and not (declared and obstacle):
        return kernel.rebuilt(lambda part: average(part, listing, left=left, right=right, alone=False))
    task = _Task(kernel, listing, left, right, declared, alone, obstacle)
    offers = list(_by_sum(task))
    if not offers or (offers[0].cost > _CHEAP and listing.order > 1):
        offers += [offer for method in _METHODS for offer in method(task) if offer.cost < torch.inf]
    if not offers:
        raise listing.refusal(obstacle or "no closed form is known for this base and group")
    return _cheapest(offers)


def _cheapest(offers: list[Expression]) -> Expression:
    return min(offers, key=lambda offer: offer.cost / (_GPU_LEAD if isinstance(offer, GpuAverage) else 1))


def methods(kernel: Expression, device: torch.device) -> list[str]:
    """The method behind each average in the expression, with its reason."""
    return list(filter(None, (part.method(device) for part in kernel.walk() if isinstance(part, Average))))


def unaveraged(kernel: Expression, width: int, careful: bool = False) -> Expression:
    """The same kernel, with its profiles on the fused loops and its other parts called as GPyTorch would.

    ``careful`` keeps their guard against the digits that the blocks of a sum may lose.
    """
    if isinstance(kernel, Profiled):
        return average(kernel, as_group(None).on(width))
    if isinstance(kernel, Opaque):
        return kernel if careful else replace(kernel, careful=False)
    if isinstance(kernel, Average):
        return kernel
    return kernel.rebuilt(lambda part: unaveraged(part, width, careful) if isinstance(part, Expression) else part)


@dataclass(frozen=True)
class _Task:
    kernel: Expression
    listing: Listing
    left: bool
    right: bool
    declared: bool
    alone: bool
    obstacle: str | None

    @property
    def commutes(self) -> bool:
        return self.declared or self.obstacle is None

    @property
    def sides(self) -> tuple[bool, bool, bool]:
        """Whether the left and the right input move, and whether the result is symmetric."""
        # For a kernel that commutes, moving one input is as good as moving the other, or both.
        return (False, True, True) if self.commutes else (self.left, self.right, self.left == self.right)

    @property
    def reason(self) -> str:
        return "the base is declared to commute" if self.declared and self.obstacle else self.obstacle or COMMUTES

    def over(self, listing: Listing) -> "_Task":
        return replace(self, listing=listing, obstacle=self.kernel.obstacle(listing))

    def average(self, kernel: Expression, listing: Listing) -> Iterator[Expression]:
        """Another average on the same sides, if it has a method."""
        try:
            yield average(kernel, listing, left=self.left, right=self.right, declared=self.declared, alone=False)
        except ValueError:
            return

    def summed(self, inner: Expression, images: Images) -> Expression:
        *moves, symmetric = self.sides
        left, right = (images if move else Images(images.listing, False) for move in moves)
        if isinstance(inner, Profiled):
            return fused_kind(inner)(inner, left, right, symmetric, self.reason, may_keep_derivative=self.alone)
        return TiledAverage(unaveraged(inner, self.listing.width, careful=True), left, right, symmetric, self.reason)

    def then_over(self, inner: Expression, rest: tuple[Group, ...]) -> Iterator[Expression]:
        """A closed form, cut into tiles and summed over what it leaves of the group."""
        listing = product_of(rest).on(self.listing.width)
        if listing.is_listable:
            yield self.summed(inner, Images(listing, True))


def _by_sum(task: _Task) -> Iterator[Expression]:
    listing = task.listing
    if listing.is_listable:
        yield task.summed(task.kernel, Images(listing, True))
    elif isinstance(listing, SampledListing):
        yield Mapped(task.summed(task.kernel, Images(listing.wide, True)), listing.side_by_side, True, True, "")


def _by_mean_image(task: _Task) -> Iterator[Expression]:
    kernel, listing = task.kernel, task.listing
    if isinstance(kernel, Profiled) and kernel.profile.function is profiles.polynomial and kernel.profile.setting == 1:
        plain = unaveraged(kernel, listing.width)
        yield Mapped(plain, listing.mean_image, task.left, task.right, "closed form: a linear base at the mean images")


def _by_partial_images(task: _Task) -> Iterator[Expression]:
    """A base that reads a few columns meets only their distinct images."""
    if task.listing.group.is_finite and task.kernel.reads:
        yield from _over_partial_images(task, task.kernel, task.kernel.reads)


def _over_partial_images(task: _Task, inner: Expression, reads: frozenset[int]) -> Iterator[Expression]:
    columns = sorted(reads)
    if (readings := task.listing.images_of(tuple(columns))) is not None:
        yield task.summed(inner, PartialImages(task.listing, True, columns, readings))


def _by_factoring_out(task: _Task) -> Iterator[Expression]:
    """The factors of a product that read only fixed columns stay outside the average."""
    kernel, moved = task.kernel, set(task.listing.group.columns)
    if isinstance(kernel, Product) and moved:
        fixed = [part for part in kernel.parts if part.reads is not None and not part.reads & moved]
        rest = tuple(part for part in kernel.parts if part not in fixed)
        if fixed and rest:
            outside = [average(part, task.listing, left=False, right=False) for part in fixed]
            for inside in task.average(rest[0] if len(rest) == 1 else Product(rest), task.listing):
                yield Product((inside, *outside))


def _by_gaussians(task: _Task) -> Iterator[Expression]:
    kernel, width = task.kernel, task.listing.width
    if not isinstance(kernel, Profiled) or task.obstacle or not (mixture := mixture_of(kernel.profile, kernel.theta)):
        return

    def ways(group: Group) -> Iterator[tuple[list[Factor], tuple[Group, ...]]]:
        yield [OverElements(group.on(width))], ()
        for split in splits(group):
            if factors := _factors(split):
                yield factors, split.rest

    def cost(way: tuple[list[Factor], tuple[Group, ...]]) -> float:
        rest = product_of(way[1]).on(width)
        return sum(factor.cost(mixture.typical_size) for factor in way[0]) * (
            rest.order if rest.is_listable else torch.inf
        )

    chosen = [min(ways(group), key=cost) for group in components(task.listing.group)]
    closed = GaussianAverage(kernel, mixture, tuple(factor for factors, _ in chosen for factor in factors))
    yield from task.then_over(closed, sum((rest for _, rest in chosen), ()))


def _factors(split: Split) -> list[Factor]:
    reorderings = [OverReorderings(core) for core in split.cores if isinstance(core, Reorderings)]
    return [*reorderings, *(OverTurns(core) for core in split.cores if isinstance(core, Turns))]


def _by_fft(task: _Task) -> Iterator[Expression]:
    if isinstance(task.kernel, Profiled) and not task.obstacle and task.listing.group.is_finite:
        for split in splits(task.listing.group):
            if isinstance(core := split.cores[0], Shifts):
                yield from task.then_over(FusedShiftAverage(task.kernel, core), split.rest)


def _by_turns_first(task: _Task) -> Iterator[Expression]:
    """The rotations by whichever method suits them, and a sum over the finite rest."""
    listing, reads = task.listing, task.kernel.reads
    if not isinstance(listing, TurningListing) or listing.finite.order == 1:
        return
    rotations = product_of(tuple(factor for factor in listing.group.factors if not factor.is_finite))
    rest = task.over(listing.finite)
    for inner in task.average(task.kernel, rotations.on(listing.width)):
        if listing.finite.is_listable:
            yield rest.summed(inner, Images(listing.finite, True))
        if reads:
            points = (set(point) for turns in listing.turns for point in turns.columns.tolist())
            yield from _over_partial_images(rest, inner, reads.union(*(point for point in points if point & reads)))


def _by_quadrature(task: _Task) -> Iterator[Expression]:
    """The finite part by whichever method suits it, inside a quadrature over the rotations."""
    listing = task.listing
    if not isinstance(listing, TurningListing):
        return
    alone = listing.finite.order == 1
    reason = task.reason if task.obstacle else "no closed form is known for the base"
    for inner in [task.kernel] if alone else task.average(task.kernel, listing.finite):
        for turns in listing.turns:
            by_angle = alone and task.commutes and len(turns.columns) == 1
            if turns.columns.shape[1] > 3 and not by_angle:
                return
            inner = Quadrature(inner, listing, turns, *task.sides, by_angle, reason)
        yield inner


_METHODS = (
    _by_mean_image,
    _by_partial_images,
    _by_factoring_out,
    _by_gaussians,
    _by_fft,
    _by_turns_first,
    _by_quadrature,
)
