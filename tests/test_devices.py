"""Everything gives the CPU's numbers on each other device that is present, and on a stand-in that always is."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from elsewhere import elsewhere, without_float64
from gpytorch import kernels as gk
from oracle import make_base, points

import torch_invariant as ti
from torch_invariant import diagnostics, groups

DEVICES = {"stand-in": elsewhere} | ({"cuda": lambda: nullcontext("cuda")} if torch.cuda.is_available() else {})
S3 = groups.Symmetric(3)
X = np.random.default_rng(0).random((24, 4))
Y = np.sin(4 * X).sum(axis=1) + 0.1 * np.cos(100 * X[:, 0])


@pytest.fixture(params=DEVICES)
def check(request):
    def compare(compute, tolerance=1e-8):
        expected = compute("cpu")
        with DEVICES[request.param]() as device:
            found = [value.cpu() if isinstance(value, torch.Tensor) else value for value in compute(device)]
        torch.testing.assert_close(found, list(expected), rtol=tolerance, atol=tolerance)

    return compare


KERNELS = {
    **{name: (lambda name=name: make_base(name), S3, 4) for name in ("scaled", "tied", "ard", "mixed-sum", "periodic")},
    "wide": (gk.MaternKernel, groups.SignFlips(2, center=0.5), 9),
    "permanent": (gk.RBFKernel, groups.SignedPermutations(6) * groups.Cyclic([6, 7]), 9),
    "flips": (gk.RQKernel, groups.SignFlips(20), 20),
    "fft": (gk.MaternKernel, groups.Translations((12, 12)), 144),
    "vector": (gk.RBFKernel, groups.Rotations(4), 5),
    "plane": (gk.RBFKernel, groups.Orthogonal(2, 2), 4),
    "space": (gk.RBFKernel, groups.Orthogonal(3, 3), 9),
    "quadrature": (lambda: gk.PolynomialKernel(2), groups.Rotations(2, 2) * groups.Rotations(3, columns=[4, 5, 6]), 7),
    "linear": (gk.LinearKernel, groups.Rotations(2) * groups.Symmetric(range(2, 9)), 9),
    "set": (lambda: gk.RBFKernel(active_dims=[0]), groups.Symmetric(20), 20),
    "sampled": (gk.RBFKernel, groups.from_sampler(lambda random: random.random(), lambda g, x: (x + g) % 1, 3), 2),
    "ntk": (lambda: ti.ntk.NTKKernel(2), S3, 4),
    "any nu": (lambda: ti.GeneralMaternKernel(2), S3, 4),
}


@pytest.mark.parametrize(("base", "group", "width"), KERNELS.values(), ids=KERNELS)
def test_kernels(check, base, group, width):
    kernel, rows = ti.InvariantKernel(base().double(), group, normalize=True), points(4, width) / width**0.5

    def compute(device):
        x = rows.to(device).requires_grad_()
        values = kernel.to(device)(x, x[:3] + 0.1).to_dense()
        return values, *torch.autograd.grad(values.sum(), [x, *kernel.parameters()]), group.random_images(x)

    check(compute)


def test_many_pairs_of_shapes_in_space(check):
    kernel, rows = ti.InvariantKernel(gk.RBFKernel().double(), groups.Rotations(3, 3)), points(200, 9)
    check(lambda device: [kernel.to(device)(rows.to(device)).to_dense()])


def test_the_likelihood_and_its_derivatives(check):
    def compute(device):
        x, y = (torch.from_numpy(data).to(device) for data in (X, Y))
        model = ti.InvariantGP(x, y, S3)
        parameters = list(model.parameters())
        loss = -model.likelihood(model(x)).log_prob(y)
        first, again = (torch.autograd.grad(loss, parameters, retain_graph=True) for _ in range(2))
        noise = model.likelihood.noise_covar.raw_noise
        (slope,) = torch.autograd.grad(-model.likelihood(model(x)).log_prob(y), noise, create_graph=True)
        return loss, *first, *again, *torch.autograd.grad(slope, noise)

    check(compute)


@pytest.mark.parametrize("solver", ["cholesky", "cg", "nystrom"])
def test_estimators(check, solver):
    def compute(device):
        gp = ti.GPRegressor(S3, gk.RBFKernel(), solver=solver, device=device).fit(X, Y)
        ridge = ti.KernelRidge(S3, solver=solver, device=device).fit(X, Y)
        return *gp.predict(X + 0.1, return_std=True), ridge.predict(X + 0.1)

    check(compute, 1e-3)


def test_a_model_from_any_device_loads_onto_the_cpu(check, tmp_path):
    def compute(device):
        ti.save(ti.GPRegressor(S3, gk.RBFKernel(), device=device).fit(X, Y), tmp_path / "model")
        loaded = ti.load(tmp_path / "model")
        assert loaded.model_.train_targets.is_cpu
        return loaded.predict(X + 0.1, return_std=True)

    check(compute, 1e-3)


def test_diagnostics(check):
    def compute(device):
        kernel, (x, y) = gk.RBFKernel().double().to(device), (torch.tensor(data).to(device) for data in (X, Y))
        model = ti.KernelRidge(S3, kernel, 0.1, device=device).fit(X, Y)
        report, curves = diagnostics.report(model), diagnostics.learning_curves(model, max_size=8)
        return (
            diagnostics.spectrum(kernel, S3, x, landmarks=10).total.eigenfunctions(x, 3).abs(),
            diagnostics.j_kernels(kernel, S3, x).residual(x).to_dense(),
            diagnostics.expected_gap(kernel, S3, x, y, alpha=0.1, noise_variance=1, sample=x).value,
            diagnostics.split(model).invariant.norm(),
            ti.ntk.Dynamics(kernel, S3, x, y).descent(x, [1, 5], 0.01),
            report.worth.value,
            report.gap_bound.value,
            curves.predicted_gap,
        )

    check(compute, 1e-6)


def test_gradient_data_and_equivariance(check):
    def compute(device):
        model = ti.GradientRegressor(S3, gk.MaternKernel(), device=device).fit(X[:8], Y[:8], np.cos(50 * X[:8]))
        kernel = ti.EquivariantKernel(gk.RBFKernel(), S3, "vector").double().to(device)
        return model.predict(X), *model.predict_gradients(X, True), kernel(torch.tensor(X).to(device)).to_dense()

    check(compute, 1e-3)


def test_a_force_field(check):
    rest = np.array([[0, 0, 0], [1.0, 0, 0], [-0.3, 0.95, 0]])
    coords = torch.tensor(rest + 0.04 * np.random.default_rng(0).standard_normal((10, 3, 3)), device="cpu")
    energies = torch.stack([(1 - (1 - torch.pdist(frame)).exp()).square().sum() for frame in coords.requires_grad_()])
    forces = -torch.autograd.grad(energies.sum(), coords)[0]
    fitted = ti.molecules.ForceField([8, 1, 1]).fit(coords[:8], energies[:8], forces[:8])

    def compute(device):
        field = ti.molecules.ForceField([8, 1, 1], device=device)
        alike = field.fit(coords[:8], energies[:8], forces[:8], like=fitted).predict(coords[8:], return_std=True)
        assert field.model_.weights.device.type == torch.device(device).type
        return *alike, *field.fit(coords[:8], energies[:8], forces[:8]).predict(coords[8:])

    check(compute, 1e-3)


def agrees_without_float64(compute, tolerance):
    expected = compute("cpu")
    with without_float64() as device:
        found = compute(device)
        assert all(value.device == device for value in found)
        found = [value.cpu() for value in found]
    torch.testing.assert_close(found, list(expected), rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("base", "group", "width"), KERNELS.values(), ids=KERNELS)
def test_kernels_on_a_device_without_float64(base, group, width, normalize):
    kernel, rows = ti.InvariantKernel(base().float(), group, normalize).cpu(), points(4, width).float().cpu()

    def compute(device):
        x = (rows / width**0.5).to(device).requires_grad_()
        values = kernel.to(device)(x, x[:3] + 0.1).to_dense()
        return values, kernel(x, diag=True), *torch.autograd.grad(values.sum(), [x, *kernel.parameters()])

    agrees_without_float64(compute, 1e-3)


def test_our_own_hyperparameters_move_to_a_device_without_float64():
    x = points(4, 4).float().cpu()

    def compute(device):
        kernel = ti.SoftInvariantKernel(ti.ntk.NTKKernel(2), S3).to(device)
        kernel.weight, kernel.base_kernel.bias_variance = 0.3, torch.tensor(0.7, device=device)
        return kernel(x.to(device)).to_dense(), kernel.weight, kernel.base_kernel.bias_variance

    agrees_without_float64(compute, 1e-5)


@pytest.mark.parametrize(("soft", "solver"), [(False, "cg"), (True, "cholesky")])
def test_a_gp_fits_and_predicts_on_a_device_without_float64(soft, solver):
    def compute(device):
        x, y = (torch.from_numpy(data).float().to(device) for data in (X, Y))
        model = ti.InvariantGP(x, y, S3, soft=soft, solver=solver)
        ti.fit(model, max_iterations=3)
        new = (x[:3] + 0.1).requires_grad_()
        posterior = model(new)
        return posterior.mean, posterior.variance, *torch.autograd.grad(posterior.variance.sum(), new)

    agrees_without_float64(compute, 1e-2)


def test_what_needs_float64_says_so():
    with without_float64() as device:
        x, y = (torch.from_numpy(data).float().to(device) for data in (X, Y))
        kernel = gk.RBFKernel().to(device)
        for call in (
            lambda: diagnostics.spectrum(kernel, S3, x),
            lambda: diagnostics.report(ti.InvariantGP(x, y, S3)),
            lambda: ti.ntk.Dynamics(kernel, S3, x, y),
            lambda: ti.GPRegressor(S3, device=device).fit(X, Y),
        ):
            with pytest.raises(ValueError, match=r"float64.*cpu"):
                call()
        on_the_cpu = ti.KernelRidge(S3, gk.RBFKernel(), 0.1).fit(x, y).predict(x)
    np.testing.assert_allclose(on_the_cpu, ti.KernelRidge(S3, gk.RBFKernel(), 0.1).fit(X, Y).predict(X), atol=1e-5)
