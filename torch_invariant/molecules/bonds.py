"""The bond graph of a molecule: its symmetries, and whether a frame still has it."""

from typing import Any

import networkx
import numpy as np
from scipy.sparse import csgraph

from ..groups.generated import from_permutations
from ..groups.group import Group

# Covalent radii in Å, from hydrogen to xenon (Cordero et al., 2008).
_RADII = np.array([
    0.31, 0.28, 1.28, 0.96, 0.84, 0.76, 0.71, 0.66, 0.57, 0.58, 1.66, 1.41, 1.21, 1.11, 1.07, 1.05, 1.02, 1.06,
    2.03, 1.76, 1.70, 1.60, 1.53, 1.39, 1.39, 1.32, 1.26, 1.24, 1.32, 1.22, 1.22, 1.20, 1.19, 1.20, 1.20, 1.16,
    2.20, 1.95, 1.90, 1.75, 1.64, 1.54, 1.47, 1.46, 1.42, 1.39, 1.45, 1.44, 1.42, 1.39, 1.39, 1.38, 1.39, 1.40,
])  # fmt: skip
# As multiples of the two radii. The gaps between them leave room for hot vibrations.
_OVERLAPPING, _FORMED, _BONDED, _BROKEN = 0.4, 1.0, 1.3, 1.7


def atom_permutations(nuclear_charges: Any, coords: Any) -> Group:
    """Find the reorderings of a molecule's atoms that keep their elements and their bonds.

    Two atoms count as bonded if their median distance is below 1.3 times the sum of their covalent radii.

    Args:
        nuclear_charges: the atomic number of each atom, from 1 to 54, with shape (atoms,).
        coords: coordinates in Å, of shape (atoms, 3) or (frames, atoms, 3). All frames must have the same bonds.

    Returns:
        A group of permutations, in which each atom is one column.

    >>> atom_permutations([8, 1, 1], [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]]).order
    2
    """
    charges = read_charges(nuclear_charges)
    bonded, count = find_bonds(charges, read_frames(coords, len(charges)))[0], len(charges)
    graph = networkx.empty_graph(count)
    graph.add_edges_from(np.transpose(np.triu_indices(count, 1))[bonded].tolist())

    def pinned(atoms: list[int]) -> networkx.Graph:
        """Labelled so that a match must keep these atoms in this order."""
        copy, labels = graph.copy(), dict(enumerate(charges.tolist())) | {atom: -1 - k for k, atom in enumerate(atoms)}
        networkx.set_node_attributes(copy, {atom: str(label) for atom, label in labels.items()}, "kind")
        refined = networkx.weisfeiler_lehman_subgraph_hashes(copy, node_attr="kind", iterations=count // 2 + 1)
        networkx.set_node_attributes(copy, {atom: (labels[atom], refined[atom][-1]) for atom in copy}, "label")
        return copy

    # One element for each image of each atom, with the earlier atoms fixed, generates the group without listing it.
    generators = []
    for atom in range(count):
        kinds = pinned(list(range(atom))).nodes(data="label")
        for image in (other for other in range(atom + 1, count) if kinds[other] == kinds[atom]):
            match = networkx.vf2pp_isomorphism(*(pinned([*range(atom), last]) for last in (atom, image)), "label")
            generators += [[match[k] for k in range(count)]] if match else []
    return from_permutations(generators or [list(range(count))])


def find_bonds(charges: np.ndarray, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, whether it is bonded, and the least and the greatest distance that leave it so."""
    first, second = np.triu_indices(len(charges), 1)
    reach = _RADII[charges - 1][first] + _RADII[charges - 1][second]
    distances = np.linalg.norm(frames[:, first] - frames[:, second], axis=-1)
    bonded = np.median(distances, axis=0) < _BONDED * reach
    limits = reach * np.array([np.where(bonded, _OVERLAPPING, _FORMED), np.where(bonded, _BROKEN, np.inf)])
    check_distances(distances, limits, len(charges))
    if not bonded.any():
        raise ValueError("No two atoms are near enough to be bonded. Give the coordinates in Å.")
    return bonded, limits


def bonds_apart(bonded: np.ndarray, atoms: int) -> np.ndarray:
    """For each pair, the length of the shortest path of bonds. Infinity if there is none."""
    pairs, links = np.triu_indices(atoms, 1), np.zeros((atoms, atoms))
    links[pairs] = bonded
    return csgraph.shortest_path(links, directed=False)[pairs]


def check_distances(distances: np.ndarray, limits: np.ndarray, atoms: int, first_frame: int = 0) -> None:
    if not (wrong := (distances < limits[0]) | (distances > limits[1])).any():
        return
    overlap = distances < limits[0] * np.where(np.isinf(limits[1]), _OVERLAPPING / _FORMED, 1)
    frame, pair = np.argwhere(overlap if overlap.any() else wrong)[0]
    first, second = (index[pair] for index in np.triu_indices(atoms, 1))
    where = f"In frame {first_frame + frame}, atoms {first} and {second} are {distances[frame, pair]:.2f} Å apart"
    if overlap.any():
        raise ValueError(f"{where}, so they overlap. Check the coordinates, which must be in Å.")
    raise ValueError(
        f"{where}, so they have {'made' if np.isinf(limits[1, pair]) else 'lost'} a bond. A force field knows one bond "
        "graph, with the atoms in one order. Check that order, and that the molecule has not reacted."
    )


def read_charges(values: Any) -> np.ndarray:
    charges = np.array(values.tolist() if hasattr(values, "tolist") else values)
    if charges.ndim != 1 or len(charges) < 2 or not np.isin(charges, np.arange(len(_RADII)) + 1).all():
        raise ValueError(
            f"nuclear_charges must be two or more whole numbers from 1 to {len(_RADII)}; found {values!r}."
        )
    return charges.astype(int)


def read_frames(values: Any, atoms: int, name: str = "coords") -> np.ndarray:
    """With shape (frames, atoms, 3), even for one."""
    frames = np.array(values.numpy(force=True) if hasattr(values, "detach") else values, dtype=float)
    if frames.shape[-2:] != (atoms, 3) or frames.ndim > 3 or not frames.size:
        raise ValueError(f"{name} must have shape (frames, {atoms}, 3) or ({atoms}, 3); found {frames.shape}.")
    if not np.isfinite(frames).all():
        raise ValueError(f"{name} holds NaN or infinity. Drop those frames.")
    return frames.reshape(-1, atoms, 3)
