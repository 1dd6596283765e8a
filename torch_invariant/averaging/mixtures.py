"""Radial kernels as positive mixtures of RBFs, ``Σ share · exp(-rate · s)``, to an absolute error below 1e-8.

With ``u`` drawn from a gamma distribution of mean 1, the rational quadratic is the mean of ``exp(-u s / 2)``, and the
Matérn kernel that of ``exp(-s / 2u)``. The trapezoid rule in ``log u`` converges geometrically on both.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

from . import profiles
from .profiles import Profile

_ERROR = 5e-10  # for each of the step and the two tails
_LEAST_LOG = -60.0  # further nodes would tell apart only distances below 1e-13, or above 1e13, lengthscales
_TYPICAL_SIZE = 62  # that of the rational quadratic at alpha = 1
_MATERN = {function: nu for nu, function in profiles.MATERN.items()}


@dataclass(frozen=True, eq=False)
class Mixture:
    rates: np.ndarray
    logs: np.ndarray
    """The nodes, as values of ``log u``."""
    shape: float | None
    """Of the gamma distribution. None if it is the kernel's ``theta``."""

    @property
    def typical_size(self) -> int:
        """The number of RBFs that costs go by. The true one can follow ``theta``, and the choice of method must not."""
        return _TYPICAL_SIZE if self.shape is None else len(self.rates)

    def shares(self, theta: Tensor) -> Tensor:
        """Shape (nodes, ..., 1, 1), like ``theta``."""
        shape = theta if self.shape is None else torch.full_like(theta, self.shape)
        logs = torch.tensor(self.logs).to(theta).reshape(-1, *[1] * theta.dim())
        log_shares = shape * (logs - logs.expm1())
        if self.logs[0] <= _LEAST_LOG:  # the first node also stands for the geometric series of those before it
            first = log_shares[:1] - torch.log(-torch.expm1(shape * (logs[0] - logs[1])))
            log_shares = torch.cat([first, log_shares[1:]])
        return log_shares.softmax(0)


def mixture_of(profile: Profile, theta: Tensor) -> Mixture | None:
    if profile.function is profiles.rbf:
        return Mixture(np.array([0.5]), np.zeros(1), 1.0)
    if profile.function is profiles.rational_quadratic:
        logs = _nodes(*(extreme.item() for extreme in theta.detach().aminmax()))
        return Mixture(np.exp(logs) / 2, logs, None)
    nu = profile.setting[2] if profile.function is profiles.mixture else _MATERN.get(profile.function)
    return None if nu is None else _matern(nu)


@cache
def matern_profile(nu: float) -> Profile:
    mixture = _matern(nu)
    shares = mixture.shares(torch.zeros((), dtype=torch.float64, device="cpu")).numpy()
    return Profile(profiles.mixture, setting=(mixture.rates, shares, nu), cost=len(shares))


@cache
def _matern(nu: float) -> Mixture:
    logs = _nodes(nu, nu)
    return Mixture(np.exp(-logs) / 2, logs, nu)


def _nodes(least: float, most: float) -> np.ndarray:
    """Nodes that suit every shape in this range."""
    if not 0 < least <= most < math.inf:
        raise ValueError(f"The rational quadratic's alpha must be positive and finite; found {least} to {most}.")
    # The rule's error is the Fourier transform of the density, at the frequency of its nodes.
    frequencies = np.geomspace(8, 16 + 8 * most**0.5, 200)
    gaussian = -(frequencies**2) / (2 * most)  # its limit, where loggamma has no digits left
    errors = gaussian if most > 1e8 else special.loggamma(most + 1j * frequencies).real - special.gammaln(most)
    step = 2 * math.pi / frequencies[np.argmax(errors < math.log(_ERROR / 2))]
    low = max(_LEAST_LOG, math.log(max(special.gammaincinv(least, _ERROR) / least, 1e-300)))
    high = math.log(max(special.gammainccinv(least, _ERROR), 1.0) / least)
    return np.arange(low, high + step, step)
