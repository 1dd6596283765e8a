"""How devices differ: in the size of work that suits them, and in whether they have float64."""

import torch
from torch import Tensor

WITHOUT_FLOAT64 = {"mps"}
_ACCELERATOR_FACTOR = 32


def work_factor(device: torch.device) -> int:
    """How many times the CPU's work to give this device in one step. Less would leave it waiting for Python."""
    return 1 if device.type == "cpu" else _ACCELERATOR_FACTOR


def has_float64(device: torch.device) -> bool:
    return device.type not in WITHOUT_FLOAT64


def in_float64(values: Tensor) -> Tensor:
    """On their own device if it has that precision, and on the CPU if not."""
    return (values if has_float64(values.device) else values.cpu()).double()


def from_float64(values: Tensor, like: Tensor) -> Tensor:
    """The way back. It takes two steps, so that the gradient never asks the device for float64 either."""
    return values.to(like.dtype).to(like.device)


def check_float64(device: torch.device) -> None:
    if not has_float64(device):
        raise ValueError(
            f"This computes in float64, which the device {device.type!r} does not have. Move the data and the model "
            "or kernel to the CPU first, with .cpu()."
        )
