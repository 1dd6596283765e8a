"""The order of a large permutation group, in milliseconds where SymPy's proof takes seconds to hours."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Permutation = NDArray[np.int64]

_PASSES = 64  # an unfinished chain lets a random element pass with probability 1/2 at most
_MIN_POOL = 10


def sifted_order(generators: Permutation) -> int:
    """The randomised Schreier-Sims method. Never too large, and too small with a chance near 2⁻⁶⁴."""
    identity = np.arange(generators.shape[1])
    # Each level has a point, elements that fix all earlier points, and a way back from each image of its point.
    levels: list[tuple[int, list[Permutation], dict[int, Permutation]]] = []
    elements, passes = random_elements(generators, np.random.default_rng(0)), 0
    while passes < _PASSES:
        element = next(elements)
        for point, movers, back in levels:  # noqa: B007
            if element[point] not in back:
                break
            element = back[element[point]][element]
        else:
            if (element == identity).all():
                passes += 1
                continue
            point = int((element != identity).argmax())
            movers, back = [], {point: identity}
            levels.append((point, movers, back))
        passes = 0
        movers.append(element)
        reached, inverses = list(back), [np.argsort(mover) for mover in movers]
        for image in reached:  # grows as it goes
            for mover, inverse in zip(movers, inverses, strict=True):
                if mover[image] not in back:
                    back[mover[image]] = back[image][inverse]
                    reached.append(mover[image])
    return math.prod(len(back) for _, _, back in levels)


def random_elements(generators: Permutation, random: np.random.Generator) -> Iterator[Permutation]:
    """A walk by product replacement."""
    pool = list(generators) * math.ceil(_MIN_POOL / len(generators))
    element, count = pool[0], len(pool)
    while True:
        for index, (step, used) in enumerate(random.integers([1, 0], [count, 2], (count, 2)).tolist()):
            pool[index] = pool[index][pool[(index + step) % count]]
            element = element[pool[index]] if used else element
        yield element
