"""Watches every address in the interpreter. It runs one program at a time, so a race would not show in the numbers."""

import numpy as np
import pytest
import torch
from oracle import points
from test_fused import make

from torch_invariant import groups
from torch_invariant.averaging.gpu import jobs, launch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


class Watcher:
    """Takes the kernel's place, and checks each launch."""

    def __init__(self, kernel, builder):
        self.kernel, self.builder, self.launches = kernel, builder, 0

    def note(self, accesses, pointers, mask):
        for address in np.unique(pointers.data[mask.data]).tolist():
            accesses.setdefault(address, set()).add(tuple(self.builder.grid_idx))

    def __getitem__(self, grid):
        def run(*arguments, **options):
            self.reads, self.writes = {}, {}
            self.kernel[grid](*arguments, **options)
            (outputs,) = (argument for argument in arguments if isinstance(argument, tuple))
            inputs = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            assert self.writes.keys() <= addresses(outputs)
            assert self.reads.keys() <= addresses([*inputs, *outputs])
            assert all(len(programs | self.reads.get(address, set())) == 1 for address, programs in self.writes.items())
            self.launches += 1

        return run


def addresses(tensors):
    assert all(tensor.is_contiguous() for tensor in tensors)
    return {t.data_ptr() + index * t.element_size() for t in tensors for index in range(t.numel())}


@pytest.fixture
def watcher(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    watcher = Watcher(jobs.run, builder)
    load, store = builder.create_masked_load, builder.create_masked_store

    def watched_load(pointers, mask, *others):
        watcher.note(watcher.reads, pointers, mask)
        return load(pointers, mask, *others)

    def watched_store(pointers, values, mask, *others):
        watcher.note(watcher.writes, pointers, mask)
        return store(pointers, values, mask, *others)

    monkeypatch.setattr(builder, "create_masked_load", watched_load)
    monkeypatch.setattr(builder, "create_masked_store", watched_store)
    monkeypatch.setattr(jobs, "run", watcher)
    return watcher


@pytest.mark.parametrize("programs", [1, 10_000])
@pytest.mark.parametrize("triangle", [False, True])
def test_each_program_stays_in_bounds_and_owns_what_it_writes(watcher, monkeypatch, programs, triangle):
    monkeypatch.setattr(launch, "_PROGRAMS", programs)
    monkeypatch.setattr(launch, "_LEAST_TERMS", 1)
    x = points(2, launch.BLOCK + 3, 1).float()
    y = x if triangle else x[:, :33]
    with torch.no_grad():
        average = make("rbf", 1, group=groups.SignFlips(1)).expression(x)
        loops = average.loops(x, y, triangle)
        matrix, _ = loops.values(with_stretch=True)
        loops.gradients(matrix, with_y=not triangle)
        average.loops(x[0], y[0], triangle).product(x[0, :, 0])
        pairs = average.loops(y, y, triangle=False)
        pairs.diagonal_gradients(pairs.diagonal())
    assert watcher.launches == 6
