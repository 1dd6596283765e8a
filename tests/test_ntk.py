import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from oracle import FUSED_1, FUSED_2, assert_close, assert_same_gradients, double_sum, methods, points
from test_examples import needs_data
from torch import nn

import torch_invariant as ti
from torch_invariant import groups, ntk
from torch_invariant.ntk import gradients

ACTIVATIONS = ["relu", "leaky_relu", "abs", "erf", "gelu"]
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
both_kinds = pytest.mark.parametrize("kind", [ntk.NTKKernel, ntk.NNGPKernel])
C3 = groups.Cyclic(3)


def in_torch(kernel, x1, x2):
    return kernel.leaf(x1, None).dense(x1, x2)


def averaged_in_torch(kernel, group, x1, x2):
    return in_torch(kernel, x1, group.orbit(x2)).mean(0)


@needs_data
@pytest.mark.parametrize("number", range(6))
def test_the_reference_values(number):
    reference = json.loads((Path(os.environ["TORCH_INVARIANT_DATA"]) / "ntk_reference.json").read_text())
    case, x = reference["cases"][number], torch.tensor(reference["x"], dtype=torch.float64)
    group = None if case["network"] == "fully connected" else groups.Cyclic(6)
    for kind, name in ((ntk.NTKKernel, "ntk"), (ntk.NNGPKernel, "nngp")):
        base = kind(case["depth"], case["activation"], case["weight_variance"], case["bias_variance"])
        found = ti.InvariantKernel(base, group)(x).to_dense()
        torch.testing.assert_close(found, torch.tensor(case[name], dtype=x.dtype), rtol=0, atol=1e-7)


@each_activation
def test_one_layer_is_its_gaussian_integral(activation):
    kernel, x = ntk.NTKKernel(1, activation, 1.5, 0.2, negative_slope=0.3), points(2, 3) * 2 - 1
    first = 1.5 * x @ x.T / 3 + 0.2
    ticks = torch.linspace(-8, 8, 1601, dtype=torch.float64)
    normal = torch.cartesian_prod(ticks, ticks)
    weights = (-normal.square().sum(-1) / 2).softmax(0)
    inputs = (
        normal @ torch.tensor([[0.8, 0.6], [-0.6, 0.8]]).double() @ torch.linalg.cholesky(first).T
    ).requires_grad_()
    values = kernel.network(3, 1)[1](inputs)
    (slopes,) = torch.autograd.grad(values.sum(), inputs)
    expected = 1.5 * weights @ values.prod(-1) + 0.2 + 1.5 * first[0, 1] * weights @ slopes.prod(-1)
    assert_close(kernel(x).to_dense()[0, 1], expected, 1e-3)


@pytest.mark.parametrize("activation", ["leaky_relu", "erf", "gelu"])
@both_kinds
@pytest.mark.parametrize("width", [4, 9])
def test_the_fused_loops_match_torch(activation, kind, width):
    base = kind(3, activation, negative_slope=0.2)
    kernel, x, y = ti.InvariantKernel(base, C3), (points(35, width) * 4 - 2).requires_grad_(), points(70, width)
    assert methods(kernel, x) == [FUSED_1]
    assert_same_gradients(kernel(x), averaged_in_torch(base, C3, x, x), [x, *base.parameters()])
    assert_same_gradients(kernel(x, y.requires_grad_()), averaged_in_torch(base, C3, x, y), [x, y, *base.parameters()])
    assert_same_gradients(kernel(x.detach()), averaged_in_torch(base, C3, x, x), base.parameters())
    assert_close(kernel(x, diag=True), kernel(x).to_dense().diagonal())


def test_single_precision_batches_and_groups_that_move_the_origin():
    base, x = ntk.NTKKernel(2, batch_shape=torch.Size([2]), active_dims=[0, 2]), points(5, 3)
    base.weight_variance = torch.tensor([1.0, 2.0])
    assert_close(base(x).to_dense()[1], ntk.NTKKernel(2)(x[:, [0, 2]]).to_dense())
    assert base(x.float()).dtype == torch.float32
    assert_close(base(x.float()), base(x).to_dense(), 1e-6)
    group = groups.SignFlips(1, center=0.5)
    kernel = ti.InvariantKernel(gk.ScaleKernel(base).double(), group)
    assert methods(kernel, x) == [FUSED_2]
    assert_same_gradients(
        kernel(x.requires_grad_()), double_sum(kernel.base_kernel, group, x, x), [x, *base.parameters()]
    )


