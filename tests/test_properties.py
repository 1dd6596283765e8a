"""What holds for any base, group and input, on seeded random draws."""

import random

import pytest
import torch
from oracle import DEFINITE_BASES, GROUPS, assert_close, double_sum, make_base, points, residual_sum

from torch_invariant import InvariantKernel, ResidualKernel, groups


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
