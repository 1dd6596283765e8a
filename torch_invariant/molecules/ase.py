"""A force field as a calculator for the Atomic Simulation Environment."""

from typing import Any, ClassVar

import numpy as np

from .force_field import ForceField

try:
    from ase import units
    from ase.calculators import calculator
except ImportError as error:
    raise ImportError("The calculator needs ASE. Install it with: pip install ase") from error


class Calculator(calculator.Calculator):
    """``energy_unit`` is that of the training data, in eV."""

    implemented_properties: ClassVar = ["energy", "free_energy", "forces"]

    def __init__(self, force_field: ForceField, energy_unit: float = units.kcal / units.mol) -> None:
        super().__init__()
        self.force_field, self.energy_unit = force_field, energy_unit

    def calculate(
        self, atoms: Any = None, properties: Any = None, system_changes: Any = calculator.all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        expected = np.asarray(self.force_field.nuclear_charges).tolist()
        if self.atoms.numbers.tolist() != expected or self.atoms.pbc.any():
            raise ValueError(
                f"The force field is for one molecule with no periodic cell, and its atoms in the order {expected}; "
                f"found {self.atoms.numbers.tolist()}."
            )
        energy, forces = (value * self.energy_unit for value in self.force_field.predict(self.atoms.positions))
        self.results = {"energy": float(energy), "free_energy": float(energy), "forces": forces}
