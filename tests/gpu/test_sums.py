"""Triton's kernels against the plain sum. The sizes are small, since the interpreter takes milliseconds for a term."""

import copy

import pytest
import torch
from bases import FUSED_BASES
from gpytorch import kernels as gk
from oracle import (
    BASES,
    FUSED_1,
    FUSED_2,
    GROUPS,
    PROFILES,
    assert_close,
    assert_same_gradients,
    double_sum,
    make_base,
    methods,
    perturbed,
    points,
    residual_sum,
)
from test_fused import check, make

import torch_invariant as ti
from torch_invariant import groups
from torch_invariant.averaging.gpu import launch
from torch_invariant.averaging.tiled import TiledAverage
from torch_invariant.linalg import kernel_operator

BLOCK = launch.BLOCK
C3, SWAP = groups.Cyclic(3), groups.Symmetric(2)
each_base = pytest.mark.parametrize("name", FUSED_BASES)
PARTLY_FUSED = [name for name, (_, found) in BASES.items() if {FUSED_1, FUSED_2} & set(found)] + ["product"]


def plain_sum(base, group, x1, x2):
    """With no compiled loop. GPyTorch computes its own kernels, and torch runs the profiles of ours."""
    if isinstance(base, ti.kernels.base.LeafKernel):
        return base.leaf(x1, None).dense(x1, group.orbit(x2)).mean(0)
    return double_sum(base, group, x1, x2)


@pytest.fixture
def no_stored_matrix(monkeypatch):
    """Even a small matrix is then multiplied without being stored."""
    monkeypatch.setattr(kernel_operator, "_KEPT_ENTRIES", 0)
    monkeypatch.setattr(kernel_operator, "_BLOCK_ENTRIES", 1)


@each_base
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 5e-5)])
def test_every_job_of_every_base(name, dtype, tolerance, launches, no_stored_matrix):
    kernel = ti.InvariantKernel(perturbed(FUSED_BASES[name]()), C3).to(dtype)
    base = copy.deepcopy(kernel.base_kernel).double()
    x, y = ((points(count, 4) * 2 - 1).to(dtype).requires_grad_() for count in (3, 3))

    def compare(found, expected, inputs):
        assert found.dtype == dtype
        assert_close(found, expected, tolerance / 10)
        weights = torch.randn_like(expected)
        ours = torch.autograd.grad((found * weights).sum(), [*inputs, *kernel.parameters()], materialize_grads=True)
        right = torch.autograd.grad((expected * weights).sum(), [*inputs, *base.parameters()], materialize_grads=True)
        for mine, theirs in zip(ours, right, strict=True):
            assert_close(mine, theirs, tolerance)

    def expected(a, b):
        return plain_sum(base, C3, a.double(), b.double())

    compare(kernel(x.detach()).to_dense(), expected(x.detach(), x.detach()), [])
    compare(kernel(x).to_dense(), expected(x, x), [x])
    compare(kernel(x, y).to_dense(), expected(x, y), [x, y])
    compare(kernel(x, y, diag=True), expected(x, y).diagonal(), [x, y])
    with torch.no_grad():
        rows = points(9, 4).to(dtype)
        assert_close(kernel(rows) @ rows[:, 0], expected(rows, rows) @ rows[:, 0].double(), tolerance)
    assert set(launches) == {"matrix", "matrix_gradients", "diagonal", "diagonal_gradients", "product"}


@pytest.mark.parametrize("name", PARTLY_FUSED)
def test_the_bases_of_the_oracle(name, launches):
    group = groups.Symmetric([0, 2])
    kernel = ti.InvariantKernel(make_base(name, group=group), group)
    x, y = points(3, 4).requires_grad_(), points(2, 4).requires_grad_()
    assert_same_gradients(kernel(x, y), double_sum(kernel.base_kernel, group, x, y), [x, y, *kernel.parameters()])
    assert_same_gradients(kernel(x), double_sum(kernel.base_kernel, group, x, x), [x, *kernel.parameters()])
    assert launches


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
def test_the_groups_of_the_oracle(group, launches):
    kernel, x = ti.InvariantKernel(make_base("scaled"), group), points(3, 4).requires_grad_()
    expected = double_sum(kernel.base_kernel, group, x, x)
    assert_same_gradients(kernel(x), expected, [x, *kernel.parameters()])
    expected = double_sum(kernel.base_kernel, group, x, x).diagonal()
    assert_same_gradients(kernel(x, diag=True), expected, [x, *kernel.parameters()])
    assert launches


