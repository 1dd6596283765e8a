"""Files in tests/saved were written by a released version, and must never be written again.

To add a kind of model, add it to MODELS and run this file as a script: it writes only the files that are missing.
"""

import json
import pickle
import zipfile
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels, priors
from gpytorch.constraints import Interval

import torch_invariant as ti
from torch_invariant import groups

SAVED = Path(__file__).parent / "saved"
X = np.random.default_rng(0).random((12, 4))
Y = np.sin(4 * X).sum(axis=1) + 0.1 * np.cos(100 * X[:, 0])
FRAME = pd.DataFrame(X, columns=["a", "b", "c", "<é>"])


def composed_kernel():
    return (
        kernels.ScaleKernel(kernels.RQKernel(lengthscale_prior=priors.GammaPrior(3, 6), active_dims=[0, 1]))
        + kernels.LinearKernel(variance_prior=priors.LogNormalPrior(0, 1))
        * kernels.PeriodicKernel(period_length_prior=priors.SmoothedBoxPrior(0.5, 4))
        + kernels.MaternKernel(
            0.5, lengthscale_constraint=Interval(0.1, 5), lengthscale_prior=priors.UniformPrior(0, 6)
        )
    )


def fitted_gp():
    model = ti.InvariantGP(X, Y, groups.Symmetric(2) * groups.SignFlips([2], center=0.5), composed_kernel())
    ti.fit(model, max_iterations=5)
    return model


def kernel_on_every_group():
    tied = ti.tie_lengthscales(kernels.RBFKernel(ard_num_dims=4), groups.Cyclic(3))
    every = [
        None, groups.Dihedral(4), groups.SignedPermutations(2), groups.SquareSymmetries(2), groups.Translations((2, 2)),
        groups.from_permutations([[1, 0, 2]]), groups.from_matrices([[[0, -1], [1, -1]]]),
    ]  # fmt: skip
    parts = [ti.InvariantKernel(tied, group, normalize=True) for group in every]
    return ti.ExactKernel(kernels.AdditiveKernel(ti.ResidualKernel(tied, groups.Cyclic(3)), *parts)).double()


def water():
    coords = torch.tensor(
        [[0, 0, 0], [0.96, 0, 0], [-0.24, 0.93, 0]] + 0.1 * X[:, None, 1:] * X[:, :3, None], requires_grad=True
    )
    energies = torch.sin(30 * ti.molecules.inverse_distances(coords)).sum(-1)
    forces = -torch.autograd.grad(energies.sum(), coords)[0]
    # Noise keeps the model well conditioned, and so its outputs alike on every machine.
    return coords, energies + 0.1 * (1e3 * energies).cos(), forces + 3 * (1e3 * forces).cos()


MODELS = {
    "gp_regressor": lambda: ti.GPRegressor(groups.Symmetric(["a", "b", "<é>"])).fit(FRAME, Y),
    "gp_regressor_two_targets": lambda: ti.GPRegressor(groups.Cyclic(4)).fit(X, np.column_stack([Y, Y**2])),
    "kernel_ridge": lambda: ti.KernelRidge(groups.Symmetric([[0, 1], [2, 3]])).fit(X, Y),
    "kernel_ridge_predictor": lambda: ti.KernelRidge(groups.Cyclic(4), composed_kernel(), 0.1, "predictor").fit(X, Y),
    "invariant_gp": fitted_gp,
    "kernel": kernel_on_every_group,
    "rotations": lambda: ti.GPRegressor(
        groups.Orthogonal(2) * groups.Rotations(2, columns=[2, 3], tolerance=1e-6), ti.GeneralMaternKernel(2.0)
    ).fit(X, Y),
    "sparse_gp": lambda: ti.GPRegressor(groups.Cyclic(4), solver=ti.solvers.Nystrom(6)).fit(
        X, np.column_stack([Y, -Y])
    ),
    "iterative_gp": lambda: ti.GPRegressor(groups.Cyclic(4), solver=ti.solvers.ConjugateGradients(1e-10)).fit(X, Y),
    "soft_gp": lambda: ti.GPRegressor(groups.Cyclic(4), kernels.MaternKernel(), soft=True).fit(X, Y),
    "gradient_regressor": lambda: ti.GradientRegressor(groups.Cyclic(4)).fit(X, Y, 4 * np.cos(4 * X)),
    "equivariant": lambda: ti.EquivariantKernel(kernels.RBFKernel(), groups.Cyclic(4), [[[0, -1], [1, 0]]]).double(),
    "botorch": lambda: ti.bayesopt.InvariantSingleTaskGP(
        torch.tensor(X), torch.tensor(Y)[:, None], groups.Cyclic(4)
    ).eval(),
    "force_field": lambda: ti.molecules.ForceField([8, 1, 1]).fit(*water()),
    "classifier": lambda: ti.KernelRidgeClassifier(groups.Cyclic(4), ti.ntk.NTKKernel(2, "gelu")).fit(X, Y > 1),
    "network_kernels": lambda: (
        ti.ntk.NNGPKernel(1, "leaky_relu", bias_variance=0)
        + ti.ntk.EmpiricalNTKKernel(ti.ntk.Symmetrized(ti.ntk.NTKKernel(1).network(4, 3), groups.Cyclic(4)))
    ),
}