@each_activation
@pytest.mark.parametrize("bias", [0.0, 0.1])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("evaluate", [in_torch, lambda kernel, a, b: kernel(a, b).to_dense()])
def test_zero_equal_parallel_and_opposite_rows(activation, bias, scale, evaluate):
    kernel, row = ntk.NTKKernel(3, activation, bias_variance=bias), points(8) * scale
    x = torch.stack([0 * row, 0 * row, row, row, 3 * row, -row]).requires_grad_()
    values = evaluate(kernel, x, x)
    found = torch.autograd.grad(values.sum(), [x, kernel.raw_weight_variance])
    assert all(part.isfinite().all() for part in (values, *found))
    assert_close(values[2, 3], values[2, 2], 1e-14)
    if activation == "relu" and not bias:
        assert_close(values[2, :5] / row.square().mean(), [0, 0, 8, 8, 24], 1e-13)


def test_second_derivatives():
    kernel = ti.InvariantKernel(ntk.NTKKernel(2), C3)
    assert torch.autograd.gradgradcheck(
        lambda a, b: kernel(a, b).to_dense(), [points(2, 3).requires_grad_() for _ in "ab"]
    )


def test_marginal_likelihood_fits_the_variances_and_keeps_a_zero_bias():
    x = points(40, 3) * 2 - 1
    for bias in (0.1, 0.0):
        model = ti.InvariantGP(x, x.abs().sum(-1) + 0.05 * points(40), C3, ntk.NTKKernel(2, bias_variance=bias))
        assert ti.fit(model).converged
        assert model.base_kernel.bias_variance != bias if bias else model.base_kernel.bias_variance == 0
    assert ti.diagnostics.effective_dimension(model.base_kernel, C3, x).residual > 0


@pytest.mark.parametrize(
    ("arguments", "cause"), [((-1,), "depth"), ((1, "tanh"), "activation"), ((1, "relu", -1), "weight_variance")]
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        ntk.NTKKernel(*arguments)


def jacobian_product(net, x1, x2):
    trainable = [parameter for parameter in net.parameters() if parameter.requires_grad]

    def gradient(row):
        parts = torch.autograd.grad(net(row[None]).sum(), trainable, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    return torch.stack(list(map(gradient, x1))) @ torch.stack(list(map(gradient, x2))).T


class Tangled(nn.Module):
    """One layer is used twice, one weight also outside its layer, one not at all, and one layer is frozen."""

    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.unused, self.frozen = (nn.Linear(6, 6) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        hidden = self.tied(self.twice(self.twice(x).relu_()).tanh())
        return self.frozen(hidden @ self.tied.weight).sum(-1)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).tanh()
        for _ in range(int(x[0, 0] * 4)):
            hidden = self.second(hidden).tanh()
        return hidden.sum(-1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x.unflatten(-1, (3, 2)))[0].sum((1, 2))


class FunctionalDropout(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x))


NETS = {
    "wide": lambda: ntk.NTKKernel(2, "gelu").network(6, 20),
    "symmetrized": lambda: ntk.Symmetrized(ntk.NTKKernel(2, "erf").network(6, 20), C3),
    "no bias": lambda: nn.Linear(6, 1, bias=False),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 6)),
        nn.Conv1d(1, 4, 3),
        nn.BatchNorm1d(4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(16, 1),
    ).eval(),
    "attention": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 2)),
        nn.Linear(2, 4),
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        nn.Flatten(),
        nn.Linear(12, 1),
    ).eval(),
    "tangled": Tangled,
    "branching": Branching,
    "recurrent": Recurrent,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("block_bytes", [1, 1 << 28])
def test_the_empirical_kernel_is_the_product_of_jacobians(name, block_bytes, monkeypatch):
    monkeypatch.setattr(gradients, "_BLOCK_BYTES", block_bytes)
    net, x, y = NETS[name]().double(), points(4, 6), points(3, 6)
    kernel, expected = ntk.EmpiricalNTKKernel(net), jacobian_product(net, x, x)
    assert_close(kernel(x), expected)
    assert_close(kernel(x, diag=True), expected.diagonal())
    with torch.inference_mode():
        assert_close(kernel(x[None].repeat(2, 1, 1), x[:2]).to_dense()[1], expected[:, :2])
    if name != "attention":  # which has no second derivative in torch
        assert_same_gradients(kernel(x.requires_grad_(), y), jacobian_product(net, x, y), [x])


@each_activation
def test_a_wide_network_has_nearly_the_infinite_kernel(activation):
    kernel, x = ntk.NTKKernel(2, activation, 1.3, 0.2, negative_slope=0.3), points(5, 4)
    found = torch.stack([ntk.EmpiricalNTKKernel(kernel.network(4, 1000, seed=seed))(x).to_dense() for seed in range(8)])
    assert_close(found.mean(0), kernel(x).to_dense(), 0.06)


