"""Compares each compiled kernel with the tiles at its first use on a device.

Triton compiles on the user's machine, for a chip and in a version that we may never have run. A wrong kernel must
cost the user time, and never a wrong number.
"""

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...groups.group import Group
from ...groups.images import Images
from ...groups.named import Cyclic, Symmetric
from ..expressions import on_both
from ..leaves import Profiled, Structure
from ..tiled import TiledAverage

if TYPE_CHECKING:
    from .average import GpuAverage

_FEW_TERMS = Cyclic(3)
_MANY_TERMS = Symmetric(5)  # more than a run
_WIDTH = 5
_POINTS = 35  # a block and a part of another
_THETA = (1.9, 0.1)  # at which the inputs still matter to a deep network
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-3}  # relative to the largest entry
_VERDICTS: dict[tuple[Any, ...], dict[tuple[str, bool], bool]] = {}


def is_trusted(average: "GpuAverage", method: str, *, with_gradients: bool) -> bool:
    """Whether the kernels behind this method of the average compile, and give what the tiles give. Warns if not."""
    verdicts = _verdicts_on(average.inner)
    use = method, with_gradients
    if use not in verdicts:
        try:
            _check(average, method, with_gradients)
            verdicts[use] = True
        except torch.OutOfMemoryError:  # says nothing of the kernel
            raise
        except Exception as error:  # a compiler can fail in any way, as when Triton finds no C compiler
            verdicts[use] = False
            warnings.warn(
                f"The Triton kernel for {average.inner.structure.name} failed its first check on "
                f"{average.inner.scale.device}, so torch computes it instead, which gives the right numbers more "
                f"slowly. The cause: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return verdicts[use]


def has_failed(leaf: Profiled) -> bool:
    """Whether any kernel of this profile has failed its check so far."""
    return not all(_verdicts_on(leaf).values())


def _verdicts_on(leaf: Profiled) -> dict[tuple[str, bool], bool]:
    return _VERDICTS.setdefault((leaf.profile.key, leaf.scale.dtype, leaf.scale.device), {})


# The caller may be in any mode of autograd, or under hooks that expect only its own tensors.
@torch.inference_mode(False)
@torch.enable_grad()
def _check(average: "GpuAverage", method: str, with_gradients: bool) -> None:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        for small, x1, x2 in _small_cases(average, with_gradients, with_batch=method != "product"):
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


def _small_cases(
    average: "GpuAverage", with_gradients: bool, *, with_batch: bool
) -> Iterator[tuple["GpuAverage", Tensor, Tensor]]:
    """Between them, these reach every kernel of a method, and go more than once round every loop in one."""
    profile, like = average.inner.profile, average.inner.scale
    random = np.random.default_rng(0)

    def tensor(values: Any, *, trainable: bool) -> Tensor:
        return torch.tensor(values, dtype=like.dtype, device=like.device, requires_grad=trainable and with_gradients)

    def uniform(*shape: int, trainable: bool) -> Tensor:
        return tensor(random.uniform(0.1, 0.7, shape), trainable=trainable)

    def small(group: Group, batch: tuple[int, ...] = (), *, single_sum: bool, **options: Any) -> "GpuAverage":
        # Training one lengthscale of a single sum takes a kernel of its own. A profile with norms has fixed weights.
        weights = uniform(*batch, 1, 1 if single_sum else _WIDTH, trainable=not profile.reads_norms)
        theta = tensor([_THETA[: average.inner.theta.shape[-1]]], trainable=not single_sum or profile.reads_norms)
        leaf = Profiled(Structure("", None), profile, weights, theta, uniform(*batch, 1, 1, trainable=True))
        left, right = (Images(group.on(_WIDTH), whole) for whole in (not single_sum, True))
        return type(average)(leaf, left, right, symmetric=True, reason="", checked=False, **options)

    x = uniform(_POINTS, _WIDTH, trainable=False)
    yield small(_FEW_TERMS, single_sum=True), x, x
    yield small(_FEW_TERMS, single_sum=False), x, x

    batch = (2,) if with_batch else ()
    x, y = (uniform(*batch, _POINTS, _WIDTH, trainable=False) for _ in range(2))
    yield small(_MANY_TERMS, batch, single_sum=True, most_programs=1), x, x
    x, y = (points.clone().requires_grad_(with_gradients) for points in (x, y))
    yield small(_MANY_TERMS, batch, single_sum=True, most_programs=1), x, y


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