def outputs(model):
    x = FRAME + 0.1 if hasattr(model, "feature_names_in_") else X + 0.1
    if isinstance(model, ti.molecules.ForceField):
        return np.concatenate([part.ravel() for part in model.predict(1.01 * water()[0], return_std=True)])
    if isinstance(model, ti.GPRegressor | ti.GradientRegressor):
        return np.array(model.predict(x, return_std=True))
    if hasattr(model, "decision_function"):
        return model.decision_function(x)
    if hasattr(model, "predict"):
        return model.predict(x)
    with torch.no_grad():
        result = model(torch.tensor(x))
        return (
            result.to_dense() if isinstance(model, kernels.Kernel) else torch.stack([result.mean, result.variance])
        ).numpy(force=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_changes_nothing(name, tmp_path):
    model = MODELS[name]()
    expected = outputs(model)
    ti.save(model, tmp_path / "model")
    ti.save(ti.load(tmp_path / "model"), tmp_path / "model")
    loaded = ti.load(str(tmp_path / "model"))
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(outputs(loaded), expected)
    np.testing.assert_array_equal(outputs(pickle.loads(pickle.dumps(loaded))), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", MODELS)
def test_files_of_earlier_releases_load(name):
    expected = json.loads((SAVED / f"{name}.json").read_text())
    np.testing.assert_allclose(outputs(ti.load(SAVED / f"{name}.ti")), expected, rtol=1e-6, atol=1e-8)


def test_a_loaded_model_fits_on_with_its_priors(tmp_path):
    model = fitted_gp()
    ti.save(model, tmp_path / "model")
    assert ti.fit(ti.load(tmp_path / "model"), max_iterations=5) == ti.fit(model, max_iterations=5)
    assert ti.load(SAVED / "gp_regressor.ti").fit(FRAME, Y).score(FRAME, Y) > 0.5


class OwnKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, **params))


class OwnGP(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(torch.tensor(X), torch.tensor(Y), gpytorch.likelihoods.GaussianLikelihood())
        self.mean = gpytorch.means.ConstantMean(constant_prior=priors.NormalPrior(0, 1))
        self.kernel = ti.InvariantKernel(OwnKernel(), groups.Symmetric(3))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def test_a_users_classes_are_passed_in_and_never_imported(tmp_path):
    model = OwnGP().double().eval()
    expected = outputs(model)
    ti.save(model, tmp_path / "model")
    with pytest.raises(ValueError, match=r"classes=\[OwnGP\]"):
        ti.load(tmp_path / "model")
    np.testing.assert_array_equal(outputs(ti.load(tmp_path / "model", classes=[OwnGP, OwnKernel])), expected)


def test_code_is_refused_at_saving(tmp_path):
    with_function, with_prior = kernels.RBFKernel(), kernels.RBFKernel().initialize(lengthscale=1.0)
    with_function.warp = lambda x: x
    with_prior.register_prior("root_prior", priors.NormalPrior(0, 1), lambda kernel: kernel.lengthscale.sqrt())
    for kernel, place in ((with_function, "RBFKernel.warp"), (with_prior, "RBFKernel.root_prior")):
        with pytest.raises(TypeError, match=place):
            ti.save(kernel, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_an_interrupted_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "model"
    ti.save(kernels.RBFKernel(), path)
    before = path.read_bytes()

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ti.save(kernels.MaternKernel(), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_damage_is_reported_or_harmless(tmp_path):
    whole, path = (SAVED / "kernel_ridge.ti").read_bytes(), tmp_path / "model"
    expected = outputs(ti.load(SAVED / "kernel_ridge.ti"))
    for content in (b"", b"text", whole[: len(whole) // 2], pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            ti.load(path)
    messages = []
    for place in range(0, len(whole), 37):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            np.testing.assert_array_equal(outputs(ti.load(path)), expected)
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all("damaged" in message for message in messages)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"model": {"object": ["pathlib.Path", {}]}}, "does not know"),
        ({"model": {"function": "print"}}, "damaged"),
        ({"model": {"group": ["torch.nn.Identity", {"tuple": []}]}}, "damaged"),
    ],
)
def test_a_file_reaches_only_known_formats_and_names(change, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": "torch_invariant", "version": 1, "arrays": 0} | change))
    with pytest.raises(ValueError, match=message):
        ti.load(tmp_path / "model")


if __name__ == "__main__":
    for name, make in MODELS.items():
        if not (SAVED / f"{name}.ti").exists():
            ti.save(model := make(), SAVED / f"{name}.ti")
            (SAVED / f"{name}.json").write_text(json.dumps(outputs(model).tolist()) + "\n")


def test_a_group_that_was_saved_with_stray_arguments_loads(tmp_path):
    group = groups.Symmetric([0, 1])
    vars(group)["arguments"] += ((2, 3),)
    ti.save(ti.InvariantKernel(kernels.RBFKernel(), group), tmp_path / "model")
    assert ti.load(tmp_path / "model").group == groups.Symmetric(2)


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(5)
        super().__init__(gpytorch.variational.VariationalStrategy(self, torch.tensor(X[:5]), distribution))
        self.kernel = ti.InvariantKernel(kernels.RBFKernel(), groups.Cyclic(4))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x[..., 0] * 0, self.kernel(x))


def test_a_variational_model(tmp_path):
    model, x = Variational().double().eval(), torch.tensor(X)
    expected = model(x)
    ti.save(model, tmp_path / "model")
    found = ti.load(tmp_path / "model", classes=[Variational])(x)
    torch.testing.assert_close((found.mean, found.variance), (expected.mean, expected.variance))
