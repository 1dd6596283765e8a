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
    """A fitted force field as a calculator for the Atomic Simulation Environment (ASE).

    It gives energies in eV and forces in eV/Å. The atoms must be those of the force field, in the same order, with no
    periodic cell.

    Args:
        force_field: a fitted ``ForceField``.
        energy_unit: the unit of the training energies, in eV. The default is kcal/mol. Give 1 for energies in eV.

    >>> from ase import Atoms
    >>> lengths = np.linspace(0.64, 0.84, 8)  # a spring that rests at 0.74 Å
    >>> coords = [[[0, 0, 0], [r, 0, 0]] for r in lengths]
    >>> forces = [[[2 * (r - 0.74), 0, 0], [-2 * (r - 0.74), 0, 0]] for r in lengths]
    >>> field = ForceField([1, 1]).fit(coords, (lengths - 0.74) ** 2, forces)
    >>> atoms = Atoms("HH", [[0, 0, 0], [0.8, 0, 0]], calculator=Calculator(field, energy_unit=1.0))
    >>> atoms.get_forces()[:, 0].round(2).tolist()
    [0.12, -0.12]
    """

    implemented_properties: ClassVar = ["energy", "free_energy", "forces"]

    def __init__(self, force_field: ForceField, energy_unit: float = units.kcal / units.mol) -> None:
        super().__init__()
        self.force_field = force_field
        self.energy_unit = energy_unit
        self._results_from: tuple[Any, ...] = ()

    def set(self, **settings: Any) -> dict[str, Any]:
        """Change the calculator's settings.

        Args:
            **settings: new values for ``force_field``, ``energy_unit`` or both. Any other name is refused.

        Returns:
            A dictionary of the settings whose values differ from before.
        """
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
