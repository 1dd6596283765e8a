"""The compiled loops against the plain sum, at sizes that straddle their lanes, panels and tiles."""

import copy
import math

import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from oracle import (
    FUSED_1,
    FUSED_2,
    PROFILES,
    assert_close,
    assert_same_gradients,
    double_sum,
    methods,
    perturbed,
    points,
    rotation,
)

from torch_invariant import InvariantKernel, groups, tie_lengthscales
from torch_invariant.averaging.distances import NARROW
from torch_invariant.averaging.fused import launch, tables, threads
from torch_invariant.averaging.fused.lanes import lane_count
from torch_invariant.averaging.fused.panels import PANEL

LANES = lane_count(np.float64)
each_profile = pytest.mark.parametrize("profile", PROFILES)
narrow_and_wide = pytest.mark.parametrize("width", [NARROW, NARROW + 1])
single_and_double = pytest.mark.parametrize("ard", [False, True])


def make(profile, width, ard=False, group=groups.Cyclic(3), **options):  # noqa: B008
    base = gk.ScaleKernel(PROFILES[profile](ard_num_dims=width if ard else None, **options))
    kernel = InvariantKernel(perturbed(base), group)
    assert methods(kernel, points(1, width)) == [FUSED_2 if ard and profile != "polynomial" else FUSED_1]
    return kernel


def check(kernel, x1, x2):
    """Each set of wanted gradients takes its own way through the backward pass."""
    gram = x2 is x1
    for first, second in [(False, False), (True, True)] + ([] if gram else [(True, False), (False, True)]):
        a = x1.detach().requires_grad_(first)
        b = a if gram else x2.detach().requires_grad_(second)
        leaves = [leaf for leaf in (a, b, *kernel.parameters()) if leaf.requires_grad]
        assert_same_gradients(kernel(a, b), double_sum(kernel.base_kernel, kernel.group, a, b), leaves)
    rows = min(x1.shape[-2], x2.shape[-2])
    a = x1[..., :rows, :].detach().requires_grad_()
    b = a if gram else x2[..., :rows, :].detach().requires_grad_()
    diagonal = double_sum(kernel.base_kernel, kernel.group, a, b).diagonal(dim1=-2, dim2=-1)
    assert_same_gradients(kernel(a, b, diag=True), diagonal, [a, b, *kernel.parameters()])


@each_profile
@narrow_and_wide
@single_and_double
def test_each_profile(profile, width, ard):
    kernel, x = make(profile, width, ard), points(2 * LANES + 1, width)
    check(kernel, x, x)
    check(kernel, x, points(LANES - 1, width))


@each_profile
@narrow_and_wide
@single_and_double
def test_each_profile_in_single_precision(profile, width, ard):
    single, x = make(profile, width, ard).float(), points(2 * LANES + 3, width).float().requires_grad_()
    base, y = copy.deepcopy(single.base_kernel).double(), x.detach().double().requires_grad_()
    found, expected = single(x).to_dense(), double_sum(base, single.group, y, y)
    assert_close(found, expected, 2e-6)
    ours, theirs = (
        torch.autograd.grad(found.sum(), [x, *single.parameters()]),
        torch.autograd.grad(expected.sum(), [y, *base.parameters()]),
    )
    for mine, right in zip(ours, theirs, strict=True):
        assert_close(mine, right, 2e-5)


@narrow_and_wide
@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (1, 1),
        (1, LANES + 1),
        (PANEL // 3, LANES),
        (PANEL // 3 + 1, 2),
        (65, 63),
        (3, 257),
        (257, 64),
        (256, 0),
        (259, 0),
    ],
)
def test_sizes_at_the_edges_of_lanes_panels_and_tiles(width, rows, columns):
    x = points(rows, width)
    check(make("matern32", width), x, points(columns, width) if columns else x)


@narrow_and_wide
@pytest.mark.parametrize("profile", ["matern52", "rq", "polynomial"])
def test_orbits_longer_than_a_panel(profile, width):
    kernel, x = (
        make(profile, width, group=groups.Symmetric(3) * groups.SignedPermutations([4, 5]) * groups.SignFlips([3])),
        points(3, width),
    )
    check(kernel, x, x)
    check(kernel, x, points(2, width))


