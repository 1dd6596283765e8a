import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as gk
from oracle import assert_close, assert_same_gradients, double_sum, make_base, points, residual_sum

import torch_invariant as ti
from torch_invariant import diagnostics, groups

S3 = groups.Symmetric(3)


def data(count, asymmetry, seed=0, skew=False):
    """The asymmetric part has this many times the spread of the noise."""
    random = np.random.default_rng(seed)
    x = random.random((count, 3)) ** (np.array([0.5, 1, 2]) if skew else 1)
    mean = np.sin(4 * x).sum(axis=1) + 0.1 * asymmetry * np.sin(3 * (x[:, 0] - x[:, 1])) / 0.72
    return x, mean + 0.1 * random.standard_normal(count), mean


@pytest.mark.parametrize("name", ["scaled", "tied", "sum", "periodic"])
@pytest.mark.parametrize("weight", [0.0, 0.3, 2.0])
def test_the_soft_kernel(name, weight):
    kernel, x = ti.SoftInvariantKernel(make_base(name), S3, weight=weight), points(5, 4).requires_grad_()
    expected = double_sum(kernel.base_kernel, S3, x, x) + kernel.weight * residual_sum(kernel.base_kernel, S3, x, x)
    assert_same_gradients(kernel(x), expected, [x, *kernel.parameters()])
    assert name == "sum" or len(kernel.explain(x).splitlines()) == 1


def test_the_soft_kernel_needs_a_commuting_base():
    with pytest.raises(ValueError, match="tie_lengthscales"):
        ti.GPRegressor(S3, gk.RBFKernel(ard_num_dims=3), soft=True).fit(*data(20, 0)[:2])


@pytest.mark.parametrize("asymmetry", [0, 0.5, 2, 10, 100])
def test_the_soft_model_is_as_good_as_the_better_of_the_other_two(asymmetry):
    errors, (x_test, _, truth) = np.zeros(3), data(1000, asymmetry, seed=99)
    for seed in range(4):
        models = ti.GPRegressor(S3, soft=True), ti.GPRegressor(S3), ti.GPRegressor()
        errors += [np.std(model.fit(*data(100, asymmetry, seed)[:2]).predict(x_test) - truth) for model in models]
    assert errors[0] < 1.1 * errors[1:].min()


@pytest.mark.parametrize(
    "model", [ti.GPRegressor(S3, gk.MaternKernel(), soft=True), ti.GPRegressor()], ids=["soft", "untied"]
)
def test_the_split_of_a_posterior(model):
    (x, y, _), new = data(30, 3), points(4, 3)
    parts, gp = diagnostics.split_posterior(model.fit(x, y), new, S3), model.model_
    joint, mean = gp(S3.orbit(new).flatten(0, 1)), torch.eye(4).repeat(1, 6).double() / 6
    for part, matrix in zip(parts, (torch.eye(4, 24).double(), mean, torch.eye(4, 24) - mean), strict=True):
        assert_close(part.mean, matrix @ joint.mean, 1e-6)
        assert_close(part.std**2, (matrix @ joint.covariance_matrix @ matrix.T).diagonal(), 1e-7)


def test_the_sparse_soft_model_is_the_exact_one_with_all_centres():
    x, y, _ = data(40, 3)
    exact, sparse = (ti.GPRegressor(S3, gk.MaternKernel(1.5), True, solver=s).fit(x, y) for s in ("auto", "nystrom"))
    np.testing.assert_allclose(sparse.predict(x + 0.1, True), exact.predict(x + 0.1, True), atol=1e-4)


def test_the_test_finds_an_asymmetry_and_raises_few_false_alarms():
    assert all(diagnostics.symmetry_test(*data(200, 1, seed)[:2], S3).pvalue < 0.05 for seed in range(3))
    alarms = [diagnostics.symmetry_test(*data(60, 0, seed, seed % 2)[:2], S3).pvalue < 0.05 for seed in range(40)]
    assert sum(alarms) <= 5


def test_sorted_rows_cannot_tell():
    x = np.sort(data(100, 0)[0])
    with pytest.warns(diagnostics.InconclusiveWarning, match="cannot tell"):
        result = diagnostics.symmetry_test(x, x[:, 0], S3)
    assert (result.pvalue, result.conclusive) == (1, False)
    with_images = np.concatenate([x, x[:20, ::-1]])
    assert diagnostics.symmetry_test(with_images, with_images[:, 0], S3).pvalue < 0.01


@pytest.mark.parametrize("asymmetry", [0, 5])
def test_select_group(asymmetry):
    x, y, _ = data(80, asymmetry)
    candidates = [groups.Symmetric(["a", "b"]), groups.Symmetric(["a", "b", "c"])]
    ranking = diagnostics.select_group(pd.DataFrame(x, columns=list("abc")), y, candidates)
    assert ranking.best == (None if asymmetry else candidates[1])
    assert len(ranking) == 3
    assert "no symmetry" in str(ranking)
