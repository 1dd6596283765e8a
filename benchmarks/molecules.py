"""ForceField beside sGDML 1.0.3, on the same frames of revised MD17. Needs sgdml, and TORCH_INVARIANT_DATA.

Usage: python benchmarks/molecules.py [molecule frames]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import sgdml_peer
from timing import seconds, timed

import torch_invariant as ti

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from real_data import molecule


def compare(name, count):
    frames, test = molecule(name, "train"), molecule(name, "test")
    data, coords = [frames[key][:count] for key in ("coords", "energies", "forces")], test["coords"]
    ours, fitting = timed(lambda: ti.molecules.ForceField(frames["nuclear_charges"]).fit(*data))
    theirs, searching = timed(lambda: sgdml_peer.search(frames, count))
    paths = [sgdml_peer.predictor(theirs, use_torch) for use_torch in (True, False)]

    def errors(energies, forces):
        return np.abs(forces.reshape(coords.shape) - test["forces"]).mean(), np.abs(energies - test["energies"]).mean()

    (force, energy), (their_force, their_energy) = errors(*ours.predict(coords)), errors(*paths[0](coords))
    _, forces, _, spreads = ours.predict(coords[:200], return_std=True)
    solve = seconds(lambda: ti.molecules.ForceField(frames["nuclear_charges"]).fit(*data, like=ours))
    rows = {
        "force MAE": (force, their_force),
        "energy MAE": (energy, their_energy),
        "whole fit, s": (fitting, searching),
        "one solve, s": (solve, seconds(lambda: sgdml_peer.train(frames, count, theirs["sig"]))),
    }
    for label, batch in (("1,000 frames, ms", coords), ("one frame, ms", coords[:1])):
        times = [1e3 * seconds(partial(predict, batch), 0.5) for predict in (ours.predict, *paths)]
        rows[label] = times[0], min(times[1:])
    print(f"{name}, {count}: 95% intervals cover {np.mean(abs(forces - test['forces'][:200]) < 1.96 * spreads):.1%}")
    for label, (mine, peer) in rows.items():
        print(f"  {label}: {mine:.3g} against {peer:.3g}, ratio {mine / peer:.2f}", flush=True)


CASES = [("ethanol", 200), ("ethanol", 400), ("toluene", 100), ("aspirin", 100)]
for name, count in [sys.argv[1:]] if sys.argv[1:] else CASES:
    compare(name, int(count))
