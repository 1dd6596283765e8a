"""Finds the readings that a set of matrices permutes, or shows that they generate no small finite group."""

import numpy as np
from scipy import linalg, sparse

from .action import ROUNDING, Action, Matrix

MAX_EXTRA_READINGS = 2_048
_DOUBLE_TOLERANCE = 1e-9
_SINGLE_TOLERANCE = 1e-5


def action_of(maps: Matrix) -> Action:
    """The action of affine maps, given as (generators, width, width + 1) with the offsets last."""
    width = maps.shape[1]
    last_row = np.broadcast_to(np.eye(1, width + 1, width), (len(maps), 1, width + 1))
    unit = np.abs(maps[..., -1]).max() or 1.0
    to_unit = np.append(np.ones(width), 1 / unit)  # one tolerance then suits coefficients and offsets
    readings, generators = _close(np.concatenate([maps * to_unit, last_row], axis=1), _DOUBLE_TOLERANCE)
    readings[np.abs(readings) < ROUNDING] = 0
    return Action(generators, sparse.csr_array(readings[width:] / to_unit))


def polish(matrices: Matrix) -> Matrix:
    """Move single-precision matrices onto the exact finite group that they were rounded from."""
    if (matrices != matrices.astype(np.float32)).any() or (matrices == matrices.round()).all():
        return matrices
    identity = np.eye(matrices.shape[-1])
    readings, generators = _close(np.array([linalg.block_diag(m, 1) for m in matrices]), _SINGLE_TOLERANCE)
    readings = readings[:, :-1]
    # The permutations are exact, so fitting each matrix to all readings squares its error.
    fitted = np.array([np.linalg.lstsq(readings, readings[generator])[0] for generator in generators])
    if np.allclose(fitted @ fitted.mT, identity, atol=_SINGLE_TOLERANCE):
        fitted = np.array([linalg.polar(matrix)[0] for matrix in fitted])
    return fitted


def _close(maps: Matrix, tolerance: float) -> tuple[Matrix, np.ndarray]:
    """Compose the columns with homogeneous maps until no new reading appears."""
    width = maps.shape[1] - 1
    readings = np.zeros((width + max(width, MAX_EXTRA_READINGS), width + 1))
    readings[:width] = np.eye(width, width + 1)
    # Comparing one generic projection first keeps each look-up at the cost of a vector.
    direction = np.sin(np.arange(1.0, width + 2) ** 2)
    direction /= np.abs(direction).sum()
    keys = readings @ direction
    count, done = width, 0
    generators: list[list[int]] = [[] for _ in maps]
    while done < count:
        frontier, done = readings[done:count], count
        for generator, images in zip(generators, frontier @ maps, strict=True):
            for image, key in zip(images, images @ direction, strict=True):
                near = np.flatnonzero(np.abs(keys[:count] - key) <= tolerance).tolist()
                same = [index for index in near if np.abs(readings[index] - image).max() <= tolerance]
                if not same:
                    if count == len(readings) or np.abs(image).max() > 1 / tolerance:
                        raise _not_finite()
                    readings[count], keys[count] = image, key
                    same, count = [count], count + 1
                generator.append(same[0])
    if any(len(set(generator)) < count for generator in generators):
        raise _not_finite()
    return readings[:count], np.array(generators)


def _not_finite() -> ValueError:
    return ValueError(
        "These generators give no finite group, or one too fine to handle: their products must have at most "
        f"{MAX_EXTRA_READINGS:,} different rows. Check that each is invertible, that angles are whole "
        "fractions of a turn, that entries are computed and not typed to a few digits, and that "
        "reflections share a centre."
    )
