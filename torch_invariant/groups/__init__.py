"""Groups and their actions on the columns of an input."""

from .generated import from_matrices, from_permutations
from .group import Group
from .named import Cyclic, Dihedral, SignedPermutations, SignFlips, SquareSymmetries, Symmetric, Translations

__all__ = [
    "Cyclic",
    "Dihedral",
    "Group",
    "SignFlips",
    "SignedPermutations",
    "SquareSymmetries",
    "Symmetric",
    "Translations",
    "from_matrices",
    "from_permutations",
]
