"""One check of the axioms for every group, and what groups refuse."""

import copy
import itertools
import math
import pickle
import random

import numpy as np
import pytest
import torch
from oracle import GROUPS, assert_close, points, rotation
from scipy.spatial.transform import Rotation
from sympy.combinatorics import Permutation, PermutationGroup

from torch_invariant.groups import (
    Cyclic,
    Dihedral,
    SignedPermutations,
    SignFlips,
    SquareSymmetries,
    Symmetric,
    Translations,
    from_matrices,
    from_permutations,
    listing,
)
from torch_invariant.groups.group import as_group

WIDTH = 9
MIRROR = [[1, 0], [0, -1]]
SKEW = np.array([[2.0, 0.7], [0.1, 0.6]])
SKEWED_ROTATION = SKEW @ rotation(6) @ np.linalg.inv(SKEW)
ICOSAHEDRAL = Rotation.create_group("I").as_matrix()

ORDERS = [
    (as_group(None), 1),
    *((Symmetric(n), math.factorial(n)) for n in (1, 2, 4)),
    *((Cyclic(n), n) for n in (1, 2, 6)),
    *zip(map(Dihedral, range(1, 6)), (1, 2, 6, 8, 10), strict=True),
    (Symmetric([[1, 5], [8, 0], [3, 7]]), 6),
    (Cyclic([7, 2, 4]), 3),
    (Dihedral([[0, 1], [2, 3], [4, 5], [6, 7]]), 8),
    (SignFlips(3), 8),
    (SignFlips([[0, 1, 2]]), 2),
    (SignFlips([4, 1], center=0.5), 4),
    (SignFlips([[0, 3], [2, 1]], center=[1, 2, 3, -4]), 4),
    (SignedPermutations(1), 2),
    (SignedPermutations(3), 48),
    (SignedPermutations([[0, 4], [2, 1]]), 8),
    *zip(map(SquareSymmetries, (1, 2, 3)), (1, 8, 8), strict=True),
    (Translations(5), 5),
    (Translations((2, 4)), 8),
    (Translations((2, 1, 3)), 6),
    (from_permutations([[0]]), 1),
    (from_permutations([[0, 1, 2]]), 1),
    (from_permutations(np.array([[1, 2, 0, 3], [0, 2, 3, 1]])), 12),
    (from_permutations(torch.tensor([[1, 0, 2, 3, 4], [1, 2, 3, 4, 0], [1, 0, 2, 3, 4]])), 120),
    (from_matrices([np.eye(2)]), 1),
    (from_matrices([[[-1]]]), 2),
    (from_matrices([rotation(7), MIRROR]), 14),
    (from_matrices(torch.tensor([rotation(7), MIRROR], dtype=torch.float32)), 14),
    (from_matrices(np.float32([rotation(60)])), 60),
    (from_matrices([[[0, -1], [1, -1]]]), 3),
    (from_matrices([[[0, 2], [0.5, 0]]]), 2),
    (from_matrices([SKEWED_ROTATION]), 6),
    (from_matrices(np.float32([SKEWED_ROTATION])), 6),
    (from_matrices(ICOSAHEDRAL), 60),
    (from_matrices(np.float32(ICOSAHEDRAL)), 60),
    (Symmetric(3) * Cyclic([4, 5, 6]), 18),
    (SignFlips([5], center=2) * SignedPermutations(2), 16),
    (from_matrices([rotation(3)]) * SignFlips([2]) * Symmetric([3, 4]), 12),
    (Cyclic(4) * as_group(None), 4),
    (as_group(None) * SignFlips(1), 2),
    (Cyclic(4) * Cyclic(4), 4),
    (Symmetric([0, 1]) * Symmetric([1, 2]), 6),
    (Symmetric(3) * SignFlips([[0, 1, 2]]), 12),
    (Symmetric(3) * SignFlips([0]), 48),
    (Symmetric(2) * SignFlips(2, center=0.5), 8),
    (from_matrices([rotation(3)]) * SignFlips([1]), 6),
    (Translations((3, 3)) * SquareSymmetries(3), 72),
]
each_group = pytest.mark.parametrize("group", [group for group, _ in ORDERS], ids=lambda group: repr(group)[:40])


def as_set(rows):
    return {tuple(row) for row in rows.tolist()}


@pytest.mark.parametrize(("group", "order"), ORDERS, ids=lambda value: repr(value)[:40])
def test_axioms(group, order):
    x = points(WIDTH)
    images = group.orbit(x)
    assert group.order == len(images) == order
    assert torch.equal(images[0], x)
    fixed = [column for column in range(WIDTH) if column not in group.columns]
    assert (images[:, fixed] == x[fixed]).all()
    # Each row of the multiplication table holds each element once: distinct, closed, and with inverses.
    matches = (group.orbit(images)[:, :, None] - images).abs().amax(-1) < 1e-12
    assert (matches.sum(1) == 1).all()
    assert (matches.sum(2) == 1).all()


