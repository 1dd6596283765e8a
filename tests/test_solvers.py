import tracemalloc
from functools import partial

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as gk
from linear_operator import to_linear_operator
from oracle import OwnGP, assert_close, assert_same_gradients, by_cholesky, double_sum, make_base, points

import torch_invariant as ti
from torch_invariant.groups import Symmetric
from torch_invariant.linalg import choice, cholesky, iterative, kernel_operator, memory
from torch_invariant.models import estimators, nystrom
from torch_invariant.solvers import ConjugateGradients, ConvergenceError, Nystrom

S3 = Symmetric(3)
X, NEW = np.split(np.random.default_rng(0).random((440, 3)), [400])
Y = np.sin(4 * X).sum(axis=1) + 0.1 * np.random.default_rng(1).standard_normal(len(X))
both = pytest.mark.parametrize("estimator", [ti.GPRegressor, ti.KernelRidge])


@pytest.mark.parametrize("name", ["scaled", "mixed-sum", "multitask"])
def test_products_in_blocks(name, monkeypatch):
    monkeypatch.setattr(kernel_operator, "_KEPT_ENTRIES", 0)
    monkeypatch.setattr(kernel_operator, "_BLOCK_ENTRIES", 40)
    base, x = make_base(name), points(13, 4).requires_grad_()
    expected = double_sum(base, S3, x, x)
    vectors = points(len(expected), 2).requires_grad_()
    assert_same_gradients(
        ti.InvariantKernel(base, S3)(x) @ vectors, expected @ vectors, [x, vectors, *base.parameters()]
    )


def test_cholesky_in_panels(monkeypatch):
    monkeypatch.setattr(cholesky, "_AT_ONCE", 10)
    monkeypatch.setattr(cholesky, "_WIDE_PANEL", 8)
    root = points(40, 27)
    assert_close(cholesky.gram_of(root), root.T @ root)
    assert_close(cholesky.Cholesky.of(root.T @ root).factor, torch.linalg.cholesky(root.T @ root))
    factor = cholesky.Cholesky.of(root @ root.T).factor  # singular, so it takes jitter
    assert_close(factor @ factor.T, root @ root.T)


def test_conjugate_gradients_match_cholesky_and_report_their_residual(monkeypatch):
    monkeypatch.setattr(iterative, "_RUN_ENTRIES", 7 * len(X))
    exact, found = (ti.GPRegressor(S3, solver=s).fit(X, Y) for s in ("cholesky", ConjugateGradients(rank=10)))
    (mean, std), (right_mean, right_std) = (model.predict(NEW, return_std=True) for model in (found, exact))
    np.testing.assert_allclose(mean, right_mean, atol=1e-6)
    np.testing.assert_allclose(std, right_std, rtol=1e-3)
    assert (found.solve_result_.method, exact.solve_result_.method) == ("cg", "cholesky")
    assert found.solve_result_.iterations > 5
    assert 0 < found.solve_result_.residual <= 1e-8


@pytest.mark.parametrize("averaging", ["kernel", "predictor", "none"])
@pytest.mark.parametrize("solver", ["cg", Nystrom(len(X))])
def test_ridge_regression_is_the_same_with_every_solver(averaging, solver):
    y = np.column_stack([Y, Y**2, 0 * Y])
    exact, found = (
        ti.KernelRidge(S3, gk.MaternKernel(), 0.01, averaging, solver=s).fit(X, y) for s in ("auto", solver)
    )
    np.testing.assert_allclose(found.predict(NEW), exact.predict(NEW), atol=1e-5)


def test_a_missed_tolerance_raises_and_leaves_the_estimator_as_it_was():
    model = ti.KernelRidge(S3, gk.MaternKernel(), 1e-6).fit(X, Y)
    before = model.predict(NEW)
    for solver in (ConjugateGradients(max_iterations=3, rank=2), ConjugateGradients(1e-17, max_iterations=50)):
        with pytest.raises(ConvergenceError, match=r"residual of .* after"):
            model.set_params(solver=solver).fit(X, -Y)
    np.testing.assert_array_equal(model.predict(NEW), before)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(memory, "_ALWAYS_FITS", 0)
    for module in (memory, iterative):
        monkeypatch.setattr(module, "available_bytes", lambda device: 1e6)


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "wrap", [gk.ScaleKernel, lambda kernel: ti.ExactKernel(gk.LinearKernel() + kernel)], ids=["scaled", "sum"]
)
def test_a_users_own_model_goes_matrix_free_when_memory_is_short(wrap, dtype):
    x, y, new = torch.tensor(X), torch.tensor(Y), torch.tensor(NEW[:6], requires_grad=True)
    kernel = wrap(ti.InvariantKernel(gk.MaternKernel(), S3)).double()
    _, mean, covariance = by_cholesky(lambda a, b: kernel(a, b).to_dense(), x, y, 0.01, new)
    (slope,) = torch.autograd.grad(covariance.diagonal().sum(), new)
    model = OwnGP(x.to(dtype), y.to(dtype), kernel).eval()
    posterior, tolerance = model(new.to(dtype).view(2, 3, 3)), 1e-6 if dtype == torch.float64 else 1e-3
    assert isinstance(model.prediction_strategy.solved()[0], choice.Iteration)
    assert_close(posterior.mean.flatten(), mean, tolerance)
    torch.testing.assert_close(posterior.variance.flatten().double(), covariance.diagonal(), rtol=2e-3, atol=0)
    assert_close(posterior.covariance_matrix[1], covariance[3:, 3:], tolerance)
    assert_close(torch.autograd.grad(posterior.variance.sum(), new)[0], slope, 1e-3)
    with pytest.raises(MemoryError, match="subset"):
        model.log_likelihood()


