"""Tells whether a model has changed since its covariance was factored."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..groups.group import Group
from ..solvers import ConjugateGradients

_SETTINGS = (bool, int, float, str, Group, ConjugateGradients)
_OF_EVERY_MODULE = vars(torch.nn.Module()).keys()


def snapshot(model: torch.nn.Module) -> list[Any]:
    """Everything that could move the model's predictions, as plain values that compare with ``==``.

    It holds the tensors' values, since GPyTorch's setters write through ``.data`` and leave no other trace.
    """
    members = list(_members(model, seen=set()))
    tensors = [member for member in members if isinstance(member, Tensor)]
    layout = [(member.shape, member.dtype) if isinstance(member, Tensor) else member for member in members]
    with torch.no_grad():  # one copy from each device, since each waits for it
        devices = dict.fromkeys(tensor.device for tensor in tensors)
        values = [torch.cat([t.reshape(-1) for t in tensors if t.device == device]) for device in devices]
    return [*layout, *(part.numpy(force=True).tobytes() for part in values)]


def _members(module: torch.nn.Module, seen: set[int]) -> Iterator[Any]:
    """The class, the tensors and the settings of this module, and of each that it holds in any way."""
    seen.add(id(module))
    yield type(module)
    attributes = [value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]
    for value in (*module._parameters.values(), *module._buffers.values(), *module._modules.values(), *attributes):
        for member in value if isinstance(value, tuple | list) else (value,):
            if isinstance(member, torch.nn.Module) and id(member) not in seen:
                yield from _members(member, seen)
            elif isinstance(member, _SETTINGS) or (isinstance(member, Tensor) and member.layout == torch.strided):
                yield member
