"""A GP for a molecule's energy, trained on its energies and forces."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ..groups.group import Group, as_group
from ..models.estimating import all_or_nothing
from ..models.fitting import fit_to_loss
from ..models.reading import read_device
from .bonds import atom_permutations, bonds_apart, check_distances, find_bonds, read_charges, read_frames
from .features import incidence, on_pairs
from .model import Frames, MolecularGP

# In observations, of which a frame has 3 · atoms - 5.
_FIT_SIZE, _NOISE_SIZE = 1_500, 6_000
_ITERATIONS = 40
_NOISE_STEP, _NOISE_STEPS = 0.2, 3
_LEAST_UNSEEN = 4
_RUN = 2_048


class ForceField(BaseEstimator):
    """Predicts the energy and the forces of one molecule, with uncertainty.

    It is a GP on the distances between the atoms. Coordinates are in Å, and energies in any unit. Forces are minus the
    gradient of the energy, in that unit per Å.

    Args:
        nuclear_charges: the atomic number of each atom, from 1 to 54, in the order of the coordinates.
        group: the reorderings of the atoms that keep the energy. By default ``atom_permutations`` finds them.
        device: the torch device to compute on. Results are NumPy arrays on any device.

    Attributes:
        group_: the group that the fit used, whether it was given or found.
        model_: the GP, as a torch module.

    >>> lengths = np.linspace(0.64, 0.84, 8)  # two hydrogen atoms, on a spring that rests at 0.74 Å
    >>> coords = [[[0, 0, 0], [r, 0, 0]] for r in lengths]
    >>> forces = [[[2 * (r - 0.74), 0, 0], [-2 * (r - 0.74), 0, 0]] for r in lengths]
    >>> field = ForceField([1, 1]).fit(coords, (lengths - 0.74) ** 2, forces)
    >>> energy, forces = field.predict([[0, 0, 0], [0, 0, 0.8]])
    >>> round(float(energy), 3), forces[:, 2].round(2).tolist()
    (0.004, [0.12, -0.12])
    """

    model_: MolecularGP
    device: Any = "cpu"  # a saved force field may have none

    def __init__(self, nuclear_charges: Any, group: Group | None = None, *, device: Any = "cpu") -> None:
        self.nuclear_charges = nuclear_charges
        self.group = group
        self.device = device

    @all_or_nothing
    def fit(self, coords: Any, energies: Any, forces: Any, *, like: "ForceField | None" = None) -> Self:
        """Fit to two or more frames. A fit that fails or is interrupted leaves the force field as it was.

        Args:
            coords: coordinates in Å, of shape (frames, atoms, 3). All frames must have the same bonds.
            energies: shape (frames,).
            forces: shape (frames, atoms, 3). Unless ``like`` is given, forces that look like gradients, and so have the
                wrong sign, are refused.
            like: a fitted force field for the same molecule and group. Its hyperparameters are taken as they are, which
                saves most of the time.

        Returns:
            This force field.
        """
        device = read_device(self.device)
        charges = read_charges(self.nuclear_charges)
        frames, forces = read_frames(coords, len(charges)), read_frames(forces, len(charges), "forces")
        energies = np.array(energies.tolist() if hasattr(energies, "tolist") else energies, dtype=float).ravel()
        if not len(frames) == len(forces) == len(energies) > 1 or not np.isfinite(energies).all():
            raise ValueError(
                f"Give two or more frames, each with a finite energy and forces; found {len(frames)} frames, "
                f"{np.isfinite(energies).sum()} finite energies and {len(forces)} sets of forces."
            )
        bonded, self.limits_ = find_bonds(charges, frames)
        self.group_ = atom_permutations(charges, frames) if self.group is None else as_group(self.group)
        group = on_pairs(self.group_, len(charges))
        if (charges[self.group_.on(len(charges)).generators] != charges).any():
            raise ValueError(f"{self.group_!r} exchanges atoms of different elements. Use atom_permutations.")
        # Shuffled, so that the first frames and the last are both a fair sample.
        order = np.random.default_rng(0).permutation(len(frames))
        shuffled = Frames.of(*(torch.from_numpy(values[order]).to(device) for values in (frames, energies, forces)))
        seen = len(frames) - min(max(len(frames) // 8, _LEAST_UNSEEN), (len(frames) + 1) // 3)
        if like is None:
            model = MolecularGP(shuffled, group, bonds_apart(bonded, len(charges)))
            model.check_size(len(frames), shuffled.targets.shape[1])
            # Error bars are scaled to the errors on the last frames, by a model whose fit has not seen those.
            witness = deepcopy(model) if seen < _count(_FIT_SIZE, shuffled) else model
            _check_signs(model, shuffled.first(_count(_FIT_SIZE, shuffled)))
            _fit_hyperparameters(model, shuffled)
            if witness is not model:
                _fit_hyperparameters(witness, shuffled.first(seen))
        else:
            check_is_fitted(like)
            if like.model_.group != group or not np.array_equal(like.limits_, self.limits_):
                raise ValueError("like= must be a force field for the same molecule and group.")
            witness = model = deepcopy(like.model_).to(device)
            model.mean = energies.mean().item()
        with torch.no_grad():
            for each in {model, witness}:
                each.condition(*each.observations(shuffled))
        self.model_, self.calibration_ = model, _calibration(torch.div(*witness.held_out(len(frames) - seen)))
        return self

    def predict(self, coords: Any, return_std: bool = False) -> tuple[np.ndarray, ...]:
        """Predict the energies and the forces of one frame or several.

        Args:
            coords: coordinates in Å, of shape (frames, atoms, 3) or (atoms, 3). A frame is refused if it has made or
                lost a bond, or if two of its atoms overlap.
            return_std: also return the standard deviations, which are scaled to match the errors on held-out training
                frames.

        Returns:
            ``(energies, forces)``, or ``(energies, forces, energy_std, force_std)``. Energies have shape (frames,) and
            forces (frames, atoms, 3), as do their standard deviations. If ``coords`` has no dimension for the frames,
            neither do the results.
        """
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
            runs = torch.from_numpy(frames).to(self.model_.centre).split(_RUN // 8)
            variances = torch.cat([self.model_.variances(self.model_.cartesian_sites(run)) for run in runs])
            spreads = variances.sqrt().numpy(force=True)
            results += self.calibration_[0] * spreads[:, 0], self.calibration_[1] * spreads[:, 1:].reshape(frames.shape)
        return results


def _count(observations: int, frames: Frames) -> int:
    """How many frames hold about this many."""
    return max(8, observations // frames.targets.shape[1])


def _fit_hyperparameters(model: MolecularGP, frames: Frames) -> None:
    """By marginal likelihood on the first frames. The noise also stands for what so few cannot teach, so it is then
    lowered for as long as that predicts held-out frames better."""
    few, more = (frames.first(_count(size, frames)) for size in (_FIT_SIZE, _NOISE_SIZE))
    fit_to_loss(model, lambda: model.loss(*model.observations(few)), max_iterations=_ITERATIONS)
    with torch.no_grad():
        observed, fitted, errors = model.observations(more), (model.value_noise, model.slope_noise), list[float]()
        for step in range(_NOISE_STEPS + 1):
            model.value_noise, model.slope_noise = (noise * _NOISE_STEP**step for noise in fitted)
            model.condition(*observed)
            errors.append(model.held_out(max(1, len(more.targets) // 5))[0][:, 1:].abs().mean().item())
            if errors[-1] > min(errors):
                break
        model.value_noise, model.slope_noise = (noise * _NOISE_STEP ** int(np.argmin(errors)) for noise in fitted)


@torch.no_grad()
def _check_signs(model: MolecularGP, frames: Frames) -> None:
    """Forces with the wrong sign make the data far less likely than their negatives do."""
    sites, targets = model.observations(frames)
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
