"""Compares each compiled kernel with the tiles at its first use on a device.

Triton compiles on the user's machine, for a chip and in a version that we may never have run. A wrong kernel must
cost the user time, and never a wrong number.
"""

import pickle
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...groups.images import Images
from ...groups.named import Cyclic
from ..expressions import on_both
from ..leaves import Profiled, Structure
from ..tiled import TiledAverage

if TYPE_CHECKING:
    from .average import GpuAverage

_GROUP = Cyclic(3)
_WIDTH = 4
_POINTS = 35  # a block and a part of another
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3}  # relative to the largest entry
_VERDICTS: dict[tuple[Any, ...], bool] = {}


def is_trusted(average: "GpuAverage", method: str, *, with_gradients: bool) -> bool:
    """Whether the kernels behind this method of the average compile, and give what the tiles give. Warns if not."""
    profile, like = average.inner.profile, average.inner.scale
    key = profile.function, pickle.dumps(profile.setting), like.dtype, like.device, method, with_gradients
    if key not in _VERDICTS:
        try:
            _check(average, method, with_gradients)
            _VERDICTS[key] = True
        except torch.OutOfMemoryError:  # says nothing of the kernel
            raise
        except Exception as error:  # a compiler can fail in any way, as when Triton finds no C compiler
            _VERDICTS[key] = False
            warnings.warn(
                f"The Triton kernel for {average.inner.structure.name} failed its first check on {like.device}, so "
                f"torch computes it instead, which gives the right numbers more slowly. The cause: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return _VERDICTS[key]


# The caller may be in any mode of autograd, or under hooks that expect only its own tensors.
@torch.inference_mode(False)
@torch.enable_grad()
def _check(average: "GpuAverage", method: str, with_gradients: bool) -> None:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for small, x1, x2 in _small_cases(average, with_gradients):
            tiles = TiledAverage(small.inner, small.left, small.right, small.symmetric, "")
            tiles = tiles.bind([tensor.double() for tensor in small.tensors])
            doubled = on_both(Tensor.double, x1, x2)
            if method == "product":
                found = small.product(x1, x2, x2[:, 0])
                expected = tiles.dense(*doubled) @ doubled[1][:, 0]
            else:
                found = getattr(small, method)(x1, x2)
                expected = getattr(tiles, method)(*doubled)
            leaves = [tensor for tensor in (x1, x2, *small.tensors) if tensor.requires_grad]
            _compare(found, expected, leaves)


def _small_cases(average: "GpuAverage", with_gradients: bool) -> Iterator[tuple["GpuAverage", Tensor, Tensor]]:
    """Between them, these reach every kernel of a method, and every branch in one."""
    profile, like = average.inner.profile, average.inner.scale
    random = np.random.default_rng(0)

    def uniform(*shape: int, trainable: bool) -> Tensor:
        values = torch.tensor(random.uniform(0.1, 0.7, shape), dtype=like.dtype, device=like.device)
        return values.requires_grad_(trainable and with_gradients)

    def small(*, single_sum: bool) -> "GpuAverage":
        # Training one lengthscale of a single sum takes a kernel of its own. A profile with norms has fixed weights.
        weights = uniform(1, 1 if single_sum else _WIDTH, trainable=not profile.reads_norms)
        theta = uniform(1, average.inner.theta.shape[-1], trainable=not single_sum or profile.reads_norms)
        leaf = Profiled(Structure("", None), profile, weights, theta, uniform(1, 1, trainable=True))
        left, right = (Images(_GROUP.on(_WIDTH), whole) for whole in (not single_sum, True))
        return replace(average, inner=leaf, left=left, right=right, symmetric=True, checked=False)

    x = uniform(_POINTS, _WIDTH, trainable=False)
    yield replace(small(single_sum=True), may_keep_derivative=True), x, x
    yield small(single_sum=False), x, x
    yield small(single_sum=False), uniform(_POINTS, _WIDTH, trainable=True), uniform(_POINTS, _WIDTH, trainable=True)


def _compare(found: Any, expected: Tensor, leaves: list[Tensor]) -> None:
    pairs = [(found, expected)]
    if leaves:
        weighting = torch.arange(expected.numel(), device=expected.device).view_as(expected).sin() + 0.5
        gradients = (torch.autograd.grad((v * weighting).sum(), leaves, materialize_grads=True) for v in pairs[0])
        pairs += zip(*gradients, strict=True)
    for ours, right in pairs:
        error = (ours - right).abs().max()
        if not error <= _TOLERANCE[found.dtype] * right.abs().max():
            raise ArithmeticError(f"its result is off by {error / right.abs().max():.1e} of the largest entry.")
