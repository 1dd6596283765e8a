"""Inverse distances, which no rigid motion changes, and which a reordering of the atoms only reorders."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..groups.generated import from_permutations
from ..groups.group import Group
from ..models.reading import as_tensor


def inverse_distances(coords: Any) -> Tensor:
    """Compute one over the distance between each pair of atoms. No rigid motion changes these features.

    Args:
        coords: coordinates of shape (..., atoms, 3).

    Returns:
        A tensor of shape (..., pairs), with the pairs in the order (0, 1), (0, 2), …, (1, 2), …

    >>> inverse_distances([[0, 0, 0], [1, 0, 0], [5, 0, 0]]).round(decimals=6).tolist()
    [1.0, 0.2, 0.25]
    """
    return 1 / separations(as_tensor(coords)).norm(dim=-1)


def on_pairs(group: Group, atoms: int) -> Group:
    """Turn a group that reorders atoms into the group that reorders their inverse distances accordingly.

    Args:
        group: a group that only reorders the atoms, such as one from ``atom_permutations``.
        atoms: the number of atoms.

    Returns:
        A group of permutations of the ``atoms * (atoms - 1) / 2`` columns that ``inverse_distances`` gives.

    >>> from torch_invariant.groups import Symmetric
    >>> on_pairs(Symmetric([1, 2]), atoms=3).orbit([1.0, 0.2, 0.25]).tolist()
    [[1.0, 0.2, 0.25], [0.2, 1.0, 0.25]]
    """
    listing, numbers, (first, second) = group.on(atoms), np.zeros((atoms, atoms), int), np.triu_indices(atoms, 1)
    if not listing.is_listable or listing.generators.shape[1:] != (atoms,):
        raise ValueError(f"{group!r} must only reorder the {atoms} atoms, as those of atom_permutations do.")
    numbers[first, second] = numbers[second, first] = np.arange(len(first))
    return from_permutations(
        [numbers[order[first], order[second]] for order in (*listing.identity, *listing.generators)]
    )


def separations(coords: Tensor) -> Tensor:
    return torch.tensor(incidence(coords.shape[-2])).to(coords) @ coords


@cache
def incidence(atoms: int) -> np.ndarray:
    """Shape (pairs, atoms): 1 for the first of a pair, and -1 for the second."""
    first, second = np.triu_indices(atoms, 1)
    return np.eye(atoms)[first] - np.eye(atoms)[second]
