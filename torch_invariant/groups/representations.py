"""How a finite group acts on the outputs of a function."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from .action import Matrix, Table
from .columns import plain
from .listing import Listing

MAX_ELEMENTS = 50_000
_TOLERANCE = 1e-6
_NAMED: dict[str, Callable[[torch.Tensor], Any]] = {"vector": lambda matrix: matrix, "sign": torch.linalg.det}


def read_representation(given: Any) -> Any:
    """As a value that hashes and saves."""
    if isinstance(given, str) and given not in _NAMED:
        raise ValueError(f"A representation is one of {list(_NAMED)}, a function or matrices; found {given!r}.")
    return given if callable(given) else plain(given)


@lru_cache(32)
def represented(listing: Listing, representation: Any) -> tuple[Table, Matrix]:
    """Every element, from the identity on, and its matrix. Refuses what is not an orthogonal representation."""
    if listing.order > MAX_ELEMENTS:
        raise ValueError(
            f"An equivariant kernel needs a finite group of at most {MAX_ELEMENTS:,} elements; found "
            f"{listing.group!r}. Use a subgroup."
        )
    function = _NAMED.get(representation, representation)
    generators = np.array(list({row.tobytes(): row for row in listing.generators}.values()))
    if callable(function):
        given = _as_matrices(
            [function(listing.matrix_of(generator)) for generator in [listing.identity[0], *generators]]
        )
        identity, given = given[0], given[1:]
    else:
        given = _as_matrices(function)
        identity = np.eye(given.shape[-1])
    if len(given) != len(generators):
        raise ValueError(f"Give one matrix for each of the group's {len(generators)} generators; found {len(given)}.")
    if not np.allclose(given @ given.mT, np.eye(len(identity)), atol=_TOLERANCE):
        raise ValueError("The representation's matrices must be orthogonal. Rescale the outputs so that they are.")

    start = np.arange(generators.shape[1] if len(generators) else listing.width)
    elements, found = [start], {start.tobytes(): np.eye(len(identity))}
    for element in elements:  # grows as it goes
        for generator, matrix in zip(generators, given, strict=True):
            product, expected = element[generator], matrix @ found[element.tobytes()]
            if product.tobytes() not in found:
                elements.append(product)
            _check(found.setdefault(product.tobytes(), expected), expected)
    table, matrices = np.array(elements)[:, : listing.width], np.array(list(found.values()))
    if callable(function):
        step = 1 + len(table) // 500
        _check(_as_matrices([function(listing.matrix_of(element)) for element in table[::step]]), matrices[::step])
    return table, matrices


def _as_matrices(values: Any) -> Matrix:
    try:
        matrices = np.array([np.atleast_2d(plain(value)) for value in values], dtype=float)
    except (TypeError, ValueError):
        matrices = np.empty(0)
    if matrices.ndim != 3 or matrices.shape[1] != matrices.shape[2]:
        raise ValueError(
            "A representation must give real square matrices of one size, or plain numbers for one output."
        )
    return matrices


def _check(found: Matrix, expected: Matrix) -> None:
    if not np.abs(found - expected).max() <= 10 * _TOLERANCE:
        raise ValueError(
            "This is not a representation of the group: ρ(gh) differs from ρ(g) ρ(h) for some elements. Check the "
            "order of the matrices, and whether they should be transposed."
        )
