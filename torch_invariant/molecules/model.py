"""The GP behind a force field.

Its features are inverse distances, each raised to a fitted power. Its kernel is a rational quadratic on all of them,
plus a quartic in each one alone. Those quartics take the stiff bonds, which would otherwise set every lengthscale.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RQKernel
from torch import Tensor

from ..averaging.derivatives import Sites
from ..groups.group import Group
from ..groups.listing import orbit_means
from ..kernels import tie_lengthscales
from ..models.gradient_gp import GradientGP
from ..models.starting import column_spreads, on_log_scale, with_scale
from .features import incidence, separations

_DEGREE = 4
_FAR = 4  # pairs this many bonds apart, or more, share the sizes of their quartics
_LENGTHSCALE_SPREAD, _POWER_SPREAD = 0.4, 0.5  # of the priors that hold the many pairs together


class Frames(NamedTuple):
    """Training data. Rigid motions change no distance, so their six directions are dropped, which shrinks the solve."""

    distances: Tensor  # (frames, pairs)
    stretches: Tensor  # (frames, directions, pairs): their derivatives
    targets: Tensor  # (frames, 1 + directions): the energy and its derivatives

    @classmethod
    def of(cls, coords: Tensor, energies: Tensor, forces: Tensor) -> "Frames":
        distances, stretches = _stretches(coords)
        internal = torch.linalg.eigh(stretches @ stretches.mT)[1][..., -max(1, stretches.shape[1] - 6) :].mT
        slopes = -(internal @ forces.flatten(1)[..., None])[..., 0]
        return cls(distances, internal @ stretches, torch.column_stack([energies, slopes]))

    def first(self, count: int) -> "Frames":
        return Frames(*(values[:count] for values in self))


class MolecularGP(GradientGP):
    typical: Tensor
    orbits: Tensor
    kinds: Tensor
    spreads: Tensor
    polynomials: np.ndarray
    """For each degree and pair, the coefficient in the quartic over its feature, and that in its derivative."""

    def __init__(self, frames: Frames, group: Group, bonds_apart: np.ndarray) -> None:
        """``group`` acts on the pairs."""
        orbits, targets = group.on(len(bonds_apart)).column_orbits, frames.targets
        typical = orbit_means(frames.distances.log().mean(0), orbits).exp()
        sites = _sites(frames.distances, frames.stretches, typical, torch.ones_like(typical))
        spreads = column_spreads(sites.points, group)
        base = RQKernel(ard_num_dims=len(orbits), lengthscale_constraint=on_log_scale(targets.new_zeros(())))
        base = tie_lengthscales(base.to(targets), group).initialize(lengthscale=2 * spreads.norm())
        super().__init__(with_scale(base, 1.0), group, sites, targets, noise=1e-5)
        first_of_orbit = np.unique(orbits, return_index=True)[1]
        kinds = torch.as_tensor(np.minimum(bonds_apart[first_of_orbit], _FAR) - 1).long()
        buffers = {"typical": typical, "orbits": torch.tensor(orbits), "kinds": kinds, "spreads": spreads}
        for name, value in buffers.items():
            self.register_buffer(name, value.to(targets.device))
        self.powers = torch.nn.Parameter(targets.new_ones(len(kinds)))
        fall = (torch.arange(_FAR)[:, None] + 3 * torch.arange(_DEGREE)).to(targets)
        force = (targets[:, 1:].square().sum(1).mean() / (targets.shape[1] + 5)).sqrt()  # in one coordinate
        self.log_sizes = torch.nn.Parameter((0.2 * force).clamp_min(1e-100).log() - fall)

    def observations(self, frames: Frames) -> tuple[Sites, Tensor]:
        return _sites(frames.distances, frames.stretches, self.typical, self.powers[self.orbits]), frames.targets

    def loss(self, sites: Sites, targets: Tensor) -> Tensor:
        held = (self.kernel.base_kernel.raw_lengthscale / _LENGTHSCALE_SPREAD, self.powers / _POWER_SPREAD)
        return super().loss(sites, targets) + sum((v - v.mean()).square().sum() for v in held) / (2 * targets.numel())

    def design(self, sites: Sites) -> Tensor:
        # Pairs come first, where summing them by orbit is fastest.
        degrees = torch.arange(1, _DEGREE + 1).to(sites.points)[:, None, None]
        u, sizes = (sites.points / self.spreads).T[:, None, :, None], self.log_sizes.exp()[self.kinds[self.orbits]]
        # A value is a slope along u / degree.
        along = (sites.directions / self.spreads).permute(2, 0, 1)[:, None].expand(-1, _DEGREE, -1, -1)
        terms = torch.cat([u / degrees, along], dim=3) * (sizes[..., None, None] * degrees * u ** (degrees - 1))
        sums = terms.new_zeros(len(self.kinds), terms[0].numel()).index_add_(0, self.orbits, terms.flatten(1))
        return sums.view(len(self.kinds) * _DEGREE, -1).T

    def condition(self, sites: Sites, targets: Tensor) -> None:
        super().condition(sites, targets)
        with torch.no_grad():
            pulled = Sites(sites.points, self.weights[:, None, 1:] @ sites.directions, True)
            shares = torch.column_stack([self.weights[:, 0], torch.ones_like(self.weights[:, 0])]).flatten()
            coefficients = (shares @ self.design(pulled)).view(-1, _DEGREE) * self.log_sizes.exp()[self.kinds]
            degrees = torch.arange(1, _DEGREE + 1, device=targets.device)
            values = coefficients[self.orbits] / self.spreads[:, None] ** degrees
            self.polynomials = torch.stack([values, values * degrees]).permute(2, 0, 1)[:, :, None].cpu().numpy().copy()
            self.shape_of_features = self.typical.cpu().numpy(), self.powers[self.orbits].cpu().numpy()

    def energies_and_forces(self, apart: np.ndarray, distances: np.ndarray, atoms: int) -> list[np.ndarray]:
        """In NumPy, whose overhead on one frame is a fifth of torch's."""
        points, slopes = _features(distances, *self.shape_of_features)
        smooth, both = self.expansion.on_arrays(points), self.polynomials[-1]
        for coefficients in self.polynomials[-2::-1]:
            both = coefficients + both * points
        pulls = (smooth[:, :-1] + both[1]) * slopes / -distances
        return [smooth[:, -1] + (both[0] * points).sum(1) + self.mean, incidence(atoms).T @ (pulls[..., None] * apart)]

    def cartesian_sites(self, coords: Tensor) -> Sites:
        return _sites(*_stretches(coords), self.typical, self.powers[self.orbits].detach())


def _features(distances: Any, typical: Any, powers: Any) -> tuple[Any, Any]:
    """With their derivatives. At power 1 they are ``1 / distance - 1 / typical``."""
    excess = (typical / distances) ** powers - 1
    return excess / (powers * typical), (excess + 1) / (-typical * distances)


def _sites(distances: Tensor, stretches: Tensor, typical: Tensor, powers: Tensor) -> Sites:
    points, slopes = _features(distances, typical, powers)
    return Sites(points, stretches * slopes[:, None], True)


def _stretches(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The distances, and their derivatives in each coordinate, with shape (frames, coordinates, pairs)."""
    apart, signs = separations(coords), torch.tensor(incidence(coords.shape[1])).to(coords)
    distances = apart.norm(dim=-1)
    return distances, (signs[:, :, None] * (apart / distances[..., None])[:, :, None]).flatten(2).mT
