"""The kernels against the plain double sum."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as gk
from oracle import (
    BASES,
    FUSED_1,
    FUSED_2,
    GROUPS,
    TILED_1,
    TILED_2,
    OwnKernel,
    OwnRadialKernel,
    assert_close,
    assert_same_gradients,
    double_sum,
    make_base,
    methods,
    normalized_sum,
    perturbed,
    plain,
    points,
    residual_sum,
)
from torch.fx.experimental import _config as fx_config

from torch_invariant import ExactKernel, InvariantKernel, ResidualKernel, SoftInvariantKernel, groups
from torch_invariant.averaging import tiled
from torch_invariant.averaging.methods import average
from torch_invariant.kernels.describe import describe
from torch_invariant.linalg import kernel_operator

S3 = GROUPS["symmetric"]
KINDS = {
    "invariant": (InvariantKernel, double_sum),
    "residual": (ResidualKernel, residual_sum),
    "normalized": (lambda *both, **options: InvariantKernel(*both, normalize=True, **options), normalized_sum),
    "exact": (
        lambda base, group, **options: ExactKernel(base, **options),
        lambda base, _, *x: double_sum(base, None, *x),
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_base = pytest.mark.parametrize("name", BASES)
each_method = pytest.mark.parametrize("name", ["scaled", "ard", "product", "own-radial", "multitask"])


def build(kind, base, group=S3, **options):
    make, oracle = KINDS[kind]
    return make(base, group, **options), lambda x1, x2: oracle(base, group, x1, x2)


def check(kernel, expected, x1, x2, tolerance=1e-9):
    """Gram and cross matrices and their diagonals, with every gradient."""
    x1, x2 = x1.requires_grad_(), x2.requires_grad_()
    short = x1[..., : x2.shape[-2], :].detach().requires_grad_()
    for a, b in ((x1, x1), (x1, x2)):
        assert_same_gradients(kernel(a, b), expected(a, b), [a, b, *kernel.parameters()], tolerance)
    for a, b in ((x1, x1), (short, x2)):
        diagonal = expected(a, b).diagonal(dim1=-2, dim2=-1)
        assert_same_gradients(kernel(a, b, diag=True), diagonal, [a, b, *kernel.parameters()], tolerance)


@each_base
def test_each_base_gets_the_cheapest_valid_method(name):
    assert methods(InvariantKernel(make_base(name), S3), points(2, 4)) == BASES[name][1]


@each_kind
@each_base
def test_each_base_matches_the_plain_sum(name, kind):
    check(*build(kind, make_base(name)), points(5, 4), points(3, 4))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("name", ["rbf", "polynomial", "periodic", "ard", "tied", "tied-periodic", "active-kept"])
@pytest.mark.parametrize("kind", ["invariant", "residual"])
def test_each_group_matches_the_plain_sum(kind, name, group):
    group = GROUPS[group]
    check(*build(kind, make_base(name, 4, group), group), points(4, 4), points(3, 4))


@pytest.mark.parametrize(
    ("name", "group", "method", "reason"),
    [
        ("rbf", "rotations", FUSED_1, "commutes"),
        ("tied", "rotations", FUSED_1, "commutes"),
        ("rbf", "off-centre", FUSED_1, "commutes"),
        ("ard", "flips", FUSED_1, "commutes"),
        ("ard", "blocks", FUSED_2, "tie_lengthscales"),
        ("rbf", "shear", FUSED_2, "distances"),
        ("linear", "off-centre", FUSED_2, "origin"),
        ("periodic", "signed", TILED_1, "commutes"),
        ("periodic", "rotations", TILED_2, "blends"),
        ("active-kept", "cyclic", FUSED_2, "active_dims"),
        ("own", "flips", TILED_2, "commutes=True"),
    ],
)
def test_the_method_comes_with_its_reason(name, group, method, reason):
    kernel = InvariantKernel(make_base(name, 4, GROUPS[group]), GROUPS[group])
    assert methods(kernel, points(1, 4)) == [method]
    assert reason in kernel.explain(points(1, 4))


@pytest.mark.parametrize("name", ["product", "mixed-product", "mixed-sum", "multitask-ard", "nested"])
@pytest.mark.parametrize(("terms", "width"), [(4, 4), (50, 9), (400, 4)])
def test_small_tiles_give_the_same_sum(monkeypatch, name, terms, width):
    monkeypatch.setattr(tiled, "_CPU_NUMBERS", 16 * terms)
    size = 3 if terms == 4 else 11
    check(
        *build("invariant", make_base(name, width), groups.Cyclic(3)), points(size, width), points(size // 2 + 1, width)
    )


@pytest.mark.parametrize("name", ["rbf", "ard", "mixed-sum", "mixed-product", "multitask-ard"])
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("other_rows", [None, 2, 9])
def test_one_sided_averages(name, left, other_rows):
    base, group, x1 = make_base(name), GROUPS["cyclic"], points(5, 4).requires_grad_()
    x2 = x1 if other_rows is None else points(other_rows, 4).requires_grad_()

    def one_sided():
        return average(describe(base, x1), group.on(4), left=left, right=not left)

    expected = double_sum(base, group, x1, x2, left, not left)
    assert_close(one_sided().diagonal(x1[:2], x2[:2]), expected.diagonal()[: 2 * base.num_outputs_per_input(x1, x1)])
    assert_same_gradients(one_sided().dense(x1, x2), expected, [x1, x2, *base.parameters()])


BATCHED = {
    "fused": lambda shape: gk.ScaleKernel(gk.RQKernel(batch_shape=shape), batch_shape=shape),
    "ard": lambda shape: gk.RBFKernel(ard_num_dims=4, batch_shape=shape),
    "scale-only": lambda shape: gk.ScaleKernel(gk.RBFKernel(), batch_shape=shape),
    "periodic": lambda shape: gk.PeriodicKernel(batch_shape=shape),
    "opaque": lambda shape: gk.PiecewisePolynomialKernel(batch_shape=shape),
    "active": lambda shape: gk.RBFKernel(batch_shape=shape, active_dims=[3, 0, 1]),
    "tree": lambda shape: (
        gk.PolynomialKernel(2, batch_shape=shape) * gk.RBFKernel() + gk.ConstantKernel(batch_shape=shape)
    ),
}


@pytest.mark.parametrize("kind", ["invariant", "residual", "normalized"])
@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize(
    ("own", "first", "second"), [((), (3,), ()), ((), (), (3,)), ((2,), (), ()), ((2,), (3, 1), (2,))], ids=str
)
def test_batches_broadcast(kind, name, own, first, second):
    kernel, expected = build(kind, perturbed(BATCHED[name](torch.Size(own))))

    def broadcast_first(x1, x2):
        batch = torch.broadcast_shapes(own, x1.shape[:-2], x2.shape[:-2])
        return expected(x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1))

    check(kernel, broadcast_first, points(*first, 4, 4), points(*second, 3, 4))


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("active_dims", [None, [4, 2, 1, 0]])
def test_indexing_and_expanding_a_batch_of_kernels(name, active_dims):
    kernel, x = InvariantKernel(perturbed(BATCHED[name](torch.Size([2]))), S3, active_dims=active_dims), points(3, 5)
    x = x if active_dims else x[:, :4]
    matrices = kernel(x).to_dense()
    assert_close(kernel[1](x), matrices[1])
    assert_close(kernel[:1](x), matrices[:1])
    assert_close(kernel.expand_batch(torch.Size([3, 2]))(x), matrices.expand(3, 2, 3, 3))
    assert_close(kernel[0].expand_batch(4)(x), matrices[0].expand(4, 3, 3))
    assert_close(kernel(x), matrices)


def test_a_batch_shape_of_the_wrapper_alone():
    kernel, x = InvariantKernel(make_base("rbf"), S3, batch_shape=torch.Size([2])), points(3, 4)
    expected = double_sum(kernel.base_kernel, S3, x, x)
    assert_close(kernel(x), expected.expand(2, 3, 3))
    assert_close(kernel[1](x), expected)
    assert_close(kernel.expand_batch(3, 2)(x), expected.expand(3, 2, 3, 3))


@each_base
def test_single_precision(name):
    base, x = make_base(name).float(), points(6, 4).float()
    exact, double = copy.deepcopy(base).double(), x.double().requires_grad_()
    found, expected = InvariantKernel(base, S3)(x.requires_grad_()).to_dense(), double_sum(exact, S3, double, double)
    assert found.dtype == InvariantKernel(base, S3)(x, diag=True).dtype == torch.float32
    assert_close(found, expected, 1e-5)
    ours = torch.autograd.grad(found.sum(), [x, *base.parameters()], materialize_grads=True)
    theirs = torch.autograd.grad(expected.sum(), [double, *exact.parameters()], materialize_grads=True)
    for mine, right in zip(ours, theirs, strict=True):
        assert_close(mine, right, 1e-4)


@each_kind
@pytest.mark.parametrize("name", ["rbf", "tied", "ard", "polynomial", "mixed-product", "own"])
@pytest.mark.parametrize("gram", [True, False])
def test_second_derivatives(monkeypatch, kind, name, gram):
    monkeypatch.setattr(tiled, "_CPU_NUMBERS", 640)
    kernel, expected = build(kind, make_base(name), groups.Cyclic(3))
    x1 = points(4, 4).requires_grad_()
    x2, weights = x1 if gram else points(4, 4).requires_grad_(), points(4, 4)
    leaves = [x1, x2, *kernel.parameters()]

    def slopes(matrix):
        gradients = torch.autograd.grad((matrix.square() * weights).sum(), leaves, create_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    assert_same_gradients(slopes(kernel(x1, x2).to_dense()), slopes(expected(x1, x2)), leaves, 1e-8)


@pytest.mark.parametrize("kind", ["invariant", "residual", "normalized"])
def test_a_true_claim_to_commute_gets_the_single_sum(kind):
    for base in (OwnRadialKernel(), OwnRadialKernel() + gk.RBFKernel()):
        kernel, expected = build(kind, perturbed(base), commutes=True)
        assert methods(kernel, points(1, 4)) == [TILED_1]
        check(kernel, expected, points(5, 4), points(3, 4))


@pytest.mark.parametrize("kind", [InvariantKernel, ResidualKernel])
@pytest.mark.parametrize("base", [OwnKernel(3), OwnRadialKernel(ard_num_dims=3), gk.RBFKernel(ard_num_dims=3)])
@pytest.mark.parametrize("x", [torch.linspace(0, 1, 12).reshape(4, 3), torch.zeros(1, 3)])
def test_a_false_claim_to_commute_is_refused(kind, base, x):
    with pytest.raises(ValueError, match="commutes=True is false"):
        kind(base, S3, commutes=True)(x)


@each_kind
@pytest.mark.parametrize("name", ["scaled", "ard", "product", "own-radial"])
def test_function_transforms(kind, name):
    kernel, expected = build(kind, make_base(name))
    x, y = points(3, 4), points(2, 4)
    jacobian = torch.autograd.functional.jacobian(lambda x: expected(x, y), x)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(transform(lambda x: kernel(x, y).to_dense())(x), jacobian)
    assert_close(torch.func.vmap(lambda row: kernel(row[None], y).to_dense()[0])(x), expected(x, y))

    def total(parameters):
        return torch.func.functional_call(kernel, parameters, (x,)).to_dense().sum()

    found = torch.func.grad(total)({name: value.detach() for name, value in kernel.named_parameters()})
    for mine, right in zip(found.values(), torch.autograd.grad(expected(x, x).sum(), kernel.parameters()), strict=True):
        assert_close(mine, right)


def test_function_transforms_on_wide_inputs():
    kernel, expected = build("invariant", make_base("rbf", 9))
    x, y = points(2, 3, 9), points(2, 9)
    assert_close(torch.func.vmap(lambda x: kernel(x, y).to_dense())(x), expected(x, y))
    hessian = torch.autograd.functional.hessian(lambda y: expected(y, y).sum(), y)
    assert_close(torch.func.hessian(lambda y: kernel(y).to_dense().sum())(y), hessian)


@each_method
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluating_without_gradients_does_not_spoil_later_ones(name, mode):
    kernel, expected = build("residual", make_base(name), groups.SignedPermutations(2))
    x = points(4, 4)
    operator = kernel(x)
    with mode():
        for found in (operator.to_dense(), kernel(x.clone()).to_dense()):
            assert not found.requires_grad
            assert_close(found, expected(x, x))
    assert_same_gradients(operator, expected(x, x), kernel.parameters())


@each_base
def test_copies_give_the_same_matrix(name):
    kernel, x = InvariantKernel(make_base(name), S3), points(3, 4)
    expected = kernel(x).to_dense()
    loaded = InvariantKernel(make_base(name), S3)
    loaded.load_state_dict(kernel.state_dict())
    for other in (loaded, copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert_close(other(x), expected, 0)


@each_kind
@each_method
@pytest.mark.parametrize("width", [4, 9])
def test_empty_inputs(kind, name, width):
    kernel, _ = build(kind, make_base(name, width))
    none, x, size = points(0, width), points(3, width), 6 if name == "multitask" else 3
    assert kernel(none).to_dense().shape == (0, 0)
    assert kernel(none, x).to_dense().shape == (0, size)
    assert kernel(x, none).to_dense().shape == (size, 0)
    assert kernel(none, diag=True).shape == (0,)
    assert kernel(points(0, 3, width)).to_dense().shape == (0, size, size)


def test_empty_inputs_with_a_claim_to_commute():
    assert InvariantKernel(OwnRadialKernel(), S3, commutes=True)(points(0, 4)).to_dense().shape == (0, 0)


@each_method
def test_strided_integer_and_mixed_inputs(name):
    kernel, expected = build("invariant", make_base(name))
    strided, whole = points(8, 10).T[::2, ::2], torch.randint(3, (3, 4))
    assert_close(kernel(strided), expected(strided, strided))
    assert_close(kernel(whole, strided), expected(whole.double(), strided))
    assert_close(kernel(whole.float(), strided.numpy(force=True)), expected(whole.double(), strided))


@pytest.mark.parametrize("kind", [InvariantKernel, ResidualKernel, SoftInvariantKernel])
def test_inputs_that_are_no_tensors(kind):
    kernel, x = kind(make_base("rbf"), S3), points(5, 4)
    array, whole = x.numpy(force=True), (9 * x).long()
    read_only = np.broadcast_to(array, array.shape)
    for given in (x.tolist(), array[:, ::-1].copy()[:, ::-1], read_only, pd.DataFrame(array, dtype="Float64")):
        assert torch.equal(kernel(given).to_dense(), kernel(x).to_dense())
    for given in (whole, whole.tolist(), whole.numpy(force=True)):
        assert torch.equal(kernel(given).to_dense(), kernel(whole.double()).to_dense())


def test_integers_for_a_kernel_that_holds_two_precisions():
    kernel, whole = SoftInvariantKernel(gk.RBFKernel(), S3), torch.randint(3, (3, 4))
    assert torch.equal(kernel(whole).to_dense(), kernel(whole.double()).to_dense())


def test_a_base_that_draws_its_buffers_on_first_use_keeps_its_precision():
    base, x = gk.RFFKernel(4), torch.rand(5, 4)
    found = InvariantKernel(base, S3)(x).to_dense()
    assert base.randn_weights.dtype == torch.float32
    assert_close(found, double_sum(base, S3, x, x), 1e-5)


@each_method
@pytest.mark.parametrize("batch", [(), (2,), (3, 1)])
def test_a_batch_of_scales_around_the_kernel(name, batch):
    kernel, expected = build("invariant", make_base(name))
    scaled, x = perturbed(gk.ScaleKernel(kernel, batch_shape=torch.Size([2]))), points(*batch, 3, 4)
    assert_same_gradients(scaled(x), scaled.outputscale[:, None, None] * expected(x, x), scaled.parameters())


def test_a_vector_is_one_column():
    kernel, expected = build("invariant", make_base("rbf"), groups.SignFlips(1))
    x = points(5)
    assert_close(kernel(x), expected(x[:, None], x[:, None]))


def test_the_wrapper_selects_before_the_group_acts():
    kernel, expected = build("invariant", make_base("ard"), active_dims=[5, 0, 2, 3])
    x, scale = points(4, 6), torch.nn.functional.softplus(torch.zeros((), dtype=torch.float64))
    matrix = expected(x[:, [5, 0, 2, 3]], x[:, [5, 0, 2, 3]])
    assert_close(kernel(x), matrix)
    for outer in (gk.ScaleKernel(kernel).double(), ExactKernel(gk.ScaleKernel(kernel)).double()):
        assert_close(outer(x), scale * matrix)
        assert_close(outer(x, diag=True), scale * matrix.diagonal())


@each_kind
@pytest.mark.parametrize("name", ["scaled", "ard", "tied", "product", "own"])
@pytest.mark.parametrize("width", [4, 9])
@fx_config.patch(meta_nonzero_assume_all_nonzero=True)
def test_no_tensor_strays_onto_the_cpu(kind, name, width):
    kernel, _ = build(kind, make_base(name, width), GROUPS["product"])
    x = points(5, width).to("meta").requires_grad_()
    for values in (kernel.to("meta")(x).to_dense(), kernel(x, diag=True)):
        assert values.is_meta
        assert all(gradient.is_meta for gradient in torch.autograd.grad(values.sum(), [x, *kernel.parameters()]))


@each_method
def test_products_with_vectors_go_block_by_block(monkeypatch, name):
    monkeypatch.setattr(kernel_operator, "_BLOCK_ENTRIES", 16)
    monkeypatch.setattr(kernel_operator, "_KEPT_ENTRIES", 16)
    kernel, expected = build("invariant", make_base(name))
    x1, x2 = points(7, 4).requires_grad_(), points(5, 4).requires_grad_()
    for other, shape in ((x1, (-1,)), (x2, (2, -1, 1))):
        right = points(kernel(x1, other).shape[-1] * abs(shape[0])).reshape(shape).requires_grad_()
        leaves = [x1, other, right, *kernel.parameters()]
        assert_same_gradients(kernel(x1, other) @ right, expected(x1, other) @ right, leaves)


@each_method
def test_indexing_an_operator(name):
    kernel, expected = build("invariant", make_base(name))
    x, rows = points(2, 5, 4), torch.tensor([3, 0, 3])
    operator, matrix = kernel(x), expected(x, x)
    whole, some = slice(None), slice(1, 4)
    for index in [1, (whole, some, some), (0, 2), (..., 1), (1, rows, whole), (whole, rows, rows.flip(0)), (0, -1, -2)]:
        assert_close(operator[index], matrix[index])


@pytest.mark.parametrize("name", ["rbf", "matern12", "rq", "linear", "product"])
def test_nan_stays_in_its_row_and_column(name):
    kernel, x = InvariantKernel(make_base(name), S3), points(4, 9)
    expected = kernel(x[1:]).to_dense()
    x[0, 0] = torch.nan
    matrix = kernel(x).to_dense()
    assert matrix[0].isnan().all()
    assert_close(matrix[1:, 1:], expected)


def test_no_group_is_the_base_itself():
    base, x = make_base("mixed-sum"), points(4, 4)
    assert_close(InvariantKernel(base, None)(x), plain(base, x, x))
    assert_close(ResidualKernel(base, None)(x), torch.zeros(4, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: InvariantKernel(gk.RBFKernel, S3), TypeError, "kernel instance"),
        (lambda: InvariantKernel(gk.RBFKernel(), [[1, 0]]), TypeError, "torch_invariant.groups"),
        (lambda: InvariantKernel(gk.RBFKernel(), S3, ard_num_dims=3), TypeError, "base kernel"),
        (lambda: InvariantKernel(gk.RBFKernel(), S3)(points(4, 2)), ValueError, "at least 3"),
        (lambda: InvariantKernel(gk.RBFKernel(), S3)(points(4, 3), points(4, 4)), ValueError, "equally wide"),
        (lambda: InvariantKernel(gk.RBFKernel(ard_num_dims=4), S3)(points(4, 3)), ValueError, "ard_num_dims=4"),
        (lambda: InvariantKernel(gk.RBFKernel(active_dims=[3]), S3)(points(4, 3)), ValueError, "active_dims"),
        (lambda: InvariantKernel(gk.RBFKernel(), S3)(points(4, 3), last_dim_is_batch=True), ValueError, "whole rows"),
        (lambda: InvariantKernel(gk.RBFKernel(), S3)(points(4, 3), points(1, 3), diag=True), RuntimeError, "square"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
