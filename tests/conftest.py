from importlib import import_module

import pytest
import torch
from default_device import AsOnTheCpu, make_default
from gpytorch.settings import max_eager_kernel_size
from linear_operator import settings


def pytest_addoption(parser):
    parser.addoption("--device", help="where the tests compute unless they say otherwise, such as cuda")


def pytest_configure(config):
    if device := config.getoption("device"):
        make_default(device)
        AsOnTheCpu().__enter__()  # for the rest of the process


@pytest.fixture
def _on_the_cpu(request):
    """For a test of what is on the CPU whatever the default, such as a loaded model."""
    device = request.config.getoption("device")
    if device:
        make_default("cpu")
    yield
    if device:
        make_default(device)


@pytest.fixture(autouse=True)
def _seeded():
    """Each test starts from the same random state, whatever ran before it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


# Importing BoTorch changes these for the whole process, which would hide the faults of GPyTorch's own defaults.
SETTINGS = [
    *((getattr(settings, f"_fast_{name}"), "_default") for name in ("covar_root_decomposition", "log_prob", "solves")),
    *(
        (setting, "_global_value")
        for setting in (settings.cholesky_max_tries, settings.max_cholesky_size, max_eager_kernel_size)
    ),
]
DEFAULTS = [getattr(*place) for place in SETTINGS]
import_module("botorch")


@pytest.fixture(autouse=True)
def _gpytorch_defaults(request, monkeypatch):
    if "bayes" not in request.node.nodeid:
        for place, value in zip(SETTINGS, DEFAULTS, strict=True):
            monkeypatch.setattr(*place, value)
