"""A model's trainable parameters as one vector, on scales that suit an optimiser."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.means import ConstantMean
from gpytorch.models import ExactGP
from torch import Tensor

from ..kernels.tying import Tied
from .starting import target_spread


@dataclass(frozen=True)
class _Coordinate:
    """One raw parameter. Values with only a floor move on a log scale, which halves the steps of softplus.

    The constraint, the unit and all results are on the CPU, where the optimiser is.
    """

    parameter: Tensor
    constraint: Interval | None
    unit: Tensor | float

    @cached_property
    def logarithmic(self) -> bool:
        bounds = self.constraint
        return bounds is not None and bool(bounds.lower_bound.isfinite().all() and bounds.upper_bound.isinf().all())

    def read(self) -> Tensor:
        raw = self.parameter.detach().cpu()
        if self.constraint is None or not self.logarithmic:
            return raw.double() / self.unit
        excess = self.constraint._transform(raw) if self.constraint.enforced else raw - self.constraint.lower_bound
        return excess.clamp_min(torch.finfo(raw.dtype).tiny).double().log()

    def raw(self, position: Tensor) -> Tensor:
        if self.constraint is None or not self.logarithmic:
            return position * self.unit
        if not self.constraint.enforced:
            return position.exp() + self.constraint.lower_bound
        return self.constraint._inv_transform(position.exp())

    def limits(self) -> Tensor:
        """Bounds that no transform enforces, as BoTorch has them, are left to the optimiser."""
        bounds = self.constraint
        free = bounds is None or bounds.enforced or self.logarithmic
        low, high = (-torch.inf, torch.inf) if free or bounds is None else bounds
        return torch.stack([(torch.zeros_like(self.read()) + end / self.unit).flatten() for end in (low, high)])


class Coordinates:
    def __init__(self, model: ExactGP) -> None:
        self._parts = list(_coordinates(model))
        self.parameters = [part.parameter for part in self._parts]

    def read(self) -> np.ndarray:
        return _flat([part.read() for part in self._parts])

    def limits(self) -> np.ndarray:
        """Shape (2, size): the least and the greatest value of each coordinate."""
        return torch.cat([part.limits() for part in self._parts], dim=1).numpy(force=True)

    def write(self, vector: np.ndarray) -> Callable[[Tensor], np.ndarray]:
        """Returns the way from a loss at these values to its gradient, which touches no ``.grad``."""
        positions = [position.requires_grad_() for position in self._split(vector)]
        raws = [part.raw(position) for part, position in zip(self._parts, positions, strict=True)]
        with torch.no_grad():
            for parameter, raw in zip(self.parameters, raws, strict=True):
                parameter.copy_(raw.to(parameter.dtype))

        def gradient(loss: Tensor) -> np.ndarray:
            in_raw = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return _flat(list(torch.autograd.grad(raws, positions, [part.cpu().double() for part in in_raw])))

        return gradient

    def _split(self, vector: np.ndarray) -> list[Tensor]:
        pieces = torch.tensor(vector, device="cpu").split([parameter.numel() for parameter in self.parameters])
        return [piece.view(like.shape) for piece, like in zip(pieces, self.parameters, strict=True)]


def _coordinates(model: ExactGP) -> Iterator[_Coordinate]:
    means = {id(module.raw_constant) for module in model.modules() if isinstance(module, ConstantMean)}
    for _, parameter, constraint in model.named_parameters_and_constraints():
        if not parameter.requires_grad:
            continue
        unit: Tensor | float = 1.0
        if id(parameter) in means and constraint is None:  # it is in the units of the targets
            targets = model.train_targets.cpu()
            spread = target_spread(targets)
            unit = spread if spread.shape == parameter.shape else target_spread(targets.flatten())
        constraint = constraint.untied if isinstance(constraint, Tied) else constraint
        if constraint is not None and not constraint.lower_bound.is_cpu:
            constraint = deepcopy(constraint).cpu()
        yield _Coordinate(parameter, constraint, unit)


def _flat(tensors: list[Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten() for tensor in tensors]).numpy(force=True)
