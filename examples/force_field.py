"""
A force field
=============

Learn ethanol's forces from 100 frames, then relax it and run its dynamics in ASE.
"""

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from real_data import molecule

import torch_invariant as ti

train, test = molecule("ethanol", "train"), molecule("ethanol", "test")
field = ti.molecules.ForceField(train["nuclear_charges"])
field.fit(train["coords"][:100], train["energies"][:100], train["forces"][:100])
_, forces, _, spreads = field.predict(test["coords"][:200], return_std=True)
errors = np.abs(forces - test["forces"][:200])
coverage = np.mean(errors < 1.96 * spreads)
print(f"force MAE {errors.mean():.2f} kcal/mol/Å, and {coverage:.0%} of them inside the 95% intervals")

atoms = Atoms(train["nuclear_charges"], test["coords"][0], calculator=ti.molecules.Calculator(field))
dynamics, totals = VelocityVerlet(atoms, 0.25 * units.fs), []
dynamics.attach(lambda: totals.append(atoms.get_total_energy()))
dynamics.run(2000)
print(f"total energy over 2,000 steps: within {np.ptp(totals) * 1e3:.1f} meV")
relaxed = BFGS(atoms, logfile=None).run(fmax=0.01, steps=200)
print(f"relaxed C–O bond: {atoms.get_distance(0, 2):.3f} Å")
