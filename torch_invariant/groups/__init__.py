"""Groups and their actions on the columns of an input."""

from .continuous import Orthogonal, Rotations
from .generated import from_matrices, from_permutations
from .group import Group
from .named import Cyclic, Dihedral, SignedPermutations, SignFlips, SquareSymmetries, Symmetric, Translations
from .sampled import from_sampler

__all__ = [
    "Cyclic",
    "Dihedral",
    "Group",
    "Orthogonal",
    "Rotations",
    "SignFlips",
    "SignedPermutations",
    "SquareSymmetries",
    "Symmetric",
    "Translations",
    "from_matrices",
    "from_permutations",
    "from_sampler",
]
