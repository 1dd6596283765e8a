"""The GP behind a force field.

Its features are inverse distances, each raised to a fitted power. Its kernel is a rational quadratic on all of them,
plus a quartic in each one alone. Those quartics take the stiff bonds, which would otherwise set every lengthscale.
"""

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


class MolecularGP(GradientGP):
    typical: Tensor
    orbits: Tensor
    kinds: Tensor
    spreads: Tensor
    _polynomials: Tensor | None = None

    def __init__(self, frames: Tensor, energies: Tensor, forces: Tensor, group: Group, bonds_apart: np.ndarray) -> None:
        """``group`` acts on the pairs."""
        distances, orbits = separations(frames).norm(dim=-1), group.on(len(bonds_apart)).column_orbits
        typical, first_of_orbit = (
            orbit_means(distances.log().mean(0), orbits).exp(),
            np.unique(orbits, return_index=True)[1],
        )
        sites, targets = _observations(frames, energies, forces, typical, torch.ones_like(typical))
        spreads = column_spreads(sites.points, group)
        base = RQKernel(ard_num_dims=len(orbits), lengthscale_constraint=on_log_scale(frames.new_zeros(())))
        base = tie_lengthscales(base, group).double().initialize(lengthscale=2 * spreads.norm())
        super().__init__(with_scale(base, 1.0), group, sites, targets, noise=1e-5)
        kinds = torch.as_tensor(np.minimum(bonds_apart[first_of_orbit], _FAR) - 1).long()
        for name, value in (
            ("typical", typical),
            ("orbits", torch.tensor(orbits)),
            ("kinds", kinds),
            ("spreads", spreads),
        ):
            self.register_buffer(name, value)
        self.powers = torch.nn.Parameter(frames.new_ones(len(kinds)))
        fall = torch.arange(_FAR)[:, None] + 3 * torch.arange(_DEGREE)
        self.log_sizes = torch.nn.Parameter((0.2 * forces.std()).clamp_min(1e-100).log() - fall)

    def observations(self, frames: Tensor, energies: Tensor, forces: Tensor) -> tuple[Sites, Tensor]:
        return _observations(frames, energies, forces, self.typical, self.powers[self.orbits])

    def loss(self, sites: Sites, targets: Tensor) -> Tensor:
        held = (self.kernel.base_kernel.raw_lengthscale / _LENGTHSCALE_SPREAD, self.powers / _POWER_SPREAD)
        return super().loss(sites, targets) + sum((v - v.mean()).square().sum() for v in held) / (2 * targets.numel())

    def design(self, sites: Sites) -> Tensor:
        degrees = torch.arange(1, _DEGREE + 1).to(sites.points)
        u = (sites.points / self.spreads)[..., None]
        slopes = sites.directions[..., None] * (degrees * u ** (degrees - 1) / self.spreads[:, None])[:, None]
        terms = torch.cat([(u**degrees)[:, None], slopes], dim=1) if sites.with_values else slopes
        sums = terms.new_zeros(*terms.shape[:2], len(self.kinds), _DEGREE).index_add(2, self.orbits, terms)
        return (sums * self.log_sizes.exp()[self.kinds]).flatten(2).flatten(0, 1)

    def condition(self, sites: Sites, targets: Tensor) -> None:
        super().condition(sites, targets)
        with torch.no_grad():
            coefficients = (self.weights.flatten() @ self.design(sites)).view(-1, _DEGREE) * self.log_sizes.exp()[
                self.kinds
            ]
            degrees = torch.arange(1, _DEGREE + 1)
            values = coefficients[self.orbits] / self.spreads[:, None] ** degrees
            self._polynomials = torch.stack([values, values * degrees]).permute(2, 0, 1)[:, :, None].contiguous()

    @torch.no_grad()
    def energies_and_forces(self, apart: Tensor, distances: Tensor, atoms: int) -> tuple[Tensor, Tensor]:
        points, slopes = _features(distances, self.typical, self.powers[self.orbits])
        energies, gradients = self.predict(points)
        assert self._polynomials is not None
        *lower, both = self._polynomials  # the quartics over z, and their derivatives
        for coefficients in reversed(lower):
            both = torch.addcmul(coefficients, both, points)
        pulls = (gradients + both[1]) * slopes / -distances
        return energies + torch.linalg.vecdot(both[0], points), incidence(atoms).T @ (pulls[..., None] * apart)

    def cartesian_sites(self, frames: Tensor) -> Sites:
        distances, stretches = _stretches(frames)
        points, slopes = _features(distances, self.typical, self.powers[self.orbits].detach())
        return Sites(points, stretches * slopes[:, None], True)


def _features(distances: Tensor, typical: Tensor, powers: Tensor) -> tuple[Tensor, Tensor]:
    """With their derivatives. At power 1 they are ``1 / distance - 1 / typical``."""
    excess = (powers * (typical / distances).log()).expm1()
    return excess / (powers * typical), (excess + 1) / (-typical * distances)


def _stretches(frames: Tensor) -> tuple[Tensor, Tensor]:
    """The distances, and their derivatives in each coordinate, with shape (frames, coordinates, pairs)."""
    apart = separations(frames)
    distances = apart.norm(dim=-1)
    return distances, (incidence(frames.shape[1])[:, :, None] * (apart / distances[..., None])[:, :, None]).flatten(
        2
    ).mT


def _observations(
    frames: Tensor, energies: Tensor, forces: Tensor, typical: Tensor, powers: Tensor
) -> tuple[Sites, Tensor]:
    """Rigid motions change no distance, so their six directions are dropped, which shrinks the solve."""
    distances, stretches = _stretches(frames)
    internal = torch.linalg.eigh(stretches @ stretches.mT)[1][..., -max(1, stretches.shape[1] - 6) :].mT
    points, slopes = _features(distances, typical, powers)
    targets = torch.cat([energies[:, None], -(internal @ forces.flatten(1)[..., None])[..., 0]], dim=1)
    return Sites(points, internal @ stretches * slopes[:, None], True), targets
