import pickle
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, RBFKernel
from sklearn import kernel_ridge
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

import torch_invariant as ti
from torch_invariant.groups import Cyclic, SignFlips, Symmetric, from_matrices
from torch_invariant.models.ridge import leave_one_out_errors

both = pytest.mark.parametrize("estimator", [ti.GPRegressor, ti.KernelRidge])


def sample(n=40, width=3, noise=0.01, seed=0):
    random = np.random.default_rng(seed)
    X = random.random((n, width))
    return X, np.sin(4 * X).sum(axis=1) + noise * random.standard_normal(n)


def orbit(group, X):
    return group.orbit(torch.tensor(X)).numpy(force=True)


def rbf(lengthscale):
    lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    kernel = RBFKernel(ard_num_dims=lengthscale.numel() if lengthscale.dim() else None).double()
    kernel.lengthscale = lengthscale
    return kernel


@parametrize_with_checks(
    [kind(group) for kind in (ti.GPRegressor, ti.KernelRidge) for group in (None, Symmetric(2))]
    + [ti.KernelRidgeClassifier()]
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@both
def test_the_symmetry_pays(estimator):
    (X, y), (X_new, y_new) = sample(50, 4), sample(300, 4, noise=0, seed=1)
    plain, invariant = (np.std(estimator(group).fit(X, y).predict(X_new) - y_new) for group in (None, Symmetric(4)))
    assert invariant < plain / 3


@both
@pytest.mark.parametrize(
    "group", [Symmetric(3), SignFlips([0, 2], center=0.3), from_matrices([[[-0.5, -(0.75**0.5)], [0.75**0.5, -0.5]]])]
)
def test_predictions_are_invariant_when_columns_have_different_ranges(estimator, group):
    X, y = sample(noise=0.1)
    X = X * [1, 3, 0.5] + [0, 2, -1]
    model = estimator(group).fit(X, y)
    predictions = np.array([model.predict(images) for images in orbit(group, X + 0.05)])
    assert np.ptp(predictions, axis=0).max() < 1e-10


@both
def test_an_ill_conditioned_fit_is_quiet_and_still_invariant(estimator, recwarn):
    X, y = sample(200, 2, noise=0)
    model = estimator(Symmetric(2)).fit(X, y)
    X_new, y_new = sample(50, 2, noise=0, seed=1)
    assert np.std(model.predict(X_new) - y_new) < 1e-3
    np.testing.assert_allclose(model.predict(X_new[:, ::-1]), model.predict(X_new), rtol=0, atol=1e-12)
    assert not recwarn.list


@both
@pytest.mark.parametrize("kernel", [None, RBFKernel()])
@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-8, 1e8), (1e8, 1e-8)])
def test_units_do_not_matter(estimator, kernel, x_unit, y_unit):
    kernel = kernel if estimator is ti.GPRegressor else None
    (X, y), (X_new, _) = sample(noise=0.1), sample(seed=1)
    expected = estimator(Symmetric(3), kernel).fit(X, y)
    model = estimator(Symmetric(3), kernel).fit((X + 1e3) * x_unit, (y + 1e3) * y_unit)
    np.testing.assert_allclose(model.predict((X_new + 1e3) * x_unit) / y_unit - 1e3, expected.predict(X_new), atol=2e-3)
    if estimator is ti.GPRegressor:
        std = model.predict((X_new + 1e3) * x_unit, return_std=True)[1] / y_unit
        np.testing.assert_allclose(std, expected.predict(X_new, return_std=True)[1], rtol=1e-2)


@both
def test_data_as_users_hold_it_gives_the_same_result(estimator):
    X, y = sample(25)
    X, y = (20 * X).round(), (20 * y).round()
    expected = estimator(Symmetric(3)).fit(X, y).predict(X + 1)

    def read_only(array):
        array = array.copy()
        array.flags.writeable = False
        return array

    for convert in (
        np.ndarray.tolist,
        read_only,
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(np.int32),
        lambda a: a.astype(np.float32),
        lambda a: a.astype(">f8"),
        lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
        lambda a: torch.tensor(a, dtype=torch.bfloat16, requires_grad=True),
    ):
        predictions = estimator(Symmetric(3)).fit(convert(X), convert(y)).predict(convert(X + 1))
        assert predictions.dtype == np.float64
        np.testing.assert_array_equal(predictions, expected)


