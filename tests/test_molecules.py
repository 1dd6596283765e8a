"""On a toy molecule of springs: a carbon with three hydrogens and an oxygen."""

import copy
import itertools

import numpy as np
import pytest
import torch
from ase import Atoms
from scipy.spatial.transform import Rotation
from test_examples import EXAMPLES, needs_data

import torch_invariant as ti
from torch_invariant import molecules
from torch_invariant.linalg import memory

CHARGES = [6, 1, 1, 1, 8]
REST = np.array([[0, 0, 0], [0.63, 0.63, 0.63], [0.63, -0.63, -0.63], [-0.63, 0.63, -0.63], [-0.82, -0.82, 0.82]])


def simulate(count, seed=0):
    coords = torch.tensor(REST + 0.05 * np.random.default_rng(seed).standard_normal((count, 5, 3)), requires_grad=True)
    strains = molecules.inverse_distances(torch.tensor(REST)) / molecules.inverse_distances(coords) - 1
    energies = 200 * strains.square().sum(-1) + 300 * strains.sum(-1) ** 3 - 1e5
    return (
        coords.numpy(force=True),
        energies.numpy(force=True),
        -torch.autograd.grad(energies.sum(), coords)[0].numpy(force=True),
    )


@pytest.fixture(scope="module")
def field():
    return molecules.ForceField(CHARGES).fit(*simulate(25))


def test_it_learns_and_knows_its_error(field):
    coords, energies, forces = simulate(50, seed=1)
    found_energies, found_forces, energy_spreads, force_spreads = field.predict(coords, return_std=True)
    assert np.abs(found_forces - forces).mean() < 0.01 * np.abs(forces).mean()
    assert np.mean(np.abs(found_forces - forces) < 2 * force_spreads) > 0.9
    assert np.median(np.abs(found_forces - forces) / force_spreads) > 0.2  # and not by being wide: 0.67 is right
    assert np.mean(np.abs(found_energies - energies) < 2 * energy_spreads) > 0.9


def test_error_bars_from_few_frames_are_not_fooled_by_the_fit():
    coords, _, forces = simulate(50, seed=99)
    _, found, _, spreads = molecules.ForceField(CHARGES).fit(*simulate(6, seed=1)).predict(coords, return_std=True)
    assert np.mean(np.abs(found - forces) < 3 * spreads) > 0.7


def test_forces_are_minus_the_gradient_and_follow_rigid_motions_and_permutations(field):
    # So smooth a toy ends at a scale near 1e12, which leaves its energies with a rounding error near 1e-4.
    (frame,), turn, order = simulate(1, seed=2)[0], -Rotation.from_rotvec([1, 2, 3]).as_matrix(), [0, 3, 2, 1, 4]
    (energy, forces), steps = field.predict(frame), 2e-3 * np.eye(15).reshape(15, 5, 3)
    np.testing.assert_allclose(
        (field.predict(frame - steps)[0] - field.predict(frame + steps)[0]) / 4e-3, forces.ravel(), atol=0.1
    )
    moved_energy, moved_forces = field.predict(frame[order] @ turn + 7)
    assert moved_energy == pytest.approx(energy, abs=1e-3)
    np.testing.assert_allclose(moved_forces, forces[order] @ turn, atol=1e-3)


def test_saving_and_refitting_with_the_same_hyperparameters(field, tmp_path):
    coords = simulate(3, seed=3)[0]
    ti.save(field, tmp_path / "field")
    for other in (ti.load(tmp_path / "field"), molecules.ForceField(CHARGES).fit(*simulate(25), like=field)):
        factors = 1, 1, *np.divide(field.calibration_, other.calibration_)  # a new fit scales its own error bars
        for found, factor, expected in zip(
            other.predict(coords, True), factors, field.predict(coords, True), strict=True
        ):
            np.testing.assert_allclose(found * factor, expected, atol=1e-6)
    assert ti.load(tmp_path / "field").calibration_ == field.calibration_


def test_bad_frames_are_refused(field):
    coords, energies, forces = simulate(25)
    overlapping, broken = coords.copy(), coords.copy()
    overlapping[3, 1], broken[4, 4] = coords[3, 2], 2 * coords[4, 4]
    for frames, cause in (
        (overlapping, "frame 3.*overlap"),
        (broken, "frame 4.*lost a bond"),
        (coords[:, ::-1], "order"),
    ):
        with pytest.raises(ValueError, match=cause):
            field.predict(frames)
    for data, cause in (
        ((overlapping, energies, forces), "overlap"),
        ((coords, energies, -forces), "gradients"),
        ((coords, energies[1:], forces), "24 finite"),
        ((coords * 10, energies, forces), "Å"),
        ((coords[:, 1:], energies, forces), "shape"),
    ):
        with pytest.raises(ValueError, match=cause):
            field.fit(*data)
    with pytest.raises(ValueError, match="different elements"):
        molecules.ForceField(CHARGES, ti.groups.Symmetric([1, 4])).fit(coords, energies, forces)
    with pytest.raises(ValueError, match="in the order"):
        Atoms(CHARGES[::-1], REST[::-1], calculator=molecules.Calculator(field)).get_forces()


def test_a_calculator_follows_a_new_unit_and_a_new_fit(field):
    own = copy.deepcopy(field)
    atoms = Atoms(CHARGES, 1.01 * REST, calculator=molecules.Calculator(own, energy_unit=1.0))
    forces = atoms.get_forces()
    assert not atoms.calc.calculation_required(atoms, ["forces"])
    assert atoms.calc.set(energy_unit=2.0) == {"energy_unit": 2.0}
    np.testing.assert_array_equal(atoms.get_forces(), 2 * forces)
    own.fit(*simulate(5, seed=3), like=field)
    assert atoms.calc.calculation_required(atoms, ["forces"])
    np.testing.assert_array_equal(atoms.calc.get_forces(), 2 * own.predict(atoms.positions)[1])
    atoms.calc.set(force_field=field)
    np.testing.assert_array_equal(atoms.get_forces(), 2 * forces)
    with pytest.raises(TypeError, match="only force_field and energy_unit"):
        atoms.calc.set(unit=3.0)


def test_a_problem_too_large_for_memory_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1e9)
    with pytest.raises(MemoryError, match="GB"):
        molecules.ForceField(CHARGES).fit(*simulate(2000))


def test_permutations_of_a_cube_of_carbons_and_their_action_on_pairs():
    cube = 1.5 * torch.tensor(list(itertools.product([0, 1], repeat=3))).double()
    group, coords = molecules.atom_permutations([6] * 8, cube), torch.rand(8, 3).double()
    assert group.order == 48
    assert molecules.atom_permutations([7] + [6] * 7, cube).order == 6
    moved = molecules.inverse_distances(coords[group.orbit(torch.arange(8))])
    torch.testing.assert_close(molecules.on_pairs(group, 8).orbit(moved[0]).unique(dim=0), moved.unique(dim=0))


@needs_data
@pytest.mark.parametrize(("name", "order"), [("ethanol", 12), ("toluene", 12), ("aspirin", 6)])
def test_permutations_of_real_molecules(name, order, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    frames = __import__("real_data").molecule(name, "train")
    assert {
        molecules.atom_permutations(frames["nuclear_charges"], c).order for c in (frames["coords"], frames["coords"][0])
    } == {order}
