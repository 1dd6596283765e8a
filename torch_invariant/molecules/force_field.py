"""A GP for a molecule's energy, trained on its energies and forces."""

from copy import copy, deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..groups.group import Group, as_group
from ..models.fitting import minimise
from .bonds import atom_permutations, bonds_apart, check_distances, find_bonds, read_charges, read_frames
from .features import incidence, on_pairs
from .model import MolecularGP

# In observations, of which a frame has 3 · atoms - 5.
_FIT_SIZE, _NOISE_SIZE = 1_500, 6_000
_ITERATIONS = 40
_NOISE_STEP, _NOISE_STEPS = 0.2, 3
_RUN = 2_048


class ForceField(BaseEstimator):
    """Predicts the energy and the forces of one molecule, with uncertainty. Coordinates are in Å.

    It is a GP on the distances between the atoms. Forces are minus the gradient of the energy, in its unit per Å.

    Args:
        nuclear_charges: one for each atom, in the order of the coordinates.
        group: the reorderings of the atoms that keep the energy. By default ``atom_permutations`` finds them.

    Attributes:
        group_, model_: that group, and the GP in torch.
    """

    def __init__(self, nuclear_charges: Any, group: Group | None = None) -> None:
        self.nuclear_charges = nuclear_charges
        self.group = group

    def fit(self, coords: Any, energies: Any, forces: Any, *, like: "ForceField | None" = None) -> Self:
        """Shapes (frames, atoms, 3), (frames,) and (frames, atoms, 3).

        ``like`` is a fitted force field whose hyperparameters are taken as they are, which saves most of the time.
        """
        charges, fitted = read_charges(self.nuclear_charges), copy(self)
        frames, forces = read_frames(coords, len(charges)), read_frames(forces, len(charges), "forces")
        energies = np.array(energies.tolist() if hasattr(energies, "tolist") else energies, dtype=float).ravel()
        if not len(frames) == len(forces) == len(energies) > 1 or not np.isfinite(energies).all():
            raise ValueError(
                f"Give two or more frames, each with a finite energy and forces; found {len(frames)} frames, "
                f"{np.isfinite(energies).sum()} finite energies and {len(forces)} sets of forces."
            )
        bonded, fitted.limits_ = find_bonds(charges, frames)
        fitted.group_ = atom_permutations(charges, frames) if self.group is None else as_group(self.group)
        group = on_pairs(fitted.group_, len(charges))
        if (charges[fitted.group_.on(len(charges)).generators] != charges).any():
            raise ValueError(f"{fitted.group_!r} exchanges atoms of different elements. Use atom_permutations.")
        # Shuffled, so that the first frames and the last are both a fair sample.
        order = np.random.default_rng(0).permutation(len(frames))
        with torch.inference_mode(False):
            data = [torch.from_numpy(values[order]) for values in (frames, energies, forces)]
            if like is None:
                model = MolecularGP(data[0], data[1], data[2], group, bonds_apart(bonded, len(charges)))
                model.check_size(len(frames), max(2, 3 * len(charges) - 5))
                _fit_hyperparameters(model, data)
            else:
                check_is_fitted(like)
                if like.model_.group != group or not np.array_equal(like.limits_, fitted.limits_):
                    raise ValueError("like= must be a force field for the same molecule and group.")
                model = deepcopy(like.model_)
                model.mean = energies.mean().item()
            with torch.no_grad():
                model.condition(*model.observations(*data))
            errors, spreads = model.held_out(max(1, len(frames) // 8))
            fitted.model_, fitted.calibration_ = model, _calibration(errors / spreads)
        self.__dict__ = fitted.__dict__
        return self

    def predict(self, coords: Any, return_std: bool = False) -> tuple[np.ndarray, ...]:
        """The energies and the forces, of one frame or several. With ``return_std``, then their standard deviations."""
        if not hasattr(self, "model_"):
            check_is_fitted(self)
        frames = read_frames(coords, len(self.nuclear_charges))
        runs = [self._predict(frames[start : start + _RUN], start, return_std) for start in range(0, len(frames), _RUN)]
        results = tuple(np.concatenate(parts) for parts in zip(*runs, strict=True))
        return tuple(result[0] for result in results) if np.ndim(coords) == 2 else results

    def _predict(self, frames: np.ndarray, first: int, with_std: bool) -> list[np.ndarray]:
        apart = incidence(frames.shape[1]) @ frames
        distances = np.sqrt(np.einsum("npk,npk->np", apart, apart))
        check_distances(distances, self.limits_, frames.shape[1], first)
        results = self.model_.energies_and_forces(apart, distances, frames.shape[1])
        if with_std:
            runs = torch.from_numpy(frames).split(_RUN // 8)
            spreads = (
                torch.cat([self.model_.variances(self.model_.cartesian_sites(run)) for run in runs]).sqrt().numpy()
            )
            results += self.calibration_[0] * spreads[:, 0], self.calibration_[1] * spreads[:, 1:].reshape(frames.shape)
        return results


def _fit_hyperparameters(model: MolecularGP, data: list[Tensor]) -> None:
    """By marginal likelihood on the first frames. The noise also stands for what so few cannot teach, so it is then
    lowered for as long as that predicts held-out frames better."""
    each = max(2, data[0][0].numel() - 5)
    few, more = ([values[: max(8, size // each)] for values in data] for size in (_FIT_SIZE, _NOISE_SIZE))
    _check_signs(model, few)
    minimise(model, lambda: model.loss(*model.observations(*few)), max_iterations=_ITERATIONS)
    with torch.no_grad():
        observed, noises, least = model.observations(*more), (model.value_noise, model.slope_noise), torch.inf
        for step in range(_NOISE_STEPS + 1):
            model.value_noise, model.slope_noise = (noise * _NOISE_STEP**step for noise in noises)
            if step == _NOISE_STEPS:
                break
            model.condition(*observed)
            if (error := model.held_out(max(1, len(more[0]) // 5))[0][:, 1:].abs().mean().item()) > least:
                model.value_noise, model.slope_noise = (noise * _NOISE_STEP ** (step - 1) for noise in noises)
                break
            least = error


@torch.no_grad()
def _check_signs(model: MolecularGP, data: list[Tensor]) -> None:
    """Forces with the wrong sign make the data far less likely than their negatives do."""
    sites, targets = model.observations(*data)
    flipped = torch.cat([targets[:, :1], -targets[:, 1:]], dim=1)
    if model.loss(sites, targets) - model.loss(sites, flipped) > 20 / targets.numel():
        raise ValueError(
            "The forces point uphill in the energies: they look like gradients. Forces are minus the gradient, so pass "
            "their negative."
        )


def _calibration(scores: Tensor) -> tuple[float, float]:
    """Factors on the standard deviations of energies and forces, from held-out errors. Few of them count for little."""
    energy, force = (
        ((part.square().sum() + 4) / (part.numel() + 4)).sqrt().item() for part in scores.tensor_split([1], 1)
    )
    return energy, force