@both
def test_a_group_can_name_a_frames_columns(estimator):
    X, y = sample()
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    named = estimator(Symmetric(["c", "a"])).fit(frame, y)
    np.testing.assert_array_equal(named.predict(frame), estimator(Symmetric([2, 0])).fit(X, y).predict(X))
    with pytest.raises(ValueError, match="same order"):
        named.predict(frame[["b", "a", "c"]])
    with pytest.raises(ValueError, match="'z'"):
        estimator(Symmetric(["a", "z"])).fit(frame, y)
    with pytest.raises(ValueError, match="DataFrame"):
        estimator(Symmetric(["a", "b"])).fit(X, y)


@both
def test_degenerate_data_just_work(estimator):
    X, y = sample()
    np.testing.assert_allclose(estimator(Symmetric(3)).fit(X, np.full(len(X), 0.1)).predict(X + 1), 0.1)
    np.testing.assert_allclose(estimator(Symmetric(3)).fit(X, np.zeros(len(X))).predict(X + 1), 0)
    np.testing.assert_allclose(estimator(Symmetric(3)).fit(X[:1], y[:1]).predict(X), y[0])
    np.testing.assert_allclose(estimator(Symmetric(3)).fit(np.ones_like(X), y).predict(X), y.mean(), atol=1e-3)
    padded = np.column_stack([X, np.full(len(X), 0.1), np.zeros(len(X))])
    assert estimator(Symmetric(3)).fit(padded, y).score(padded, y) > 0.99
    assert estimator(Symmetric(3)).fit(np.vstack([X, X, X[:, ::-1]]), np.tile(y, 3)).score(X, y) > 0.99


@both
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y: (np.where(X > 0.9, np.nan, X), y), "NaN"),
        (lambda X, y: (X, np.where(y > 0.9, np.inf, y)), "infinity"),
        (lambda X, y: (X, [None, *y[1:]]), "NaN"),
        (lambda X, y: (X[:0], y[:0]), "0 sample"),
        (lambda X, y: (X, y[1:]), "inconsistent numbers of samples"),
        (lambda X, y: (X[:, :2], y), "too narrow"),
    ],
)
def test_bad_data_are_refused_and_change_nothing(estimator, spoil, message):
    X, y = sample(15)
    fresh, fitted = estimator(Symmetric(3)), estimator(Symmetric(3)).fit(X, y)
    expected = fitted.predict(X)
    for model in (fresh, fitted):
        with pytest.raises(ValueError, match=message):
            model.fit(*spoil(X, y))
    np.testing.assert_array_equal(fitted.predict(X), expected)
    with pytest.raises(NotFittedError):
        fresh.predict(X)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"averaging": "mean"}, ValueError),
        ({"alpha": -1}, ValueError),
        ({"kernel": "rbf"}, TypeError),
        ({"group": 3}, TypeError),
    ],
)
def test_bad_settings_are_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        ti.KernelRidge(**settings).fit(*sample(5))


@both
def test_copies_predict_alike(estimator):
    X, y = sample()
    model = estimator(Cyclic(3), MaternKernel(1.5)).fit(X, y)
    expected = model.predict(X + 0.1)
    for copied in (deepcopy(model), pickle.loads(pickle.dumps(model)), clone(model).fit(X, y)):
        np.testing.assert_array_equal(copied.predict(X + 0.1), expected)


@both
def test_the_torch_model_is_differentiable(estimator):
    X, y = sample(noise=0.1)
    with torch.inference_mode():
        model = estimator(Symmetric(3)).fit(X, y)
        model.predict(X)
    mean = (lambda x: model.model_(x).mean) if estimator is ti.GPRegressor else model.model_
    assert torch.autograd.gradcheck(mean, torch.tensor(X[:3] + 0.05, requires_grad=True), atol=1e-4)


def test_the_gp_fits_a_copy_of_its_kernel():
    kernel = RBFKernel()
    model = ti.GPRegressor(Symmetric(3), kernel).fit(*sample())
    assert kernel.raw_lengthscale.item() == 0
    assert kernel.dtype == torch.float32
    assert isinstance(model.model_.base_kernel, RBFKernel)
    assert model.model_.base_kernel.raw_lengthscale.item() != 0