def test_a_sum_over_one_side_only():
    kernel = ti.ResidualKernel(make_base("ard"), SWAP)
    x, y = points(3, 4).requires_grad_(), points(2, 4).requires_grad_()
    assert_same_gradients(kernel(x, y), residual_sum(kernel.base_kernel, SWAP, x, y), [x, y, *kernel.parameters()])


def test_a_sampled_group():
    group = groups.from_sampler(lambda random: random.random(), lambda shift, x: x * shift, size=2)
    kernel, x = ti.InvariantKernel(make_base("rq"), group), points(3, 2).requires_grad_()
    images = torch.stack(list(group.on(2).generator_images(x)))
    expected = double_sum(kernel.base_kernel, None, images.flatten(0, 1), images.flatten(0, 1))
    assert_same_gradients(kernel(x), expected.view(2, 3, 2, 3).mean((0, 2)), [x, *kernel.parameters()])


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (9, BLOCK + 1), (BLOCK, 0), (BLOCK + 1, 0)])
def test_sizes_at_the_edges_of_tiles(rows, columns):
    x = points(rows, 2)
    check(make("matern32", 2, group=SWAP), x, points(columns, 2) if columns else x)


@pytest.mark.parametrize("programs", [1, 7])
def test_programs_that_take_several_tiles(monkeypatch, programs):
    monkeypatch.setattr(launch, "_PROGRAMS", programs)
    x = points(BLOCK + 9, 2)
    check(make("rq", 2, group=SWAP), x, x)


@pytest.mark.parametrize("ard", [False, True])
def test_terms_cut_into_many_shares_and_launches(monkeypatch, ard):
    monkeypatch.setattr(launch, "_LEAST_TERMS", 1)
    monkeypatch.setattr(launch, "_MAX_TABLE", 2 * 3)
    kernel, x = make("matern52", 3, ard), points(2, 3, 3)
    check(kernel, x, x)


def test_batches_of_parameters_and_of_points():
    kernel = make("rq", 2, group=SWAP, batch_shape=torch.Size([2]))
    check(kernel, points(2, 1, 3, 2), points(2, 2))
    check(make("rbf", 2, group=SWAP), points(3, 2, 2), points(5, 2).repeat(3, 1, 1))


@pytest.mark.parametrize("limits", [{}, {"_PROGRAMS": 2, "_MAX_PARTIAL_SUMS": 1}, {"_LEAST_TERMS": 1, "_MAX_TABLE": 2}])
def test_products_with_a_vector(monkeypatch, limits, launches, no_stored_matrix):
    for name, value in limits.items():
        monkeypatch.setattr(launch, name, value)
    kernel, x, y = make("matern52", 2, group=SWAP), points(2 * BLOCK + 3, 2), points(11, 2)
    with torch.no_grad():
        for a, b in ((x, x), (x, y), (y, x)):
            vector = points(len(b) + 1)[1:] - 0.5
            assert_close(kernel(a, b) @ vector, double_sum(kernel.base_kernel, SWAP, a, b) @ vector)
    assert set(launches) == {"product"}


def test_a_product_keeps_its_gradient(no_stored_matrix):
    kernel, x, vector = make("rbf", 2, group=SWAP), points(9, 2), points(9).requires_grad_()
    expected = double_sum(kernel.base_kernel, SWAP, x, x) @ vector
    assert_same_gradients(kernel(x) @ vector, expected, [vector, *kernel.parameters()])


def test_second_derivatives_take_the_tiles():
    kernel, x = make("rbf", 2, group=SWAP), points(2, 2).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: kernel(x).to_dense(), x)


