"""Every estimator, on awkward arrays and in awkward company."""

import gc

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel

import torch_invariant as ti
from torch_invariant import groups

X = np.random.default_rng(0).random((30, 6))
Y = np.sin(4 * X).sum(axis=1) + 0.3 * np.random.default_rng(1).standard_normal(30)
ESTIMATORS = {
    "gp": lambda: ti.GPRegressor(groups.Symmetric(3)),
    "soft": lambda: ti.GPRegressor(groups.Symmetric(6), MaternKernel(), soft=True),
    "cg": lambda: ti.GPRegressor(groups.Cyclic(6), solver="cg"),
    "nystrom": lambda: ti.KernelRidge(groups.Cyclic(6), solver=ti.solvers.Nystrom(20)),
    "rotations": lambda: ti.GPRegressor(groups.Rotations(3, 2)),
    "gradients": lambda: ti.GradientRegressor(groups.Cyclic(6)),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_units_layout_and_gradient_modes_change_nothing(name):
    def predictions(x, y):
        return ESTIMATORS[name]().fit(x, y).predict(x[:5, ::-1])

    expected, frozen = predictions(X, Y), np.asfortranarray(X.repeat(2, axis=0))[::2]
    frozen.flags.writeable = False
    found = [predictions(X * 1e-8, Y * 1e8) / 1e8, predictions(X * 1e8, Y * 1e-8) * 1e8, predictions(frozen, Y)]
    if name != "rotations":
        found.append(predictions(X + 1e6, Y + 1e6) - 1e6)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            found.append(predictions(X, Y))
    np.testing.assert_allclose(found, [expected] * len(found), atol=0.01)


def test_joblib_workers_fit_and_return_models():
    models = joblib.Parallel(2)(joblib.delayed(ESTIMATORS[name]().fit)(X, Y) for name in ("gp", "cg"))
    for name, model in zip(("gp", "cg"), models, strict=True):
        np.testing.assert_allclose(model.predict(X), ESTIMATORS[name]().fit(X, Y).predict(X), atol=1e-6)


def test_fits_in_a_row_leave_nothing_behind():
    def live_objects(fits):
        for _ in range(fits):
            ti.GPRegressor(groups.Symmetric(3) * groups.SignFlips([4])).fit(X[:8], Y[:8]).predict(X, return_std=True)
        gc.collect()
        return len(gc.get_objects())

    before = live_objects(3)
    assert live_objects(20) - before < 100


def test_column_labels_are_never_misread():
    group, frame = groups.Symmetric([1, 2]), pd.DataFrame(X, columns=list("abcdef"))
    for estimator in (ti.GPRegressor, ti.GradientRegressor):
        with pytest.raises(ValueError, match="positions or"):
            estimator(group).fit(pd.DataFrame(X, columns=range(1, 7)), Y)
    with pytest.raises(ValueError, match="their order"):
        ti.ntk.Dynamics(ti.ntk.NTKKernel(1), group, frame, Y).flow(frame.iloc[:, ::-1], 1)
    slopes = 4 * np.cos(4 * frame[:5])
    fits = (ti.GradientRegressor(group).fit(frame[:5], Y[:5], given) for given in (slopes, slopes.iloc[:, ::-1]))
    np.testing.assert_array_equal(*(model.predict(frame) for model in fits))


def test_a_fitted_model_keeps_its_own_feature_map():
    features = torch.nn.Linear(6, 2)
    model = ti.GradientRegressor(features=features).fit(X, Y)
    before = model.predict(X)
    torch.nn.init.normal_(features.weight)
    np.testing.assert_array_equal(model.predict(X), before)
    with pytest.raises(ValueError, match="minimum of 2"):
        model.fit(X[:1], Y[:1])


def test_one_lengthscale_for_columns_in_different_units_is_pointed_out():
    x = np.random.default_rng(0).random((60, 5)) * [1e3, 1e3, 1e3, 1e3, 1]
    y, group = x[:, 4] + 0.01 * np.random.default_rng(1).standard_normal(60), groups.Symmetric(4)
    with pytest.warns(UserWarning, match="different units"):
        ti.GPRegressor(group, MaternKernel()).fit(x, y)
    tied = ti.tie_lengthscales(MaternKernel(ard_num_dims=5), group)
    assert ti.GPRegressor(group, tied).fit(x[:40], y[:40]).score(x[40:], y[40:]) > 0.99
