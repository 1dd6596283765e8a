"""Covariances between the values and the slopes of an invariant function, for a radial profile."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..groups.listing import Listing
from .distances import squared_distances
from .expressions import Expression
from .leaves import Profiled
from .operations import root
from .profiles import CURVATURES


class Sites(NamedTuple):
    """Points, and the directions in which slopes are taken at each. The value comes first if it is observed."""

    points: Tensor  # (n, ..., width)
    directions: Tensor  # (n, ..., slopes, width)
    with_values: bool

    @property
    def each(self) -> int:
        return self.with_values + self.directions.shape[-2]

    def rows(self, index: slice | Tensor) -> "Sites":
        return Sites(self.points[index], self.directions[index], self.with_values)


@dataclass(frozen=True)
class Derivatives:
    """It works on *scaled* sites: measured from ``centre``, a point that the group fixes, and in lengthscales."""

    leaf: Profiled
    listing: Listing
    centre: Tensor

    @classmethod
    def of(cls, kernel: Expression, listing: Listing, centre: Tensor) -> "Derivatives":
        if not isinstance(kernel, Profiled) or kernel.profile.function not in CURVATURES or kernel.batch_shape:
            raise ValueError(
                "Gradient data need one RBF, rational quadratic, Matérn-5/2 or Matérn-3/2 kernel, scaled or not. "
                "Matérn-1/2 and ReLU kernels are too rough: their functions have no gradient."
            )
        if obstacle := kernel.obstacle(listing):
            raise ValueError(f"Gradient data need a kernel that commutes with the group, but {obstacle}.")
        listing.check_listable()
        return cls(kernel, listing, centre)

    @property
    def stretch(self) -> Tensor:
        return root(self.leaf.column_weights(self.listing.width)[0])

    def scaled(self, sites: Sites) -> Sites:
        stretch = self.stretch
        return Sites((sites.points - self.centre) * stretch, sites.directions * stretch, sites.with_values)

    def images(self, vectors: Tensor) -> Tensor:
        """From (n, rows, width) to (n, elements, rows, width), by the linear part of each element."""
        elements = self.listing.elements(0, self.listing.order)
        images = self.listing.images(vectors, elements)
        return images if self.listing.fixes_origin else images - self.listing.images(0 * vectors[:1, :1], elements)

    def orbits(self, sites: Sites) -> Sites:
        return Sites(self.images(sites.points[:, None])[:, :, 0], self.images(sites.directions), sites.with_values)

    def terms(self, s: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The profile and its first two derivatives. Times ``share``, they are terms of the average."""
        function, theta = self.leaf.profile.function, self.leaf.theta[0, 0]
        value, slope, _ = function(s, theta, 0)
        return value, slope, CURVATURES[function](s, theta, slope)

    @property
    def share(self) -> Tensor:
        return self.leaf.scale[0, 0] / self.listing.order

    def covariance(self, left: Sites, right: Sites) -> Tensor:
        """Between scaled sites and the ``orbits`` of others, with shape (n, each, m, each)."""
        (x, u, _), (y, v, _), (m, order, width) = left, right, right.points.shape
        s = squared_distances(x, y.reshape(-1, width), x.new_ones(1, 1)).unflatten(1, (m, order))
        value, slope, curvature = (term * self.share for term in self.terms(s))
        # The difference x - gy, along the directions on either side.
        along_u = (u * x[:, None]).sum(-1)[:, None, None] - torch.einsum("nrd,mgd->nmgr", u, y)
        along_v = torch.einsum("nd,mgsd->nmgs", x, v) - (v * y[:, :, None]).sum(-1)
        # A value takes its place as a slope along 0, with terms of its own, so that no large block is copied.
        rows, columns = along_u * (-4 * curvature[..., None]), along_v
        if left.with_values:
            rows, u = torch.cat([-2 * slope[..., None], rows], dim=3), pad(u, (0, 0, 1, 0))
        block = torch.einsum(
            "nrd,nmsd->nrms", u, torch.einsum("nmg,mgsd->nmsd", -2 * slope, pad(v, (0, 0, int(right.with_values), 0)))
        )
        block += torch.einsum("nmgr,nmgs->nrms", rows, pad(columns, (int(right.with_values), 0)))
        if right.with_values:
            column = (along_u * (2 * slope[..., None])).sum(2).mT
            block[..., 0] = torch.cat([value.sum(2)[:, None], column], dim=1) if left.with_values else column
        return block

    def variances(self, sites: Sites) -> Tensor:
        """Shape (n, each)."""
        (x, u, _), (y, v, _) = sites, self.orbits(sites)
        difference = x[:, None] - y
        value, slope, curvature = self.terms(difference.square().sum(-1, keepdim=True))
        along_u, along_v = difference @ u.mT, (v * difference[:, :, None]).sum(-1)
        slopes = (-4 * curvature * along_u * along_v - 2 * slope * (v * u[:, None]).sum(-1)).sum(1)
        return self.share * (torch.cat([value.sum(1), slopes], dim=1) if sites.with_values else slopes)
