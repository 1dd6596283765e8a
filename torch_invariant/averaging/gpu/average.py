"""The fused sum as an expression, on a GPU."""

from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..expressions import on_both
from ..fused.average import MAX_FUSED_TERMS, FusedAverage
from ..leaves import Profiled
from ..pieces import needs_plain_torch
from .checking import has_failed, is_trusted

if TYPE_CHECKING:
    from .launch import GpuSum

DEVICE_TYPE = "cuda"
_MAX_LENGTH = 1_000  # operations in a profile. The gradient of a longer one would take minutes to compile


def fused_kind(leaf: Profiled) -> type[FusedAverage]:
    """The class of fused sum that suits this profile, on the device and in the precision of its parameters."""
    if not _runs_on_triton(leaf.scale):
        return FusedAverage
    from .tracing import traced  # Triton loads on first use

    return GpuAverage if traced(leaf.profile, backward=False).length <= _MAX_LENGTH else FusedAverage


@dataclass(frozen=True, eq=False)
class GpuAverage(FusedAverage):
    """The average of a profile, on Triton's kernels. One that fails its first check leaves the work to the tiles."""

    checked: bool = True
    """False for the sums with which that check is made."""
    most_programs: int | None = None

    def product(self, x1: Tensor, x2: Tensor, vector: Tensor) -> Tensor | None:
        if self._wants_gradients(x1, x2, vector) or not self.has_loops("product", x1, x2):
            return None
        return self.transposed().loops(x2, x1, triangle=self.symmetric and x2 is x1).product(vector)

    def has_loops(self, method: str, x1: Tensor, x2: Tensor) -> bool:
        # An operator can be moved after its method was chosen.
        if not _runs_on_triton(x1) or x2.device != x1.device or needs_plain_torch():
            return False
        return not self.checked or is_trusted(self, method, with_gradients=self._wants_gradients(x1, x2))

    def loops(self, x1: Tensor, x2: Tensor, triangle: bool) -> "GpuSum":
        from .launch import GpuSum  # Triton loads on first use

        readings = on_both(self.left.listing.readings, x1, x2)
        return GpuSum(self.inner, *self._sides, *readings, triangle, self.most_programs)

    def _engine(self, device: torch.device) -> str:
        return "tiled" if has_failed(self.inner) else "fused"

    def _max_terms(self, device: torch.device) -> float:
        return super()._max_terms(device) if has_failed(self.inner) else 100 * MAX_FUSED_TERMS

    def _wants_gradients(self, *inputs: Tensor) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *self.tensors))


def _runs_on_triton(x: Tensor) -> bool:
    return x.device.type == DEVICE_TYPE and x.dtype in (torch.float32, torch.float64) and _has_triton()


@cache
def _has_triton() -> bool:
    """AMD's devices go by the name of CUDA too, but one of the instructions is NVIDIA's."""
    return find_spec("triton") is not None and torch.version.hip is None
