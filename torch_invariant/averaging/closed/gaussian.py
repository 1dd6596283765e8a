"""An RBF is a product over columns, so its average over groups on disjoint columns is the product of theirs."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from ...devices import from_float64, in_float64
from ...groups.images import Images
from ...groups.listing import Listing
from .. import profiles
from ..distances import squared_distances
from ..expressions import batch_of
from ..gpu.average import fused_kind
from ..leaves import Form, Profiled, Structure
from ..mixtures import Mixture
from .base import ClosedForm
from .reorderings import OverReorderings
from .turns import OverTurns


@dataclass(frozen=True)
class OverElements:
    """A factor that is small enough to sum over."""

    listing: Listing

    def __call__(self, x1: Tensor, x2: Tensor, weights: Tensor, rates: np.ndarray) -> Tensor:
        columns, one = self.columns.tolist(), x1.new_ones(1, 1)
        weights = 2 * torch.as_tensor(rates).to(x1)[:, None, None, None] * weights[..., columns]
        rbf = Profiled(Structure("", Form.RADIAL, columns), profiles.Profile(profiles.rbf), weights, one, one)
        sides = Images(self.listing, whole=False), Images(self.listing, whole=True)
        return fused_kind(rbf)(rbf, *sides, symmetric=True, reason="", may_keep_derivative=False).dense(x1, x2)

    @property
    def columns(self) -> np.ndarray:
        return np.array(self.listing.group.columns)

    def cost(self, rates: int) -> float:
        return rates * (5 + self.listing.order * (1 + len(self.columns) / 40)) if self.listing.is_listable else np.inf

    def footprint(self, rates: int) -> int:
        return 2 * rates

    def __str__(self) -> str:
        return f"a sum of {self.listing.order:,} terms"


Factor = OverElements | OverReorderings | OverTurns


@dataclass(frozen=True, eq=False)
class GaussianAverage(ClosedForm):
    mixture: Mixture
    factors: tuple[Factor, ...]

    def dense(self, x1: Tensor, x2: Tensor) -> Tensor:
        batch, width, rates = batch_of(self, x1, x2), x1.shape[-1], self.mixture.rates

        def flat(tensor: Tensor) -> Tensor:  # in float64, whose range the far nodes of a mixture need
            return in_float64(tensor).expand(*batch, -1, -1).reshape(-1, *tensor.shape[-2:])

        a, b, weights = flat(x1), flat(x2), flat(self.leaf.column_weights(width))
        parts = [factor(a, b, weights, rates) for factor in self.factors]
        moved = [f.columns if isinstance(f, OverElements) else f.form.columns.ravel() for f in self.factors]
        if len(others := np.setdiff1d(np.arange(width), np.concatenate(moved))):
            distances = squared_distances(a[..., others], b[..., others], weights[..., others])
            parts.append(torch.exp(torch.as_tensor(-rates).to(a)[:, None, None, None] * distances))
        shares = self.mixture.shares(flat(self.leaf.theta)) * flat(self.leaf.scale)
        values = (shares * reduce(torch.mul, parts)).sum(0)
        return from_float64(values.reshape(*batch, *values.shape[1:]), like=x1)

    def method(self, device: torch.device) -> str:
        mixed = f", for each of {len(self.mixture.rates)} RBFs in a mixture" if len(self.mixture.rates) > 1 else ""
        return f"closed form: {' times '.join(map(str, self.factors))}{mixed}"

    @cached_property
    def cost(self) -> float:
        size = self.mixture.typical_size
        return 20 + sum(factor.cost(size) + 2 * size for factor in self.factors)

    @cached_property
    def footprint(self) -> int:
        return sum(factor.footprint(len(self.mixture.rates)) + 2 * len(self.mixture.rates) for factor in self.factors)