def test_the_tangent_kernel_of_a_symmetrized_network_is_the_averaged_kernel():
    net, group, x = NETS["wide"]().double(), groups.Symmetric(3) * groups.SignFlips([4]), points(5, 6)
    symmetrized = ntk.Symmetrized(net, group)
    assert_close(symmetrized(x), net(group.orbit(x)).mean(0))
    assert_close(symmetrized(x[0]), symmetrized(x[None])[0, 0])
    expected = ti.InvariantKernel(ntk.EmpiricalNTKKernel(net), group)(x).to_dense()
    assert_close(ntk.EmpiricalNTKKernel(symmetrized)(x), expected)


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (nn.Linear(3, 2), "output="),
        (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), "batch norm"),
        (nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), nn.Linear(3, 1)).eval(), "batch norm"),
        (nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.01), nn.Linear(4, 1)), "dropout"),
        (FunctionalDropout(3, 1).eval(), "dropout"),
        (nn.Linear(3, 1).requires_grad_(False), "no trainable"),
    ],
)
def test_networks_that_have_no_kernel_are_refused(net, cause):
    with pytest.raises(ValueError, match=cause):
        ntk.EmpiricalNTKKernel(net)(points(4, 3))


def test_a_fit_leaves_the_network_alone():
    net, x = NETS["convolution"](), points(10, 6)
    before = [parameter.clone() for parameter in net.parameters()]
    assert ti.fit(ti.InvariantGP(x, x.sum(-1), None, ntk.EmpiricalNTKKernel(net))).converged
    torch.testing.assert_close(list(net.parameters()), before, rtol=0, atol=0)
    assert not net.training


@pytest.mark.parametrize("averaging", ["kernel", "predictor", "none"])
def test_dynamics_follow_the_dual_iteration(averaging):
    base, x, y, new = ntk.NTKKernel(2), points(8, 3), points(8, 2), points(4, 3)
    gram = double_sum(base, C3 if averaging == "kernel" else None, x, x)
    cross = double_sum(base, None if averaging == "none" else C3, new, x)
    dynamics, weights, path = ntk.Dynamics(base, C3, x, y, averaging), torch.zeros_like(y), []
    rate = 0.9 * dynamics.max_learning_rate
    for _ in range(30):
        path.append(cross @ weights)
        weights = weights + rate * (y - gram @ weights)
    assert_close(dynamics.descent(new, range(30), rate), torch.stack(path))
    assert_close(dynamics.flow(new, 2.0), cross @ torch.linalg.solve(gram, y - torch.matrix_exp(-2 * gram) @ y))
    assert_close(dynamics.descent(new, 10**9, 2e-9), dynamics.flow(new, 2.0), 1e-7)
    assert_close(dynamics.flow(new, math.inf), cross @ torch.linalg.solve(gram, y))
    with pytest.raises(ValueError, match="diverged"):
        dynamics.descent(new, 10**6, 2 * rate)


def test_dynamics_with_two_points_in_one_orbit():
    dynamics = ntk.Dynamics(ntk.NTKKernel(2), groups.Symmetric(2), [[0, 1], [1, 0], [2, 2]], [1, 3, 0])
    assert_close(dynamics.flow([[0, 1]], math.inf), [2.0])


def test_the_classifier_is_ridge_regression_on_one_hot_targets():
    x, new = points(30, 3), points(20, 3)
    labels = np.array(["low", "mid", "top"])[(x.sum(-1) // 1).long()]
    model = ti.KernelRidgeClassifier(C3, ntk.NTKKernel(2), 0.01).fit(x, labels)
    scores = ti.KernelRidge(C3, ntk.NTKKernel(2), 0.01).fit(x, 1.0 * (labels[:, None] == model.classes_)).predict(new)
    np.testing.assert_allclose(model.decision_function(new), scores)
    assert (model.predict(new.roll(1, -1)) == model.classes_[scores.argmax(1)]).all()


@pytest.mark.parametrize("evaluate", [in_torch, lambda kernel, a, b: kernel(a, b).to_dense()])
def test_a_vanishing_gradient_is_not_swamped_by_rounding_in_single_precision(evaluate):
    kernel, x, y = ntk.NTKKernel(25, weight_variance=0.2, bias_variance=0.5), points(8, 4), points(8, 4)

    def gradient(dtype):
        rows = y.to(dtype).detach().requires_grad_()
        return torch.autograd.grad(evaluate(kernel, x.to(dtype), rows).sum(), rows)[0].double()

    expected = gradient(torch.float64)
    assert (gradient(torch.float32) - expected).abs().max() < 0.01 * expected.abs().max()
