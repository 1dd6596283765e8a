"""A compiled loop that stands in for a function in torch, wherever it can."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .pieces import add_up_gradients, needs_plain_torch, needs_torch_gradient

_LANES = 32  # the most that a vector of float64 has


def is_fusable(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.dtype in (torch.float32, torch.float64) and not needs_plain_torch()


class Shortcut(ABC):
    """Other devices, ``torch.func`` and higher derivatives take ``plain``."""

    def __call__(self, *tensors: Tensor) -> Tensor:
        return CompiledFunction.apply(self, *tensors) if is_fusable(tensors[0]) else self.plain(*tensors)

    @abstractmethod
    def plain(self, *tensors: Tensor) -> Tensor: ...

    @abstractmethod
    def forward(self, *tensors: Tensor) -> Tensor: ...

    @abstractmethod
    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor | None]: ...


def padded(values: Tensor) -> Tensor:
    """With a last dimension that fills whole vectors."""
    missing = -values.shape[-1] % _LANES
    return torch.nn.functional.pad(values, (0, missing)) if missing else values


class CompiledFunction(torch.autograd.Function):
    """A shortcut's compiled loops, as one step for autograd."""

    @staticmethod
    def forward(ctx: Any, shortcut: Shortcut, *tensors: Tensor) -> Tensor:
        ctx.shortcut = shortcut
        ctx.save_for_backward(*tensors)
        return shortcut.forward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        shortcut, tensors, needs = ctx.shortcut, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if not needs_torch_gradient(upstream):
            return None, *shortcut.backward(upstream.contiguous(), needs, *tensors)
        whole = [lambda *inputs: [(0, ..., shortcut.plain(*inputs))]]
        return None, *add_up_gradients(lambda: whole, tensors, needs, [upstream])
