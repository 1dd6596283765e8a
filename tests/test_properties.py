"""What holds for any base, group and input, on seeded random draws."""

import random

import numpy as np
import pytest
import torch
from oracle import (
    DEFINITE_BASES,
    GROUPS,
    PROFILES,
    assert_close,
    assert_same_gradients,
    double_sum,
    make_base,
    points,
    residual_sum,
)

from torch_invariant import InvariantKernel, ResidualKernel, groups
from torch_invariant.averaging import methods


def draw(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    width, rows = choose.choice([4, 5, 8, 13]), choose.randint(1, 24)
    columns = choose.sample(range(width), 3)
    scattered = [kind(columns) for kind in (groups.Symmetric, groups.Cyclic, groups.SignFlips)]
    group = choose.choice([*filter(None, GROUPS.values()), *scattered])
    x = (points(rows, width) - 0.5) * choose.choice([0.1, 1, 3])
    return make_base(DEFINITE_BASES[seed % len(DEFINITE_BASES)], width, group), group, x


each_draw = pytest.mark.parametrize("seed", range(2 * len(DEFINITE_BASES)))


@each_draw
@pytest.mark.parametrize(("kind", "oracle"), [(InvariantKernel, double_sum), (ResidualKernel, residual_sum)])
def test_gram_matrices_are_symmetric_definite_and_the_plain_sum(seed, kind, oracle):
    base, group, x = draw(seed)
    matrix = kind(base, group)(x).to_dense()
    assert torch.equal(matrix, matrix.T)
    assert torch.linalg.eigvalsh(matrix)[0] >= -1e-12 * max(1, matrix.trace())
    assert_close(matrix, oracle(base, group, x, x))


@each_draw
def test_one_kernel_is_invariant_and_the_other_averages_to_zero(seed):
    base, group, x = draw(seed)
    images = group.orbit(x)
    moved = images[torch.randint(group.order, (len(x),)), torch.arange(len(x))]
    for normalize in (False, True):
        kernel = InvariantKernel(base, group, normalize)
        assert_close(kernel(moved, x), kernel(x).to_dense())
    mean = ResidualKernel(base, group)(images.flatten(0, 1), x).to_dense().unflatten(0, (group.order, -1)).mean(0)
    assert_close(mean, torch.zeros_like(mean))


def random_group(choose, width):
    """A product of one or two named or generated groups, which may overlap, with at most 400 elements."""

    def factor():
        size = choose.choice([1, 1, 2])
        count = choose.randint(2, min(5, width // size))
        blocks = np.reshape(choose.sample(range(width), count * size), (count, size))
        order = choose.sample(range(width), width)
        return choose.choice(
            [
                *(kind(blocks) for kind in (groups.Symmetric, groups.Cyclic, groups.Dihedral, groups.SignFlips)),
                groups.SignedPermutations(blocks[:3]),
                groups.Translations((2, width // 2)),
                groups.from_permutations([order]),
                groups.from_matrices([np.eye(width)[order] * choose.choices([1, -1], k=width)]),
            ]
        )

    while True:
        group = factor() * factor() if choose.random() < 0.4 else factor()
        if 1 < group.order <= 400:
            return group


@pytest.mark.parametrize("seed", range(120))
def test_any_method_that_applies_matches_the_plain_sum(seed, monkeypatch):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    width, dtype = choose.choice([4, 6, 9]), choose.choice([torch.float64, torch.float32])
    group, name = random_group(choose, width), choose.choice([*PROFILES, "tied", "sum", "active-split"])
    base, batch = make_base(name, width, group), choose.choice([(), (), (2,), (3, 1)])
    if name == "active-split":  # the oracle's double sum must stay small
        group = groups.Symmetric(choose.sample(range(width), 4))
    x, y = (points(*shape, choose.randint(1, 5), width) - 0.5 for shape in (batch, choose.choice([(), batch])))
    x, y = (rows.to(dtype).double().requires_grad_() for rows in (x, y))
    expected = double_sum(base, group, x, y.expand(*batch, -1, -1), left=name == "active-split")

    # Any offer may win, not only the cheapest.
    monkeypatch.setattr(methods, "_CHEAP", 0)
    monkeypatch.setattr(methods, "_cheapest", choose.choice)
    found = InvariantKernel(base, group)(x.to(dtype), y.to(dtype)).to_dense()
    assert found.dtype == dtype
    assert_same_gradients(found, expected, [x, y, *base.parameters()], 1e-6 if dtype == torch.float64 else 1e-4)
