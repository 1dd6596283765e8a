"""How devices differ."""

import torch

_ACCELERATOR_FACTOR = 32


def work_factor(device: torch.device) -> int:
    """How many times the CPU's work to give this device in one step. Less would leave it waiting for Python."""
    return 1 if device.type == "cpu" else _ACCELERATOR_FACTOR
