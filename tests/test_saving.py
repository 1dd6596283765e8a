import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
from gpytorch import kernels, priors
from saved_models import CLASSES, FRAME, MODELS, SAVED, OwnGP, OwnKernel, Y, fitted_gp, outputs

import torch_invariant as ti
from torch_invariant import groups

pytestmark = pytest.mark.usefixtures("_on_the_cpu")


@pytest.mark.parametrize("name", MODELS)
def test_a_round_trip_changes_nothing(name, tmp_path):
    model = MODELS[name]()
    expected = outputs(model)
    ti.save(model, tmp_path / "model")
    ti.save(ti.load(tmp_path / "model", CLASSES), tmp_path / "model")
    loaded = ti.load(str(tmp_path / "model"), CLASSES)
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(outputs(loaded), expected)
    np.testing.assert_array_equal(outputs(pickle.loads(pickle.dumps(loaded))), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", MODELS)
def test_files_of_earlier_releases_load(name):
    expected = json.loads((SAVED / f"{name}.json").read_text())
    np.testing.assert_allclose(outputs(ti.load(SAVED / f"{name}.ti", CLASSES)), expected, rtol=1e-6, atol=1e-8)


def test_a_loaded_model_fits_on_with_its_priors(tmp_path):
    model = fitted_gp()
    ti.save(model, tmp_path / "model")
    assert ti.fit(ti.load(tmp_path / "model"), max_iterations=5) == ti.fit(model, max_iterations=5)
    assert ti.load(SAVED / "gp_regressor.ti").fit(FRAME, Y).score(FRAME, Y) > 0.5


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


def hiding(method, kind="torch.nn.Identity"):
    return {"object": [kind, {method: {"object": ["torch.nn.Identity", {}]}}]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"model": {"object": ["pathlib.Path", {}]}}, "does not know"),
        ({"model": {"function": "print"}}, "damaged"),
        ({"model": {"group": ["torch.nn.Identity", {"tuple": []}]}}, "damaged"),
        ({"model": {"group": ["groups.Symmetric", {"tuple": [5_000_000]}]}}, "at most 4,194,304 columns"),
        ({"model": {"group": ["groups.Translations", {"tuple": [{"tuple": [10**5, 10**5]}]}]}}, "at most 4,194,304"),
        ({"model": {"group": ["groups.Cyclic", {"tuple": [hiding("tolist")]}]}}, "is given an object"),
        ({"model": hiding("_register_load_state_dict_pre_hook", "gpytorch.kernels.RBFKernel")}, "replaces the method"),
    ],
)
def test_a_file_reaches_only_known_formats_and_names(change, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr("model.json", json.dumps({"format": "torch_invariant", "version": 1, "arrays": 0} | change))
    with pytest.raises(ValueError, match=message):
        ti.load(tmp_path / "model")


def test_a_group_that_was_saved_with_stray_arguments_loads(tmp_path):
    group = groups.Symmetric([0, 1])
    vars(group)["arguments"] += ((2, 3),)
    ti.save(ti.InvariantKernel(kernels.RBFKernel(), group), tmp_path / "model")
    assert ti.load(tmp_path / "model").group == groups.Symmetric(2)


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_file_keeps_its_permissions(mode, tmp_path):
    path = tmp_path / "model"
    ti.save(kernels.RBFKernel(), path)
    path.chmod(mode)
    ti.save(kernels.MaternKernel(), path)
    assert path.stat().st_mode & 0o777 == mode


def test_requests_for_metadata_are_kept():
    assert ti.load(SAVED / "metadata_requests.ti").get_metadata_routing().fit.requests == {"gradients": "slopes"}


def test_a_file_cannot_ask_for_more_memory_than_its_size(tmp_path):
    header = json.dumps({"format": "torch_invariant", "version": 1, "arrays": 1, "model": {"array": 0}})
    with zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", header + " " * 1_000_000)
    with zipfile.ZipFile(tmp_path / "claiming", "w") as archive:
        archive.writestr("model.json", header)
        with archive.open("0.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**15,)})
    for name, cause in (("packed", "more than its own size"), ("claiming", "more entries than it holds")):
        with pytest.raises(ValueError, match=cause):
            ti.load(tmp_path / name)


def test_a_large_file_that_is_no_model_is_not_read(tmp_path):
    with (tmp_path / "other").open("wb") as file:
        file.truncate(100_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            ti.load(tmp_path / "other")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