def test_the_gp_fits_each_target_by_itself():
    X, y = sample()
    Y = np.column_stack([y, 100 * X.prod(axis=1)])
    mean, std = ti.GPRegressor(Symmetric(3)).fit(X, Y).predict(X + 0.1, return_std=True)
    for column in range(2):
        alone = ti.GPRegressor(Symmetric(3)).fit(X, Y[:, column]).predict(X + 0.1, return_std=True)
        np.testing.assert_allclose((mean[:, column], std[:, column]), alone, rtol=1e-5)


def test_intervals_include_the_noise():
    (X, y), (X_new, y_new) = sample(300, noise=0.2), sample(2000, noise=0.2, seed=1)
    mean, std = ti.GPRegressor(Symmetric(3)).fit(X, y).predict(X_new, return_std=True)
    assert 0.92 < np.mean(abs(mean - y_new) < 1.96 * std) < 0.98


def test_ridge_on_the_invariant_kernel_is_ridge_on_augmented_data():
    (X, y), (X_new, _), group = sample(), sample(seed=1), Symmetric(3)
    ours = ti.KernelRidge(group, rbf(0.5), alpha=0.01, fit_intercept=False).fit(X, y)
    augmented = kernel_ridge.KernelRidge(alpha=0.06, kernel="rbf", gamma=2).fit(
        np.vstack(orbit(group, X)), np.tile(y, 6)
    )
    np.testing.assert_allclose(ours.predict(X_new), augmented.predict(X_new), atol=1e-9)


@pytest.mark.parametrize("lengthscale", [0.5, [0.2, 0.5, 1.5]])
@pytest.mark.parametrize("seed", [0, 1], ids=["training points", "new points"])
def test_the_averaged_predictor_is_the_mean_of_plain_predictions(lengthscale, seed):
    (X, y), (X_new, _), group = sample(), sample(seed=seed), Cyclic(3)
    plain = kernel_ridge.KernelRidge(alpha=0.01, kernel="rbf", gamma=0.5).fit(X / lengthscale, y)
    expected = np.array([plain.predict(images / lengthscale) for images in orbit(group, X_new)])
    for averaging, values in (("none", expected[0]), ("predictor", expected.mean(axis=0))):
        ours = ti.KernelRidge(group, rbf(lengthscale), 0.01, averaging, fit_intercept=False).fit(X, y)
        np.testing.assert_allclose(ours.predict(X_new), values, atol=1e-9)


@pytest.mark.parametrize("kernel", [None, RBFKernel(), LinearKernel()])
def test_ridge_has_an_intercept(kernel):
    assert ti.KernelRidge(None, kernel, alpha=1).fit([[0], [1]], [100, 100]).predict([[0.5]]) == pytest.approx(100)


def test_ridge_interpolates_two_points_of_one_orbit():
    model = ti.KernelRidge(Symmetric(2), RBFKernel(), alpha=0, fit_intercept=False).fit([[0, 1], [1, 0]], [2, 2])
    assert model.predict([[0, 1], [1, 0]]) == pytest.approx(2)


@pytest.mark.parametrize("centre", [False, True])
def test_leave_one_out_is_exact(centre):
    X, y = sample(20, noise=0.3)
    y = y - y.mean() if centre else y
    alphas = [1e-4, 1e-2, 1.0]
    search = GridSearchCV(
        ti.KernelRidge(None, rbf(0.5), fit_intercept=centre), {"alpha": alphas}, cv=20, scoring="neg_mean_squared_error"
    )
    spectrum = torch.linalg.eigh(torch.tensor(rbf_kernel(X, gamma=2)))
    errors = leave_one_out_errors(
        *spectrum, torch.tensor(y)[:, None], torch.tensor(alphas, dtype=torch.float64), centre
    )
    np.testing.assert_allclose(errors, -search.fit(X, y).cv_results_["mean_test_score"], rtol=1e-8)


def test_ridge_chooses_alpha_by_the_noise():
    quiet, noisy = (ti.KernelRidge(Symmetric(3), rbf(0.5)).fit(*sample(100, noise=noise)) for noise in (0.001, 0.5))
    assert quiet.alpha_ < 1e-4
    assert noisy.alpha_ > 1e-2
    assert noisy.kernel_.lengthscale.item() == pytest.approx(0.5)
