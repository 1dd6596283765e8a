"""These tests run Triton's kernels: on a GPU if there is one, and otherwise on the CPU, in Triton's interpreter."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torch_invariant.averaging.gpu import average, checking

INTERPRETED = not torch.cuda.is_available()
if INTERPRETED:
    os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads at its import


def in_numpy(function):
    """For the interpreter, which has neither libdevice nor assembly."""

    def call(*tensors):
        result = tensors[0] + 0
        result.handle.data[...] = function(*(tensor.handle.data for tensor in tensors))
        return result

    return call


def rough(function):
    """As rough as the instructions, which read and write only the upper half of each number."""

    def upper_half(values):
        return (values.view(np.int64) >> 32 << 32).view(np.float64)

    return in_numpy(lambda values: upper_half(function(upper_half(values))))


@pytest.fixture(autouse=True)
def _on_triton(monkeypatch):
    # A kernel that failed its first check would hand over to the tiles, and so hide its fault from a test.
    monkeypatch.setattr(average, "is_trusted", lambda *arguments, **options: True)
    if INTERPRETED:
        from torch_invariant.averaging.gpu import elementary

        monkeypatch.setattr(elementary, "libdevice", SimpleNamespace(log1p=in_numpy(np.log1p)))
        monkeypatch.setattr(elementary, "_rough_inverse_root", rough(lambda s: s**-0.5))
        monkeypatch.setattr(elementary, "_rough_reciprocal", rough(np.reciprocal))
        monkeypatch.setattr(average, "DEVICE_TYPE", "cpu")
    with torch.device("cpu" if INTERPRETED else "cuda"), np.errstate(all="ignore"):
        yield


@pytest.fixture
def first_use(monkeypatch, _on_triton):
    """As in a new process, where no kernel has been checked yet."""
    monkeypatch.setattr(average, "is_trusted", checking.is_trusted)
    monkeypatch.setattr(checking, "_VERDICTS", {})


@pytest.fixture
def launches(monkeypatch):
    """The name of the job of each launch."""
    from torch_invariant.averaging.gpu import jobs

    names, kernel = [], jobs.run

    class Recorder:
        def __getitem__(self, grid):
            def launch(job, *arguments, **options):
                names.append(job.fn.__name__)
                kernel[grid](job, *arguments, **options)

            return launch

    monkeypatch.setattr(jobs, "run", Recorder())
    return names
