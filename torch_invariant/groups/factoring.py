"""Takes a product of groups apart, into pieces whose averages can be done one after the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import permutations
from operator import mul

import numpy as np

from .action import Table
from .forms import Form, Reorderings, Turns
from .group import Group, Product, as_group
from .sifting import sifted_order

_MAX_SIFTED = 20_000_000  # entries in the tables of one search


@dataclass(frozen=True)
class Split:
    """Averaging over each of ``cores``, and then over ``rest``, is averaging over the whole."""

    cores: tuple[Form, ...]
    rest: tuple[Group, ...]


@lru_cache(256)
def product_of(factors: tuple[Group, ...]) -> Group:
    return reduce(mul, factors) if factors else as_group(None)


@lru_cache(256)
def components(group: Group) -> list[Group]:
    """The finest groups on disjoint columns whose product this is."""
    clusters: list[tuple[Group, ...]] = []
    for factor in group.factors:
        touching = [c for c in clusters if any(set(factor.columns) & set(other.columns) for other in c)]
        clusters = [c for c in clusters if c not in touching] + [(*sum(touching, ()), factor)]
    return [group] if len(clusters) == 1 else [product_of(cluster) for cluster in clusters]


@lru_cache(256)
def splits(group: Group) -> list[Split]:
    """The ways to see a group as a part that has a formula, and a finite rest."""
    factors = group.factors
    if turns := turns_of(group):
        return [Split(turns, tuple(factor for factor in factors if factor.is_finite))]
    cores = [((factor,), factor.form) for factor in factors if factor.form] + list(_signed_permutations(factors))
    rests = [tuple(factor for factor in factors if factor not in core) for core, _ in cores]
    return [
        Split((form,), rest)
        for (core, form), rest in zip(cores, rests, strict=True)
        if not rest or _one_is_normal(product_of(core), product_of(rest))
    ]


def turns_of(group: Group) -> tuple[Turns, ...]:
    """The continuous factors, each once."""
    forms = sorted((f.form for f in group.factors if isinstance(f.form, Turns)), key=lambda form: form.mirrored)
    return tuple({frozenset(map(tuple, form.columns.tolist())): form for form in forms}.values())


def _signed_permutations(factors: Sequence[Group]) -> Iterator[tuple[tuple[Group, ...], Form]]:
    for pair in permutations(factors, 2):
        moves, flips = (factor.form for factor in pair)
        if isinstance(moves, Reorderings) and isinstance(flips, Reorderings) and flips.centres is not None:
            same_blocks = sorted(moves.columns.tolist()) == sorted(flips.columns.tolist())
            if moves.permuted and moves.centres is None and same_blocks and (flips.centres == flips.centres[0]).all():
                yield pair, Reorderings(flips.columns, True, flips.centres)


def _one_is_normal(first: Group, second: Group) -> bool:
    """If so, every element of the product is one of the first times one of the second, each equally often."""
    generators, count = Product(first, second)._action.generators, len(first._action.generators)
    ours, theirs = generators[:count], generators[count:]
    if len(ours) * theirs.size > _MAX_SIFTED or generators.shape[1] ** 2 > _MAX_SIFTED:
        return False
    return _keeps(theirs, ours, first.order) or _keeps(ours, theirs, second.order)


def _keeps(movers: Table, generators: Table, order: int) -> bool:
    conjugates = [mover[generators[:, np.argsort(mover)]] for mover in movers]
    return sifted_order(np.unique(np.concatenate([generators, *conjugates]), axis=0)) == order