@both
@pytest.mark.usefixtures("little_memory")
def test_auto_fits_hyperparameters_on_a_subset_and_solves_for_all(estimator):
    model = estimator(S3, fit_points=100).fit(X, Y)
    assert model.solve_result_.method == "cg"
    assert np.std(model.predict(NEW) - np.sin(4 * NEW).sum(axis=1)) < 0.05
    with pytest.raises(MemoryError, match="GB"):
        model.set_params(solver="cholesky").fit(X, Y)


def test_the_sparse_gp_is_titsias_posterior(monkeypatch):
    monkeypatch.setattr(nystrom, "_RUN_ENTRIES", 1000)
    monkeypatch.setattr(estimators, "in_runs", partial(estimators.in_runs, length=7))
    model = ti.GPRegressor(S3, gk.MaternKernel(1.5), solver=Nystrom(15)).fit(X, Y)
    sparse, (x, y, new) = model.model_, map(torch.tensor, (X, Y, NEW))
    mm, mn, ms, ss = (
        double_sum(sparse.base_kernel, S3, *pair)
        for pair in [*((sparse.centers, z) for z in (sparse.centers, x, new)), (new, new)]
    )
    cross = ms.T @ torch.linalg.solve(mm, mn)
    weights = torch.linalg.solve(mn.T @ torch.linalg.solve(mm, mn) + sparse.alpha * torch.eye(len(x)), cross.T)
    variance = (ss - cross @ weights).diagonal()
    mean, std = map(torch.tensor, model.predict(NEW, return_std=True))
    assert_close(mean, (y - sparse.intercept) @ weights + sparse.intercept, 1e-6)
    assert_close(std**2, variance + sparse.alpha, 1e-5)
    with pytest.raises(ValueError, match="no training data"):
        ti.diagnostics.report(model)


def test_no_two_centres_share_an_orbit():
    x = S3.orbit(torch.tensor(X[:20])).flatten(0, 1)
    centers = ti.KernelRidge(S3, gk.MaternKernel(), 0.1, solver=Nystrom(60)).fit(x, x.sum(-1)).model_.centers
    assert len(centers) == len(centers.sort().values.unique(dim=0)) == 20


def test_a_memory_mapped_array_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(nystrom, "_RUN_ENTRIES", 20_000)
    x = np.random.default_rng(0).random((50_000, 20), dtype=np.float32)
    np.save(tmp_path / "x.npy", x)
    model = ti.KernelRidge(S3, gk.RBFKernel(), 0.1, solver=Nystrom(20), fit_points=100)
    expected, mapped = model.fit(x, x[:, 5]).predict(x), np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()
    found = model.fit(mapped, mapped[:, 5]).predict(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
    assert peak < x.nbytes


@both
@pytest.mark.parametrize("solver", ["cg", "nystrom"])
def test_an_interrupt_leaves_the_estimator_as_it_was(estimator, solver, monkeypatch):
    model = estimator(S3, solver=solver).fit(X[:50], Y[:50])
    before = model.predict(NEW)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(iterative if solver == "cg" else nystrom, "gram_of", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:60], -Y[:60])
    np.testing.assert_array_equal(model.predict(NEW), before)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"solver": "lu"}, "one of"),
        (lambda: {"solver": Nystrom(0)}, "centers"),
        (lambda: {"solver": ConjugateGradients(tolerance=0)}, "tolerance"),
        (lambda: {"solver": Nystrom(distributed=True)}, "init_process_group"),
        (lambda: {"fit_points": 0.5}, "fit_points"),
        (lambda: {"device": "abacus"}, "Use 'cpu'"),
    ],
)
def test_bad_settings(options, cause):
    with pytest.raises(ValueError, match=cause):
        ti.GPRegressor(S3, **options()).fit(X, Y)


def test_a_variational_model_has_the_plain_sums_bound_and_gradient():
    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            distribution = gpytorch.variational.CholeskyVariationalDistribution(5, mean_init_std=0)
            super().__init__(gpytorch.variational.VariationalStrategy(self, points(5, 4), distribution))
            self.kernel, self.plain = ti.InvariantKernel(make_base("scaled"), S3), False

        def forward(self, x):
            covariance = double_sum(self.kernel.base_kernel, S3, x, x) if self.plain else self.kernel(x)
            return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], to_linear_operator(covariance))

    model, x = Model().double(), points(20, 4)
    model(x)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.rand_like(parameter)
    objective = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.BernoulliLikelihood().to(x.device), model, 100)
    found = objective(model(x), x[:, 0].round())
    model.plain = True
    assert_same_gradients(found, objective(model(x), x[:, 0].round()), model.parameters(), 1e-7)
