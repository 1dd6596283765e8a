"""A stand-in for a GPU. Its tensors claim the meta device but hold values, and refuse to mix with the CPU's."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_invariant import devices

DEVICE = torch.device("meta")
MAY_MIX = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may stay on the CPU


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        torch._C._set_conj(tensor, values.is_conj())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})

    def numpy(self, *, force=False):
        assert force, "numpy() of a tensor that is not on the CPU"
        return self.cpu().numpy(force=True)

    def new_tensor(self, data):
        return torch.tensor(data, self.dtype, DEVICE)

    def __getitem__(self, index):
        return super().__getitem__(_as_tensors(index))

    def __setitem__(self, index, value):
        super().__setitem__(_as_tensors(index), value if isinstance(value, torch.Tensor) else self.new_tensor(value))

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def run(func, args, kwargs):
    name = func.overloadpacket.__name__
    away = any(isinstance(leaf, Elsewhere) for leaf in tree_leaves((args, kwargs)))
    assert not any(type(leaf) is torch.Tensor and leaf.is_meta for leaf in tree_leaves(args)), "lost its values"
    checked = tree_leaves((args[0], args[2:]) if name in INDEXING else (args, kwargs))
    if away and name not in MAY_MIX:
        stray = [leaf.shape for leaf in checked if isinstance(leaf, torch.Tensor) and leaf.is_cpu and leaf.dim()]
        assert not stray, f"{func} mixes devices: {stray} on the CPU"
    plain_args, plain_kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.held, (args, kwargs))
    if kwargs.get("device") is not None:
        away, plain_kwargs["device"] = kwargs["device"] == DEVICE, torch.device("cpu")
    result = func(*plain_args, **plain_kwargs)
    touched = away or any(isinstance(leaf, Elsewhere) for leaf in tree_leaves(args))
    doubles = any(getattr(leaf, "dtype", None) in (torch.float64, torch.complex128) for leaf in tree_leaves(result))
    if touched and doubles and not devices.has_float64(DEVICE):
        raise TypeError(f"{func} asks for float64, which this device does not have")
    if not away or (name == "copy_" and args[0].is_cpu):
        return result
    return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Elsewhere, result))


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def _through_the_cpu(construct):
    """torch would drop the values of a new meta tensor before any operation is dispatched."""
    return lambda data, dtype=None, device=None: (
        construct(data, dtype=dtype).to(device) if device else construct(data, dtype=dtype)
    )


def _as_tensors(index):
    items = index if isinstance(index, tuple) else (index,)
    return tuple(torch.as_tensor(item) if isinstance(item, list | np.ndarray) else item for item in items)


@contextmanager
def elsewhere():
    constructors = {name: _through_the_cpu(getattr(torch, name)) for name in ("tensor", "as_tensor")}
    with _Operations(), mock.patch.multiple(torch, **constructors):
        yield DEVICE


@contextmanager
def without_float64():
    """The stand-in as Apple's MPS is."""
    with mock.patch.object(devices, "WITHOUT_FLOAT64", {DEVICE.type}), elsewhere() as device:
        yield device
