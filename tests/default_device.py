"""Runs the tests on another device, with the random numbers that they have on the CPU."""

import torch
from torch.overrides import TorchFunctionMode

import torch_invariant as ti

DRAWS = {torch.rand, torch.randn, torch.randint, torch.randperm}
DRAWS_LIKE = {torch.rand_like, torch.randn_like}


class AsOnTheCpu(TorchFunctionMode):
    """Draws on the CPU, and lets NumPy's assertions read a tensor from any device."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.__array__:
            return func(args[0].cpu(), *args[1:], **kwargs)
        if func not in DRAWS and func not in DRAWS_LIKE:
            return func(*args, **kwargs)
        device = kwargs.pop("device", None) or (torch.empty(0) if func in DRAWS else args[0]).device
        requires_grad = kwargs.pop("requires_grad", False)
        return func(*args, **kwargs, device="cpu").to(device).requires_grad_(requires_grad)


def make_default(device):
    """For torch and for the estimators."""
    torch.set_default_device(device)
    for estimator in (ti.GPRegressor, ti.KernelRidge, ti.GradientRegressor, ti.molecules.ForceField):
        estimator.__init__.__kwdefaults__["device"] = device
