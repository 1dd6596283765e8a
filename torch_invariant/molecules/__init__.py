"""Force fields for single molecules, from a few hundred frames."""

from importlib import import_module
from typing import Any

from .bonds import atom_permutations
from .features import inverse_distances, on_pairs
from .force_field import ForceField

__all__ = ["ForceField", "atom_permutations", "inverse_distances", "on_pairs"]


def __getattr__(name: str) -> Any:
    if name == "Calculator":  # from an optional extra
        return import_module(".ase", __name__).Calculator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