@each_group
def test_facts_about_a_group_agree_with_its_elements(group):
    on, x = group.on(WIDTH), points(2, 3, WIDTH)
    assert_close(on.mean_image(x), group.orbit(x).mean(0))
    offsets = group.orbit(torch.zeros(1, WIDTH, dtype=torch.float64))
    matrices = group.orbit(torch.eye(WIDTH, dtype=torch.float64)) - offsets
    assert on.fixes_origin == (not offsets.any())
    assert on.is_isometry == torch.allclose(matrices @ matrices.mT, torch.eye(WIDTH, dtype=torch.float64))
    mixed = matrices.abs().sum(0) > 1e-9
    assert (on.column_orbits[:, None] == on.column_orbits).tolist() == (mixed | mixed.T).tolist()


@each_group
def test_groups_are_immutable_values(group):
    x = points(WIDTH)
    for other in (pickle.loads(pickle.dumps(group)), copy.deepcopy(group), type(group)(*group.arguments)):
        assert other == group
        assert hash(other) == hash(group)
        assert torch.equal(other.orbit(x), group.orbit(x))
    assert group != Cyclic(9)
    with pytest.raises(AttributeError, match="immutable"):
        group.order = 3
    with pytest.raises(AttributeError, match="immutable"):
        del group.columns


def test_a_group_does_not_change_with_the_list_that_made_it():
    columns = [0, 1]
    group = Symmetric(columns)
    columns.append(2)
    assert group == Symmetric(2) == Symmetric(np.int64(2)) == Symmetric(range(2)) == Symmetric(torch.arange(2))


@pytest.mark.parametrize(
    ("group", "images"),
    [
        (Symmetric(4), itertools.permutations([1, 2, 3, 4])),
        (Symmetric([[0, 3], [1, 2]]), [(1, 2, 3, 4), (2, 1, 4, 3)]),
        (Cyclic([0, 1, 3]), [(1, 2, 3, 4), (2, 4, 3, 1), (4, 1, 3, 2)]),
        (Dihedral(4), [np.roll([1, 2, 3, 4], shift)[::way] for shift in range(4) for way in (1, -1)]),
        (SignFlips([3, 0], center=[5, 0]), [(a, 2, 3, d) for a in (1, -1) for d in (4, 6)]),
        (SignFlips([[0, 1]]), [(1, 2, 3, 4), (-1, -2, 3, 4)]),
        (SignedPermutations(2), [(a, b, 3, 4) for a in (1, -1, 2, -2) for b in (1, -1, 2, -2) if abs(a) != abs(b)]),
        (SquareSymmetries(2), [np.rot90(m, k).ravel() for m in ([[1, 2], [3, 4]], [[1, 3], [2, 4]]) for k in range(4)]),
        (Translations((2, 2)), [(1, 2, 3, 4), (2, 1, 4, 3), (3, 4, 1, 2), (4, 3, 2, 1)]),
        (from_permutations([[1, 2, 0]]), [(1, 2, 3, 4), (2, 3, 1, 4), (3, 1, 2, 4)]),
        (from_matrices([[[1, 1], [0, -1]]]), [(1, 2, 3, 4), (3, -2, 3, 4)]),
    ],
)
def test_the_elements_are_the_documented_ones(group, images):
    assert as_set(group.orbit(torch.tensor([1, 2, 3, 4]))) == as_set(np.array(list(images)))


def test_elements_come_a_slice_at_a_time(monkeypatch):
    expected = (Symmetric(4) * SignFlips([4])).on(6).elements(0, 48)
    monkeypatch.setattr(listing, "_KEPT_ENTRIES", 0)
    on = (Symmetric(4) * SignFlips([4])).on(6)
    assert np.array_equal(np.concatenate([on.elements(start, start + 7) for start in range(0, 48, 7)]), expected)


@pytest.mark.parametrize("group", list(GROUPS.values())[1:], ids=list(GROUPS)[1:])
def test_images_keep_their_precision_and_gradient(group):
    assert group.orbit(points(2, 4).float()).dtype == torch.float32
    assert torch.autograd.gradcheck(group.orbit, points(2, 4).requires_grad_())


def swap_and_turn(sites, block=1):
    swap, turn = [1, 0, *range(2, sites)], [*range(1, sites), 0]
    return [[site * block + k for site in order for k in range(block)] for order in (swap, turn)]


