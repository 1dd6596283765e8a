"""The library as a guest in someone else's process."""

import os
import platform
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpytorch
import numpy as np
import pytest
import torch
from llvmlite import binding
from oracle import OwnGP, assert_close, double_sum, make_base, points

import torch_invariant
from torch_invariant import InvariantKernel, groups

CHECK = """
import torch, oracle, torch_invariant as ti

def check(n=70, width=4):
    base, group, x = oracle.make_base("rbf"), ti.groups.Symmetric(3), oracle.points(n, width)
    oracle.assert_close(ti.InvariantKernel(base, group)(x), oracle.double_sum(base, group, x, x, left=False))
"""


def run(code, first_path=(), **environment):
    paths = [*first_path, Path(__file__).parent, Path(torch_invariant.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))} | environment
    result = subprocess.run(
        [sys.executable, "-P", "-c", code], env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def global_state():
    settings = {
        name: [getattr(setting, read)() for read in ("on", "value") if name.isidentifier() and hasattr(setting, read)]
        for name, setting in vars(gpytorch.settings).items()
        if isinstance(setting, type) and not name.startswith("_") and not hasattr(setting, "_global_float_value")
    }
    seeds = torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())  # noqa: NPY002
    return settings, seeds, torch.get_default_dtype(), torch.get_num_threads(), dict(os.environ), np.geterr()


@pytest.mark.parametrize(("name", "commutes"), [("scaled", False), ("own", False), ("own-radial", True)])
def test_no_global_state_changes(name, commutes):
    x, y, new, base = points(200, 4), points(200), points(3, 4), make_base(name)
    before = global_state()
    model = OwnGP(x, y, InvariantKernel(base, groups.from_permutations([[1, 0, 2], [1, 2, 0]]), commutes=commutes))
    model.log_likelihood().backward()
    assert model.eval()(new).variance.isfinite().all()
    assert global_state() == before


@pytest.mark.parametrize("name", ["scaled", "mixed-sum", "piecewise"])
def test_threads_can_share_a_kernel(name):
    kernel, inputs = InvariantKernel(make_base(name), groups.Symmetric(3)), points(12, 150, 4)
    parameters = list(kernel.parameters())

    def work(x):
        total = kernel(x).to_dense().sum()
        return total, *torch.autograd.grad(total, parameters)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, inputs))
    torch.testing.assert_close(found, list(map(work, inputs)), rtol=1e-12, atol=0)
    assert_close(found[0][0], double_sum(kernel.base_kernel, kernel.group, inputs[0], inputs[0]).sum())
    assert gpytorch.settings.lazily_evaluate_kernels.on()


def test_exact_by_default_after_importing_botorch():
    code = """
import botorch, gpytorch, test_exact, torch
torch.manual_seed(0)
for wrapping in test_exact.WRAPPINGS:
    test_exact.check_model(wrapping)
print(gpytorch.settings.max_cholesky_size.value())
"""
    assert run(code) != ["800"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_the_threaded_loops():
    code = """
import multiprocessing, os
from torch_invariant.averaging.fused import threads

# torch's own OpenMP threads do not survive a fork, so only ours run here.
torch.set_num_threads(1)
torch.get_num_threads = lambda: 3
check(1200)
child = multiprocessing.get_context("fork").Process(target=check, args=(1200,), daemon=True)
child.start()
child.join(120)
print(child.exitcode, threads._pool.cache_info().currsize)
"""
    assert run(CHECK + code) == ["0", "1"]


def test_a_later_process_compiles_nothing(tmp_path):
    code = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    x = oracle.points(20, 5)
    ti.GPRegressor(ti.groups.Symmetric(4)).fit(x, x.sum(-1).sin()).predict(x, return_std=True)
print(bool(recorder.buffer))
"""
    assert [run(CHECK + code, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == [["True"], ["False"]]


def test_a_profile_with_no_source_file_follows_its_edits(tmp_path):
    """As in a notebook: the contributing page's kernel, and then one whose constant is edited between two runs."""
    page = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    code += """
def raised(value):
    return value * HEIGHT

def cauchy(s, theta, setting):
    return raised(1.0 / (1.0 + s)), 0.0, 0.0

print(CauchyKernel()(x).to_dense()[0, 0].item())
"""
    assert [run(f"HEIGHT = {height}\n{code}", NUMBA_CACHE_DIR=str(tmp_path)) for height in (2, 3)] == [["2.0"], ["3.0"]]


def test_it_works_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "torch_invariant"
    shutil.copytree(Path(torch_invariant.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops even the superuser, whom permissions would not.
    blocked = package / "averaging" / "fused" / "__pycache__"
    blocked.touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "cache"))
    assert run(CHECK + "check(); print(ti.__file__)", [tmp_path], **folders) == [str(package / "__init__.py")]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not binding.get_host_cpu_features().get("avx2"), reason="needs AVX2"
)
def test_with_avx_switched_off(tmp_path):
    code = "check(); from torch_invariant.averaging.fused import lanes; print(lanes.HAS_AVX512)"
    assert run(CHECK + code, NUMBA_ENABLE_AVX="0", NUMBA_CACHE_DIR=str(tmp_path)) == ["False"]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not binding.get_host_cpu_features().get("avx2"), reason="needs AVX2"
)
def test_the_lanes_of_avx2(tmp_path):
    code = """
import test_fused
for width in (6, 7):
    test_fused.test_each_profile("rq", width, ard=False)
    test_fused.test_each_profile_in_single_precision("rq", width, ard=True)
test_fused.test_tables_of_shared_differences(*test_fused.TABLED["flips"], "matern52", ard=False)
print(test_fused.LANES)
"""
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(code, **features) == ["16"]
