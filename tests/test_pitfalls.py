"""What goes wrong when GPyTorch kernels are wrapped, each with its right value."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from gpytorch import kernels as gk
from oracle import (
    PROFILES,
    OwnGP,
    OwnKernel,
    OwnRadialKernel,
    assert_close,
    assert_same_gradients,
    double_sum,
    make_base,
    perturbed,
    plain,
    points,
)

from torch_invariant import ExactKernel, InvariantKernel, ResidualKernel, groups
from torch_invariant.averaging.fused.launch import FusedSum

SWAP, FLIP = groups.Symmetric(2), groups.SignFlips(1)


def tensor(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def with_lengthscale(kernel, value=1.0):
    kernel.double().lengthscale = torch.tensor(value, dtype=torch.float64)
    return kernel


@pytest.mark.parametrize("n", [800, 801])
@pytest.mark.parametrize("base", [gk.RBFKernel, OwnRadialKernel])
def test_hyperparameter_gradients_do_not_vanish_with_size(n, base):
    kernel, x = InvariantKernel(with_lengthscale(base(), 0.3), SWAP), points(n, 2)
    right, noise = points(n, 1), torch.ones(n, dtype=torch.float64)
    expected = torch.linalg.solve(double_sum(kernel.base_kernel, SWAP, x, x) + noise.diag(), right)
    assert_same_gradients(kernel(x).add_diagonal(noise).solve(right), expected, kernel.parameters())


@pytest.mark.parametrize("name", ["scaled", "own"])
def test_an_operator_keeps_the_parameters_of_a_functional_call(name):
    kernel, other, x = InvariantKernel(make_base(name), SWAP), InvariantKernel(make_base(name), SWAP), points(4, 4)
    operator = torch.func.functional_call(kernel, dict(other.named_parameters()), (x,))
    assert_same_gradients(operator, double_sum(other.base_kernel, SWAP, x, x), other.parameters())


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, gk.ScaleKernel])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stock", [False, True])
def test_the_product_of_large_kernels_is_elementwise(wrap, order, stock):
    ours, other = (with_lengthscale(gk.MaternKernel(1.5), length) for length in (0.05, 0.1))
    parts = [
        wrap(InvariantKernel(ours, SWAP)).double(),
        other if stock else wrap(InvariantKernel(other, SWAP)).double(),
    ]
    x = points(900, 2)
    expected = parts[0](x).to_dense() * parts[1](x).to_dense()
    assert_close(gk.ProductKernel(*parts[::order])(x), expected)
    assert_close(ExactKernel(gk.ProductKernel(*parts[::order]))(x), expected)


def test_untied_lengthscales_give_a_symmetric_kernel():
    kernel = InvariantKernel(with_lengthscale(gk.RBFKernel(ard_num_dims=2), [0.5, 2]), SWAP)
    a, b = tensor([0, 1]), tensor([1, 3])
    assert_close(kernel(a, b), [[0.101758]], 1e-6)
    assert_close(kernel(b, a), [[0.101758]], 1e-6)


def test_indexing_a_batch_leaves_the_group_whole():
    kernel, x = InvariantKernel(perturbed(gk.RBFKernel(batch_shape=torch.Size([2]))), SWAP), points(3, 2)
    assert not list(kernel.buffers(recurse=False))
    assert not isinstance(kernel.group, torch.nn.Module)
    for outer in (kernel, gk.ScaleKernel(kernel, batch_shape=torch.Size([2])).double()):
        assert_close(outer[1](x), outer(x).to_dense()[1])
        assert_close(outer(x)[1], outer(x).to_dense()[1])


@pytest.mark.parametrize("scaled", [False, True])
def test_the_group_acts_before_the_base_selects(scaled):
    def value(group):
        kernel = InvariantKernel(with_lengthscale(gk.RBFKernel(active_dims=[0])), group)
        kernel = gk.ScaleKernel(kernel).double().initialize(outputscale=1.0) if scaled else kernel
        return kernel(tensor([0, 0]), tensor([1, 2]))

    assert_close(value(None), [[0.606531]], 1e-6)
    assert_close(value(groups.SignFlips([1])), [[0.606531]], 1e-6)
    assert_close(value(SWAP), [[(math.exp(-0.5) + math.exp(-2)) / 2]], 1e-6)


class DiagonalIgnoresSecondInput(gk.RBFKernel):
    def forward(self, x1, x2, diag=False, **params):
        return super().forward(x1, x1 if diag else x2, diag=diag, **params)


@pytest.mark.parametrize("base", [gk.RBFKernel, DiagonalIgnoresSecondInput])
def test_the_diagonal_pairs_different_images(base):
    x = tensor([1]).requires_grad_()
    value = InvariantKernel(with_lengthscale(base()), FLIP)(x, diag=True)
    assert_close(value, [0.567668], 1e-6)
    assert_close(torch.autograd.grad(value, x)[0], [[-0.270671]], 1e-6)


@pytest.mark.parametrize("base", [gk.RBFKernel, DiagonalIgnoresSecondInput])
def test_the_diagonal_needs_no_square_matrix(base):
    x = points(200_000, 1)
    with torch.no_grad():
        assert_close(InvariantKernel(with_lengthscale(base()), FLIP)(x, diag=True), (1 + (-2 * x[:, 0] ** 2).exp()) / 2)


@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("name", ["rbf", "matern12", "product", "piecewise", "subclass"])
def test_single_precision_keeps_its_digits_far_from_the_origin(name, width):
    base, group = make_base(name).float(), groups.SignFlips([range(width)])
    base = base.kernels[0] * gk.RBFKernel() if name == "product" else base
    x = torch.rand(20, width) / 2 + 1000
    x = torch.cat([x, -x])
    expected = double_sum(copy.deepcopy(base).double(), group, x.double(), x.double())
    assert_close(InvariantKernel(base, group)(x), expected, 1e-5)
    assert_close(InvariantKernel(base, group)(x, x[:7]), expected[:, :7], 1e-5)


@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
@pytest.mark.parametrize("make", [PROFILES["matern12"], lambda: PROFILES["matern12"]() * gk.RBFKernel()])
def test_a_rough_kernel_is_exact_at_coinciding_points_of_a_cross_block(width, dtype, tolerance, make):
    base, x = make().to(dtype), torch.rand(30, width).to(dtype)
    expected = double_sum(copy.deepcopy(base).double(), SWAP, x.double(), x.double())
    assert_close(InvariantKernel(base, SWAP)(x, x[:20]), expected[:, :20], tolerance)


@pytest.mark.parametrize("width", [1, 9])
@pytest.mark.parametrize(("nu", "curvature"), [(2.5, 5 / 3), (1.5, 3)])
def test_the_mixed_second_derivative_at_zero_distance(width, nu, curvature):
    kernel = InvariantKernel(with_lengthscale(gk.MaternKernel(nu)), FLIP)
    x, y = (torch.full((1, width), 50, dtype=torch.float64, requires_grad=True) for _ in range(2))
    (slope,) = torch.autograd.grad(kernel(x, y).to_dense().sum(), x, create_graph=True)
    # The mirror image is too far away to count, which leaves half.
    assert_close(torch.autograd.grad(slope[0, 0], y)[0][0, 0], curvature / 2)


@pytest.mark.parametrize("base", [gk.RBFKernel, gk.PeriodicKernel])
def test_batch_shapes(base):
    assert InvariantKernel(base(), SWAP)(torch.rand(7, 3, 2), torch.rand(5, 2)).to_dense().shape == (7, 3, 5)
    batched = InvariantKernel(base(batch_shape=torch.Size([2])), SWAP)
    assert batched(torch.rand(7, 1, 3, 2)).to_dense().shape == (7, 2, 3, 3)


def test_several_outputs_for_each_input():
    kernel = InvariantKernel(gk.MultitaskKernel(gk.RBFKernel(), num_tasks=3), SWAP)
    for outer in (kernel, gk.ScaleKernel(kernel)):
        assert outer(torch.rand(4, 2)).to_dense().shape == (12, 12)


class Fussy(OwnRadialKernel):
    def forward(self, x1, x2, **params):
        if (x1 < 0).any():
            raise ArithmeticError("negative input")
        return super().forward(x1, x2, **params)


def batch_of_scales(kernel):
    return gk.ScaleKernel(kernel, batch_shape=torch.Size([2]))


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, gk.ScaleKernel, batch_of_scales, ExactKernel])
@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize(
    ("make", "bad", "message"),
    [
        (lambda: InvariantKernel(gk.RBFKernel(active_dims=[0, 2]), SWAP), torch.ones(3, 2), "active_dims"),
        (lambda: InvariantKernel(gk.RBFKernel(), groups.Symmetric(3), active_dims=[0, 2]), torch.ones(3, 3), "narrow"),
        (lambda: InvariantKernel(Fussy(active_dims=[1]), SWAP, active_dims=[0, 2]), -torch.ones(3, 3), "negative"),
        (
            lambda: InvariantKernel(gk.ScaleKernel(Fussy(active_dims=[1])), SWAP, commutes=True, active_dims=[0, 2]),
            -torch.ones(3, 3),
            "negative",
        ),
    ],
)
def test_a_refused_input_leaves_the_kernel_as_it_was(wrap, diag, make, bad, message):
    kernel = wrap(make())
    before, parameters = copy.deepcopy(kernel.state_dict()), list(kernel.parameters())
    with pytest.raises((ValueError, ArithmeticError), match=message):
        kernel(bad, diag=diag).to_dense()
    torch.testing.assert_close(kernel.state_dict(), before)
    assert all(now is then for now, then in zip(kernel.parameters(), parameters, strict=True))


def test_a_linear_base_predicts():
    x, new = points(10, 2), points(4, 2)
    model = OwnGP(x, x.sum(-1), InvariantKernel(gk.LinearKernel(), SWAP), noise=1e-8).eval()
    assert_close(model(new).mean, new.sum(-1), 1e-6)


@pytest.mark.parametrize("wrap", [lambda kernel: kernel, gk.ScaleKernel])
@pytest.mark.parametrize("shape", [(150_000, 2), (30_000, 5, 2)])
def test_prediction_takes_memory_linear_in_the_test_points(monkeypatch, wrap, shape):
    sizes, values = [], FusedSum.values

    def recorded(self, with_stretch):
        sizes.append(self.x[..., 0].size * self.y.shape[1])
        assert sizes[-1] <= 3_000_000
        return values(self, with_stretch)

    monkeypatch.setattr(FusedSum, "values", recorded)
    model, new = OwnGP(points(30, 2), points(30), wrap(InvariantKernel(gk.RBFKernel(), SWAP))).eval(), points(*shape)
    with torch.no_grad():
        whole, part = model(new), model(new[-3:])
        assert_close(whole.mean[-3:], part.mean)
        assert_close(whole.variance[-3:], part.variance)
    assert sum(sizes) < 3 * 30 * 150_000


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_noise_free_points_in_one_orbit(dtype, tolerance):
    x = torch.eye(2, dtype=dtype)
    model = OwnGP(x, x.new_full((2,), 2), InvariantKernel(gk.RBFKernel(), SWAP), noise=1e-30).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # GPyTorch remarks on predicting at the training inputs
        assert_close(model(x).mean, [2, 2], tolerance)


@pytest.mark.parametrize("name", ["rbf", "matern12", "polynomial", "ard", "periodic", "own"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_residual_has_no_variance_at_fixed_points(name, dtype):
    kernel = ResidualKernel(make_base(name, 3).to(dtype), groups.Symmetric(3))
    x = torch.cat([torch.tensor([0.5]), torch.rand(20)]).to(dtype)[:, None].expand(-1, 3).requires_grad_()
    for variances in (kernel(x, diag=True), kernel(x).to_dense().diagonal()):
        assert (variances >= 0).all()
        assert_close(variances, torch.zeros(21), 200 * torch.finfo(dtype).eps)
        assert torch.autograd.grad(variances.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("name", [*PROFILES, "product", "piecewise", "periodic", "cosine", "mixture"])
@pytest.mark.parametrize("width", [2, 9])
@pytest.mark.parametrize("normalize", [False, True])
def test_gradients_are_finite_at_zero_distance_and_zero_rows(name, width, normalize):
    kernel = InvariantKernel(make_base(name, width), groups.SignedPermutations(2), normalize)
    x = tensor([0], [0], [1], [1], [-1]).repeat(1, width).requires_grad_()
    for values in (kernel(x).to_dense(), kernel(x, x[:3]).to_dense(), kernel(x, diag=True)):
        assert values.isfinite().all()
        assert all(slope.isfinite().all() for slope in torch.autograd.grad(values.sum(), [x, *kernel.parameters()]))


@pytest.mark.parametrize("name", ["tied", "own"])
@pytest.mark.parametrize("wrap", [lambda kernel: kernel, gk.ScaleKernel])
def test_a_model_can_be_copied_after_a_prediction(name, wrap):
    x, y, new = points(8, 4), points(8), points(3, 4)
    model, loaded = (OwnGP(x, y, wrap(InvariantKernel(make_base(name), SWAP))).eval() for _ in range(2))
    expected = model(new)
    loaded(new)
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(other(new).mean, expected.mean)
        assert_close(other(new).variance, expected.variance)


@pytest.mark.parametrize("kind", [InvariantKernel, ResidualKernel])
@pytest.mark.parametrize(
    ("group", "order"),
    [
        (groups.Symmetric(52), r"8\.07e\+67"),
        (groups.from_permutations([[1, 0, *range(2, 52)], [*range(1, 52), 0]]), r"8\.07e\+67"),
        (groups.SignFlips(20_000), r"3\.98e\+6020"),
        (groups.SignedPermutations(784), r"3\.\d\de\+2166"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_huge_group_is_refused_with_its_order_and_the_ways_out(kind, group, order):
    with pytest.raises(ValueError, match=f"order {order}.*subgroup.*already invariant"):
        kind(gk.RBFKernel(), group)(torch.rand(3, len(group.columns))).to_dense()


@pytest.mark.parametrize(
    ("base", "group", "shape"),
    [
        (gk.PolynomialKernel(2), groups.Symmetric(10), (2000, 10)),
        (gk.RBFKernel(ard_num_dims=9), groups.Symmetric(9), (10, 9)),
        (OwnKernel(8), groups.Symmetric(8), (10, 8)),
        (gk.PeriodicKernel(), groups.Translations((100, 100)), (2000, 10_000)),
    ],
)
def test_a_sum_too_long_to_finish_is_refused(base, group, shape):
    with pytest.raises(ValueError, match=f"order {group.order:,}.*limit.*fewer points or a subgroup"):
        InvariantKernel(base, group)(torch.zeros(shape)).to_dense()


def test_an_operator_does_not_follow_later_changes_of_the_kernel():
    for base in (gk.RBFKernel(), OwnRadialKernel()):
        x = points(3, 2)
        expected, operator = plain(with_lengthscale(base), x, x), ExactKernel(base)(x)
        base.lengthscale = 5.0
        assert_close(operator, expected)


@pytest.mark.parametrize("wrap", [ExactKernel, lambda base: InvariantKernel(base, SWAP)])
def test_a_batch_as_long_as_the_diagonal(wrap):
    kernel = wrap(perturbed(gk.SpectralMixtureKernel(2, ard_num_dims=2, batch_shape=torch.Size([3]))))
    x = points(3, 2)
    assert_close(kernel(x, diag=True), kernel(x).to_dense().diagonal(dim1=-2, dim2=-1))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
@pytest.mark.parametrize("group", [SWAP, groups.Symmetric(9)], ids=["sum", "closed form"])
def test_vectorised_jacobians(strategy, group):
    x, y, kernel = points(6, 9), points(6), InvariantKernel(perturbed(gk.RBFKernel()), group)

    def outputs(new):
        likelihood = kernel(new).add_jitter(0.1).inv_quad_logdet(y[:3, None], logdet=True)
        return kernel(new, x).to_dense(), kernel(new, diag=True), torch.stack(likelihood)

    jacobian, new = torch.autograd.functional.jacobian, points(3, 9)
    torch.testing.assert_close(jacobian(outputs, new, vectorize=True, strategy=strategy), jacobian(outputs, new))


def test_a_low_rank_update_keeps_exact_solves():
    x, y, update = points(900, 2), points(900), points(900, 2)
    matrix = InvariantKernel(gk.MaternKernel().double(), SWAP)(x).add_jitter(1e-4).add_low_rank(update)
    assert_close(matrix.to_dense() @ matrix.solve(y), y, 1e-7)


def test_a_variance_that_is_lost_in_rounding_claims_no_certainty():
    x, new = points(60, 2), points(200, 2)
    base = gk.ScaleKernel(InvariantKernel(gk.RBFKernel().initialize(lengthscale=300.0), SWAP)).double()
    y = x.square().sum(-1) + 0.01 * torch.randn(60)
    with warnings.catch_warnings(action="ignore"):
        posterior = OwnGP(x, y, base.initialize(outputscale=1e12), noise=1e-4).eval()(new)
        assert ((posterior.mean - new.square().sum(-1)).abs() < 2 * posterior.stddev).double().mean() > 0.9


def test_autocast_does_not_round_the_images():
    kernel = InvariantKernel(gk.RBFKernel().initialize(lengthscale=0.1), groups.SignFlips(2, center=0.5))
    x = points(20, 2).float()
    with torch.autocast(x.device.type, torch.bfloat16):
        found = kernel(x).to_dense()
    assert torch.equal(found, kernel(x).to_dense())