@pytest.mark.parametrize(
    ("make", "order"),
    [
        (lambda: Symmetric(52), math.factorial(52)),
        (lambda: SignFlips(10_000), 2**10_000),
        (lambda: SignedPermutations(784), 2**784 * math.factorial(784)),
        (lambda: Translations((300, 300)), 90_000),
        (lambda: from_permutations(swap_and_turn(52)), math.factorial(52)),
        (lambda: from_permutations(swap_and_turn(52, block=3)), math.factorial(52)),
        (lambda: Cyclic(51) * Cyclic(3), math.factorial(51) // 2),
        (lambda: Symmetric(52) * SignFlips([0]), 2**52 * math.factorial(52)),
        (lambda: SignFlips(40) * SignFlips(41), 2**41),
    ],
    ids=itertools.count(),
)
def test_huge_orders_are_found_without_listing(make, order):
    state = random.getstate()
    assert make().order == order
    assert random.getstate() == state


def test_orders_of_random_generators_agree_with_sympy():
    generator = np.random.default_rng(0)
    for _ in range(40):
        rows = np.tile(np.arange(20), (generator.integers(1, 7), 1))
        for row in rows:
            moved = generator.choice(20, generator.integers(2, 10), replace=False)
            row[moved] = generator.permutation(moved)
        assert from_permutations(rows).order == PermutationGroup([Permutation(row) for row in rows.tolist()]).order()


def test_names_resolve_to_positions():
    named = Symmetric(["c", "a"]) * SignFlips(["b", 3], center=[1, 2])
    assert named.order == 8
    assert named.resolve(np.array(["a", "b", "c", "d"], dtype=object)) == Symmetric([2, 0]) * SignFlips([1, 3], [1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda bad=bad: Symmetric(bad), "positive count") for bad in (0, -2, 2.5, True, [], None, "ab")),
        (lambda: Symmetric([0, 1, 0]), "named 2 times"),
        (lambda: Cyclic([0, -1]), "position from 0"),
        (lambda: Cyclic([0.0, 1.0]), "position from 0"),
        (lambda: Symmetric([[0, 1], [2]]), "equally long"),
        (lambda: Symmetric([[]]), "not empty"),
        *((lambda bad=bad: SignFlips(3, bad), "center") for bad in ([1, 2], math.nan, None, "a", [[1], [2, 3]])),
        (lambda: SquareSymmetries(0), "side"),
        (lambda: Translations((3, 0)), "shape"),
        *((lambda bad=bad: from_permutations(bad), "list of permutations") for bad in ([], [1, 0], [[]], 3)),
        *(
            (lambda bad=bad: from_permutations(bad), "not a permutation")
            for bad in ([[0, 0]], [[1, 2]], [[1, 0], [0, 2, 1]], [[1.0, 0.0]], [["a", 0]])
        ),
        *(
            (lambda bad=bad: from_matrices(bad), "square matrices")
            for bad in ([], MIRROR, [[[1, 0]]], [MIRROR, [[1]]], [[[1j]]], [[[math.inf]]])
        ),
        *(
            (lambda bad=bad: from_matrices([bad]), "no finite group")
            for bad in (
                [[2]],
                [[0.5]],
                [[0]],
                [[1, 1], [0, 1]],
                [[1, 0], [1, 0]],
                rotation(math.e),
                np.round(rotation(7), 3),
            )
        ),
        (lambda: from_matrices(np.float32([rotation(math.e)])), "no finite group"),
        (lambda: SignFlips(1) * SignFlips(1, center=1), "no finite group"),
        (lambda: Symmetric([0, 4]).orbit(points(4)), "at least 5"),
        (lambda: Symmetric(["a", "b"]).orbit(points(4)), "no names"),
        (lambda: Symmetric(["a", "b"]).resolve(["a", "c"]), "'b'"),
        (lambda: Symmetric(["a", "b"]).resolve(["a", "b", "a"]), "exactly once"),
        (lambda: Symmetric(52).orbit(points(52)), r"order 8\.07e\+67"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("kind", [Symmetric, Cyclic, Dihedral, SignedPermutations])
def test_blocks_without_their_outer_brackets_are_refused(kind):
    with pytest.raises(TypeError, match=r"\(\[\[0, 1\], \[2, 3\]\]\)"):
        kind([0, 1], [2, 3])


def test_images_of_lists_and_arrays():
    group, x = SignFlips(2), np.array([[1.0, 2.0]])[:, ::-1]
    assert group.orbit(x).tolist() == group.orbit(x.tolist()).tolist() == group.orbit(torch.tensor(x.copy())).tolist()
    assert group.random_images(x).abs().tolist() == x.tolist()