@pytest.mark.parametrize("profile", ["rbf", "matern12", "matern32", "matern52", "rq"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_relative_accuracy_from_zero_distance_to_underflow(profile, dtype, tolerance):
    base = PROFILES[profile]().to(dtype)
    r = torch.cat([torch.zeros(1), torch.logspace(-12, 12, 500)]).to(dtype)[:, None]
    found = ti.InvariantKernel(base, None)(r[:1], r).to_dense()
    expected = double_sum(copy.deepcopy(base).double(), None, r[:1].double(), r.double())
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=1e6 * torch.finfo(dtype).tiny)


@pytest.mark.parametrize("profile", ["matern12", "matern52"])
def test_nearly_coinciding_points_far_from_the_origin(profile):
    x = points(2, 2) + 100
    check(make(profile, 2, group=SWAP), x, torch.cat([x, x + 1e-4 * points(2, 2), x - 200]))


@pytest.mark.parametrize("name", ["rbf", "matern52", "rq", "polynomial", "relu ntk"])
def test_a_bad_row_spoils_only_its_own_entries(name):
    x = points(3, 2)
    x[2, 1] = torch.nan
    found = ti.InvariantKernel(FUSED_BASES[name]().double(), SWAP)(x).to_dense()
    assert found.isnan().tolist() == [[False, False, True], [False, False, True], [True, True, True]]


def test_zero_equal_parallel_and_opposite_rows_of_a_network():
    base, row = ti.ntk.NTKKernel(2, bias_variance=0.0), points(2)
    x = torch.stack([0 * row, row, row, 3 * row, -row]).requires_grad_()
    values = base(x).to_dense()
    assert_close(values, base.leaf(x, None).dense(x, x))
    assert all(part.isfinite().all() for part in torch.autograd.grad(values.sum(), [x, base.raw_weight_variance]))


def test_a_long_sum_keeps_its_digits_in_single_precision(monkeypatch):
    monkeypatch.setattr(launch, "_PROGRAMS", 1)
    kernel = ti.InvariantKernel(gk.MaternKernel(0.5).initialize(lengthscale=1000.0), groups.Symmetric(6))
    x = points(2, 6).float()
    expected = double_sum(copy.deepcopy(kernel.base_kernel).double(), kernel.group, x.double(), x.double(), left=False)
    assert_close(kernel(x), expected, 1e-6)


def test_a_gram_matrix_may_be_changed_in_place():
    kernel, x = make("matern52", 2, group=SWAP), points(3, 2)
    found, expected = kernel(x).to_dense(), double_sum(kernel.base_kernel, SWAP, x, x)
    found.diagonal().add_(0.1)
    assert_same_gradients(found, expected + 0.1 * torch.eye(3).double(), kernel.parameters())


def test_sums_are_preferred_to_closed_forms_for_longer():
    assert methods(ti.InvariantKernel(gk.RBFKernel(), groups.Symmetric(6)), points(1, 6)) == [FUSED_1]
    assert methods(ti.InvariantKernel(gk.RBFKernel(), groups.Symmetric(9)), points(1, 9)) == ["closed form"]
    assert methods(ti.InvariantKernel(gk.LinearKernel(), groups.Symmetric(6)), points(1, 6)) == ["closed form"]


def test_a_very_deep_network_is_not_compiled(launches):
    base, x = ti.ntk.NTKKernel(40), points(3, 2)
    assert_close(ti.InvariantKernel(base, SWAP)(x), plain_sum(base, SWAP, x, x))
    assert not launches


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")


@needs_a_gpu
@pytest.mark.parametrize("name", ["matern52", "rq", "polynomial", "relu ntk"])
@pytest.mark.parametrize(("group", "count"), [(groups.Symmetric(4), 1500), (groups.Symmetric(6), 70), (SWAP, 3001)])
def test_large_sums_match_the_tiles_and_always_give_the_same_bits(name, group, count):
    kernel = ti.InvariantKernel(perturbed(FUSED_BASES[name]()), group)
    x, weights = points(count, 6).requires_grad_(), points(count, count)

    def results(average):
        values = average.dense(x, x)
        return [values, *torch.autograd.grad((values * weights).sum(), [x, *kernel.parameters()])]

    fused = kernel.expression(x)
    tiled = results(TiledAverage(fused.inner, fused.left, fused.right, True, ""))
    first, *others = (results(kernel.expression(x)) for _ in range(4))
    for found, expected in zip(first, tiled, strict=True):
        assert_close(found, expected, 1e-9)
    assert all(all(map(torch.equal, first, again)) for again in others)
    with torch.no_grad():
        products = [fused.product(x, x, weights[0]) for _ in range(2)]
    assert_close(products[0], tiled[0] @ weights[0])
    assert torch.equal(*products)


@needs_a_gpu
def test_a_matrix_with_more_entries_than_32_bits_can_count():
    if torch.cuda.mem_get_info()[0] < 25e9:
        pytest.skip("needs 25 GB")
    kernel, x = make("rbf", 2, group=SWAP).float(), points(47_000, 2).float()
    x.requires_grad_()
    corner = kernel(x).to_dense()[-5:, -5:]
    expected = kernel(x[-5:]).to_dense()
    assert_same_gradients(corner, expected, [x, *kernel.parameters()], 1e-5)


@needs_a_gpu
def test_memory_does_not_grow_with_the_group():
    def peak(size):
        kernel, x = make("polynomial", 9, group=groups.Symmetric(size)), points(100, 9)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        kernel(x).to_dense().sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(9) < peak(7) + 50e6 < 250e6
