"""How many matrices fit."""

from pathlib import Path

import psutil
import torch

_REMEDY = "The estimators fit hyperparameters on a subset, and solve for all points with solver='cg' or 'nystrom'."
_ALWAYS_FITS = 1 << 28
# psutil sees the whole host, even from inside a container.
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes(device: torch.device) -> float:
    if device.type in ("cuda", "xpu"):
        module = torch.get_device_module(device)
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(int(limit) - used for limit in limits if limit.isdigit())])


def fits(needed: float, device: torch.device) -> bool:
    return needed <= _ALWAYS_FITS or needed <= available_bytes(device)


def check_memory(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, matrices: float = 5, remedy: str = _REMEDY
) -> None:
    """Refuse a factorisation that the machine cannot hold, before any of it is computed.

    A likelihood holds five: the kernel matrix, its derivative, the factor, the inverse and one to spare.
    """
    if not fits(needed := matrices * shape.numel() * dtype.itemsize, device):
        free = available_bytes(device)
        raise MemoryError(
            f"Factoring a matrix of {shape[-1]:,} rows needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of "
            f"memory are available. Use at most {(max(free, 0) / needed) ** 0.5:.0%} of the points. {remedy}".strip()
        )
