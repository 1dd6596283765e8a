"""Diagnostics on data and models as users hold them. The mathematics is in test_theory.py."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch import kernels as gk
from matplotlib.figure import Figure
from oracle import OwnGP, OwnRadialKernel, assert_close, double_sum, perturbed, plain, points

import torch_invariant as ti
from torch_invariant import diagnostics, groups
from torch_invariant.diagnostics import dimension

S3 = groups.Symmetric(3)
RBF = gk.RBFKernel().double().initialize(lengthscale=0.4).requires_grad_(False)
X = diagnostics.sample_cube(60, 3)
Y = torch.sin(4 * X).sum(-1) + 0.1 * diagnostics.sample_gaussian(60, 1, seed=1)[:, 0]
SORTED = X.sort().values

NEEDING_EQ_1 = {
    "spectrum": diagnostics.spectrum,
    "effective_dimension": diagnostics.effective_dimension,
    "j_kernels": diagnostics.j_kernels,
    "degrees": lambda *given: diagnostics.effective_degrees_of_freedom(*given, alpha=0.1),
    "gap_bound": lambda *given: diagnostics.gap_bound(*given, n=20, alpha=0.1, noise_variance=1),
    "target_term": lambda *given: diagnostics.target_term(*given, Y, n=20, alpha=0.1),
    "predict_gap": lambda *given: diagnostics.predict_gap(*given, Y, alpha=0.1),
}


@pytest.mark.parametrize("call", NEEDING_EQ_1.values(), ids=NEEDING_EQ_1)
def test_untied_lengthscales_are_refused_even_while_equal(call):
    with pytest.raises(ValueError, match="tie_lengthscales"):
        call(gk.RBFKernel(ard_num_dims=3), S3, X)


def numbers_in(result):
    """Of any result of those calls."""
    if isinstance(result, diagnostics.Gap):
        return result.value
    if isinstance(result.total, diagnostics.Eigensystem):
        return [part.eigenvalues[:5].tolist() for part in result]
    if isinstance(result.total, gk.Kernel):
        return [part(X[:3]).to_dense().tolist() for part in result]
    return list(result)


@pytest.mark.parametrize("call", NEEDING_EQ_1.values(), ids=NEEDING_EQ_1)
def test_any_kernel_that_commutes_gives_the_figures_of_its_plain_twin(call):
    tied = ti.tie_lengthscales(gk.RBFKernel(ard_num_dims=3).double(), S3).initialize(lengthscale=0.4)
    own = OwnRadialKernel().double().initialize(lengthscale=0.5)
    cauchy = gk.RQKernel().double().initialize(lengthscale=0.5 / 2**0.5, alpha=1.0)
    for kernel, twin in ((tied, RBF), (own, cauchy)):
        np.testing.assert_allclose(numbers_in(call(kernel, S3, X)), numbers_in(call(twin, S3, X)), rtol=1e-5)


@pytest.mark.parametrize("call", NEEDING_EQ_1.values(), ids=NEEDING_EQ_1)
@pytest.mark.parametrize(("x", "cause"), [(X * torch.nan, "NaN"), (X[:, :2], "too narrow"), (X[:0], "rows")])
def test_bad_samples_are_refused(call, x, cause):
    with pytest.raises(ValueError, match=cause):
        call(RBF, S3, x)


def test_lists_and_frames_give_the_same():
    expected = diagnostics.effective_dimension(RBF, S3, X)
    assert diagnostics.effective_dimension(RBF, S3, X.tolist()) == expected
    frame = pd.DataFrame(X.numpy(force=True), columns=list("abc"))
    assert diagnostics.effective_dimension(RBF, groups.Symmetric(list("abc")), frame) == expected


def test_blocks_do_not_change_the_estimate(monkeypatch):
    expected = diagnostics.effective_dimension(RBF, S3, X)
    monkeypatch.setattr(dimension, "_SIDE", 17)
    found = diagnostics.effective_dimension(RBF, S3, X)
    assert [*found, *found.standard_error] == pytest.approx([*expected, *expected.standard_error])


def test_a_sorted_sample_gives_the_effective_dimension_of_its_images():
    x = diagnostics.sample_cube(1000, 3)
    expected, found = (diagnostics.effective_dimension(RBF, S3, rows) for rows in (x, x.sort().values))
    assert found.residual == pytest.approx(expected.residual, abs=3 * found.standard_error.residual)
    assert diagnostics.spectrum(RBF, S3, x.sort().values).residual.effective_dimension == pytest.approx(
        expected.residual, rel=0.1
    )


def test_landmarks_give_the_leading_eigenpairs():
    x = diagnostics.sample_cube(600, 3)
    whole, reduced = (diagnostics.spectrum(RBF, S3, x, landmarks=count).invariant for count in (600, 100))
    assert_close(reduced.eigenvalues[:10], whole.eigenvalues[:10], 1e-6)
    assert_close(reduced.eigenfunctions(X, 3).abs(), whole.eigenfunctions(X, 3).abs(), 1e-4)


def test_degrees_of_freedom_are_the_trace_of_the_smoother():
    gram = double_sum(RBF, S3, X, X)
    expected = torch.linalg.solve(gram + 0.1 * torch.eye(60).double(), gram).trace()
    assert diagnostics.effective_degrees_of_freedom(RBF, S3, X, alpha=0.1).invariant == pytest.approx(expected)


def test_sorted_rows_get_the_measured_gap():
    with pytest.warns(diagnostics.NotInvariantWarning, match="sorted"):
        gap = diagnostics.predict_gap(RBF, S3, SORTED, Y, alpha=0.01)
    model = ti.KernelRidge(S3, RBF, 0.01, "none", fit_intercept=False).fit(SORTED, Y)
    assert gap.kind == "measured"
    assert gap.value == pytest.approx(diagnostics.measure_gap(model, points(500, 3)).value, rel=0.3)
    with pytest.warns(diagnostics.NotInvariantWarning, match="Measured on 20"):
        diagnostics.gap_bound(RBF, S3, SORTED, n=20, alpha=0.01, noise_variance=0.01)


def test_the_bound_says_where_its_supremum_comes_from():
    settings = {"n": 20, "alpha": 0.1, "noise_variance": 1}
    assert not diagnostics.gap_bound(RBF, S3, X, **settings).note
    assert "from the sample" in diagnostics.gap_bound(gk.LinearKernel(), S3, X, **settings).note
    with pytest.raises(ValueError, match="supremum"):
        diagnostics.gap_bound(RBF, S3, X, **settings, max_variance=0.5)


MODELS = {
    "gp": lambda: ti.GPRegressor(S3).fit(X, Y),
    "plain gp": lambda: ti.GPRegressor().fit(X, Y),
    "ridge": lambda: ti.KernelRidge(S3).fit(X, Y),
    "untied ridge": lambda: ti.KernelRidge(S3, perturbed(gk.RBFKernel(ard_num_dims=3)), 0.01).fit(X, Y),
    "plain untied ridge": lambda: ti.KernelRidge(None, perturbed(gk.RBFKernel(ard_num_dims=3)), 0.01).fit(X, Y),
    "own gp": lambda: OwnGP(X, Y, gk.ScaleKernel(ti.InvariantKernel(gk.RBFKernel(), S3))).eval(),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_split_is_of_the_function_that_the_model_predicts(make):
    model, x = make(), points(5, 3)
    parts = diagnostics.split(model, S3)
    assert_close(parts.total(x), model.predict(x) if hasattr(model, "predict") else model(x).mean, 1e-7)
    assert_close(parts.invariant(x), parts.total(S3.orbit(x)).mean(0), 1e-7)


def test_the_expected_gap_takes_any_kernel():
    kernel, sample = perturbed(gk.RBFKernel(ard_num_dims=3)), points(20, 3)
    orbits = S3.orbit(sample)
    values = plain(kernel, orbits, X) @ torch.linalg.solve(plain(kernel, X, X) + 0.1 * torch.eye(60).double(), Y)
    gap = diagnostics.expected_gap(kernel, S3, X, Y, alpha=0.1, noise_variance=0, sample=sample)
    assert gap.value == pytest.approx((values - values.mean(0)).square().mean().item())


def test_a_true_symmetry_is_worth_more_data_and_a_false_one_less():
    true, false = (diagnostics.report(ti.KernelRidge(S3, RBF, 0.01).fit(X, y)) for y in (Y, X[:, 0]))
    assert 1 < true.worth.low < true.worth.value < true.worth.high
    assert true.gap_bound.value < true.measured_gap.value
    assert "The symmetry is worth" in str(true)
    assert false.worth.high < 1
    assert "contradict" in str(false)
    assert "contradict" not in str(true)


def test_the_report_leaves_out_what_does_not_apply():
    on_sorted = diagnostics.report(ti.KernelRidge(S3, RBF, 0.01).fit(SORTED, Y))
    untied = diagnostics.report(MODELS["untied ridge"]())
    assert on_sorted.predicted_gap is on_sorted.gap_bound is untied.effective_dimension is None
    assert "sorted" in str(on_sorted)
    assert "tie_lengthscales" in str(untied)


def test_column_names_stay_text():
    names = ["<script>", "$a_$", "c&"]
    model = ti.KernelRidge(groups.Symmetric(names), RBF, 0.01).fit(pd.DataFrame(X.numpy(force=True), columns=names), Y)
    page = diagnostics.report(model)._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    figure = Figure()
    assert ti.plots.split(model, figure.subplots(), columns=[1]).get_xlabel() == "$a_$"
    assert ti.plots.split(model, figure.subplots(), columns=["$a_$"]).get_xlabel() == "$a_$"
    figure.draw_without_rendering()  # would fail on it as a formula


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        (lambda: ti.KernelRidge(None, RBF, 0.1).fit(X, Y), ValueError, "group="),
        (lambda: ti.KernelRidge(S3, RBF, 0.1).fit(X[:5], Y[:5]), ValueError, "at least 10"),
        (lambda: ti.KernelRidge(S3, RBF, 0.1).fit(X, X), ValueError, "target="),
        (lambda: ti.GPRegressor(S3), ValueError, "not fitted"),
        (lambda: OwnGP(X, Y, ti.InvariantKernel(gk.RBFKernel(), S3, normalize=True)), ValueError, "normalised"),
        (lambda: RBF, TypeError, "Expected a fitted"),
    ],
)
def test_models_that_cannot_be_read_are_refused(model, error, cause):
    with pytest.raises(error, match=cause):
        diagnostics.symmetry_worth(model())


def test_plots_draw_the_numbers_on_the_given_axes():
    axes, x = Figure().subplots(6), X[:, :1] - 0.3
    spectrum = diagnostics.spectrum(RBF, S3, X)
    assert ti.plots.spectra(spectrum, axes[0]) is axes[0]
    assert_close(spectrum.residual.eigenvalues, axes[0].lines[2].get_ydata())
    curves = diagnostics.learning_curves(ti.KernelRidge(S3, RBF, 0.01).fit(X, Y))
    assert len(ti.plots.learning_curves(curves, axes[1]).lines) == 5
    gp = ti.GPRegressor(groups.SignFlips(1)).fit(x, Y)
    ticks, mean = ti.plots.posterior(gp, axes[2]).lines[0].get_data()
    np.testing.assert_allclose(mean, gp.predict(ticks[:, None]))
    assert len(ti.plots.split(MODELS["plain gp"](), axes[3:], group=S3, columns=[0, 1])) == 3
    with pytest.raises(ValueError, match="columns="):
        ti.plots.posterior(MODELS["gp"]())


class WithTrend(OwnGP):
    def forward(self, x):
        prior = super().forward(x)
        return type(prior)(prior.mean + 100 * x[..., 0], prior.lazy_covariance_matrix)


def botorch_model(**transforms):
    kernel = gk.ScaleKernel(ti.InvariantKernel(gk.RBFKernel(), S3))
    return SingleTaskGP(X, Y[:, None], covar_module=kernel, **transforms).eval()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: WithTrend(X, Y, ti.InvariantKernel(gk.RBFKernel(), S3)), "trend"),
        (lambda: botorch_model(input_transform=Normalize(3), outcome_transform=None), "transforms its inputs"),
        (botorch_model, "or its targets"),
    ],
)
def test_a_model_that_is_more_than_its_parts_is_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        diagnostics.split(make())


def test_a_botorch_model_with_no_transform_is_read():
    model = botorch_model(outcome_transform=None)
    assert_close(diagnostics.split(model).total(X + 0.1), model.posterior(X + 0.1).mean[:, 0], 1e-8)