@narrow_and_wide
@single_and_double
def test_sums_cut_into_many_jobs_and_tables(monkeypatch, width, ard):
    for name, value in {"_WORTH_THREADS": 0, "_MAX_JOB": 200, "_MAX_TABLE": 5 * width, "_MAX_PENDING": 7}.items():
        monkeypatch.setattr(launch if name == "_MAX_TABLE" else threads, name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    kernel, x = make("matern52", width, ard, groups.Dihedral(4)), points(2, LANES + 3, width)
    check(kernel, x, x)
    check(kernel, x, points(2, 5, width))
    first, second = (torch.autograd.grad(kernel(x).to_dense().sum(), kernel.parameters()) for _ in range(2))
    assert all(map(torch.equal, first, second))


TABLED = {
    "columns": (groups.Symmetric(4), 4, 4, 16),
    "blocks and fixed columns": (groups.Symmetric([[0, 5], [1, 6], [8, 2], [3, 9]]), 11, 5, 17),
    "flips": (groups.SignedPermutations(3), 3, 3, 18),
    "turns": (groups.from_matrices([rotation(5)]) * groups.Symmetric([2, 3, 4]), 5, 4, 14),
}


@pytest.mark.parametrize(("group", "width", "bundles", "cells"), TABLED.values(), ids=TABLED)
@pytest.mark.parametrize(("profile", "ard"), [("matern12", False), ("rq", False), ("matern52", True)])
def test_tables_of_shared_differences(group, width, bundles, cells, profile, ard):
    found = tables.cells_of(group.on(width).elements(0, group.order))
    assert (found.of_elements.shape[1], len(found.starts) - 1) == (bundles, cells)
    kernel, x = make(profile, width, ard, group), points(4 if ard else LANES + 2, width)
    check(kernel, x, x)
    check(kernel, x[:3], points(2, LANES + 1, width)[:, : 5 if ard else None])


def test_a_table_in_many_jobs_and_runs_of_elements(monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_THREADS", 0)
    monkeypatch.setattr(threads, "_MAX_JOB", 3000)
    monkeypatch.setattr(launch, "_MAX_TABLE", 5 * 50)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    kernel, x = make("matern52", 5, group=groups.from_permutations([[1, 0, 2, 3, 4], [1, 2, 3, 4, 0]])), points(35, 5)
    check(kernel, x, x)


def test_lengthscales_that_are_all_tied_act_as_one():
    base = perturbed(tie_lengthscales(gk.MaternKernel(ard_num_dims=4), groups.Symmetric(4)))
    kernel, x = InvariantKernel(base, groups.Symmetric(4)), points(9, 4)
    assert kernel.expression(x).inner.weights.shape == (1, 1)
    check(kernel, x, x)


@narrow_and_wide
def test_a_batch_that_repeats_its_second_input(width):
    check(make("matern52", width), points(3, 2, 2, width), points(5, width).repeat(3, 2, 1, 1))


def test_a_batch_of_lengthscales_keeps_its_derivatives():
    kernel, x = make("rbf", 4, group=groups.Dihedral(4), batch_shape=torch.Size([2])), points(3, 1, 5, 4)
    check(kernel, x, x)


def test_very_wide_inputs():
    kernel, x = make("matern52", 100, group=groups.SquareSymmetries(10)), points(9, 100) / 5
    check(kernel, x, x)


@narrow_and_wide
@pytest.mark.parametrize("profile", ["matern12", "matern52"])
def test_nearly_coinciding_points_far_from_the_origin(profile, width):
    x = points(6, width) + 100
    check(make(profile, width), x, torch.cat([x, x + 1e-4 * points(6, width), x - 200]))


@pytest.mark.parametrize(
    ("profile", "formula"),
    [
        ("rbf", lambda r: torch.exp(-r * r / 2)),
        ("matern12", lambda r: torch.exp(-r)),
        ("matern32", lambda r: (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r)),
        ("matern52", lambda r: (1 + 5**0.5 * r + 5 / 3 * r * r) * torch.exp(-(5**0.5) * r)),
        ("rq", lambda r: (1 + r * r / (2 * math.log(2))) ** -math.log(2)),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_relative_accuracy_from_zero_distance_to_underflow(profile, formula, dtype, tolerance):
    base = PROFILES[profile]().to(dtype)
    base.lengthscale = torch.ones((), dtype=dtype)
    r = torch.cat([torch.zeros(1), torch.logspace(-12, 12, 500)]).to(dtype)
    found = InvariantKernel(base, None)(r[:1], r).to_dense()[0]
    torch.testing.assert_close(found.double(), formula(r.double()), rtol=tolerance, atol=1e6 * torch.finfo(dtype).tiny)


@narrow_and_wide
@pytest.mark.parametrize("profile", ["rbf", "matern12", "matern52", "rq"])
@pytest.mark.parametrize("lengthscale", [1e-6, 1e6])
def test_extreme_lengthscales(profile, width, lengthscale):
    kernel, x = make(profile, width, group=groups.Dihedral(4)), points(5, width)
    kernel.base_kernel.base_kernel.lengthscale = lengthscale
    assert_same_gradients(kernel(x), double_sum(kernel.base_kernel, kernel.group, x, x), kernel.parameters())


def test_a_long_sum_keeps_its_digits_in_single_precision():
    kernel = InvariantKernel(gk.MaternKernel(0.5).initialize(lengthscale=1000.0), groups.Symmetric(7))
    x = points(5, 7).float()
    expected = double_sum(copy.deepcopy(kernel.base_kernel).double(), kernel.group, x.double(), x.double(), left=False)
    assert methods(kernel, x) == [FUSED_1]
    assert_close(kernel(x), expected, 1e-6)
    assert_close(kernel(x, diag=True), expected.diagonal(), 1e-6)


def test_a_small_gram_matrix_may_be_changed_in_place():
    kernel, x = make("matern52", 4), points(6, 4)
    found, expected = kernel(x).to_dense(), double_sum(kernel.base_kernel, kernel.group, x, x)
    found.diagonal().add_(0.1)
    assert_same_gradients(found, expected + 0.1 * torch.eye(6).double(), kernel.parameters())
