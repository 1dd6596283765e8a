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
        self.force_field = force_field
        self.energy_unit = energy_unit
        self._results_from: tuple[Any, ...] = ()

    def set(self, **settings: Any) -> dict[str, Any]:
        """Change ``force_field`` or ``energy_unit``. Returns the settings whose values differ from before."""
        if unknown := settings.keys() - {"force_field", "energy_unit"}:
            raise TypeError(f"The calculator has no setting {sorted(unknown)}, only force_field and energy_unit.")
        changed = {name: value for name, value in settings.items() if value != getattr(self, name)}
        for name, value in changed.items():
            setattr(self, name, value)
        return changed

    def get_property(self, *arguments: Any, **options: Any) -> Any:
        self._drop_stale_results()
        return super().get_property(*arguments, **options)

    def calculation_required(self, *arguments: Any, **options: Any) -> bool:
        self._drop_stale_results()
        return super().calculation_required(*arguments, **options)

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
        self._results_from = self._source()

    def _source(self) -> tuple[Any, ...]:
        return getattr(self.force_field, "model_", None), self.energy_unit  # each fit makes a new model_

    def _drop_stale_results(self) -> None:
        """ASE keeps its results until the atoms change, and knows nothing of a new fit or a new unit."""
        if self._results_from != self._source():
            self.results = {}
