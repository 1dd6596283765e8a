"""Times each way of calling the library on odd shapes, beside the same job written on invariantkernels.

It prints the peer's time over ours. Below 2, it adds the ceiling: the ratio that the peer's own program would reach if
its kernel cost nothing. Usage: python benchmarks/interfaces.py [part of a shape's name] [part of a job's name]
"""

import math
import sys
import warnings
from functools import partial

import torch
from cases import peer_kernel
from gpytorch import settings
from gpytorch.kernels import MaternKernel
from jobs import JOBS, FreeKernel
from timing import seconds

from torch_invariant.groups import Cyclic, SquareSymmetries, Symmetric

SHAPES = {
    "2 / 2 / 20": (Symmetric(2), 20),
    "24 / 4 / 60": (Symmetric(4), 60),
    "13 / 13 / 150": (Cyclic(13), 150),
    "5,040 / 7 / 50": (Symmetric(7), 50),
    "120 / 15 / 250": (Symmetric(torch.arange(15).view(5, 3)), 250),
    "8 / 784 / 500": (SquareSymmetries(28), 500),
    "6 / 60 / 700": (Symmetric(torch.arange(60).view(3, 20)), 700),
    "2 / 2 / 2,500": (Symmetric(2), 2500),
    "3 / 3 / 10,000": (Cyclic(3), 10_000),
}


def time_of(call):
    call()  # compiles, and fills caches
    return seconds(call, 0.25)


def compare(job, group, x):
    """Our time, and the text of a cell."""
    y = torch.sin(4 * x).sum(-1) + 0.1 * torch.randn(len(x), dtype=x.dtype, generator=torch.Generator().manual_seed(1))
    base = partial(fresh_base, x)
    # GPyTorch's quickest exact settings. Importing BoTorch has changed the defaults.
    with (
        settings.max_cholesky_size(10**9),
        settings.fast_computations(),
        settings.fast_pred_var(),
        settings.debug(False),
    ):
        ours = time_of(job.ours(base(), group, x, y))
        peer = time_of(job.peer(peer_kernel(base(), group), group, x, y))
        if peer >= 2 * ours or not job.has_ceiling:
            return ours, f"{peer / ours:.1f}"
        return ours, f"{peer / ours:.1f} ({peer / time_of(job.peer(FreeKernel(base()), group, x, y)):.1f})"


def fresh_base(x):
    return MaternKernel(2.5).to(x.dtype).initialize(lengthscale=x.shape[1] ** 0.5 / 3)


warnings.simplefilter("ignore")
# Freeing one large block makes glibc keep its memory. Until then the peer's temporaries fault in afresh at each call.
torch.empty(32_000_000, dtype=torch.uint8)
wanted_shape, wanted_job = (*sys.argv[1:], "", "")[:2]
shapes = {name: shape for name, shape in SHAPES.items() if wanted_shape in name}
print(
    "| order / columns / points | ours on the first, ms |", " | ".join(shapes), "|\n" + "|---" * (2 + len(shapes)) + "|"
)
for name, job in JOBS.items():
    for dtype in job.dtypes if wanted_job in name else ():
        results = []
        for group, count in shapes.values():
            x = torch.rand(count, len(group.columns), dtype=dtype, generator=torch.Generator().manual_seed(0))
            feasible = count <= job.most_points and x.numel() <= job.most_numbers
            results.append(compare(job, group, x) if feasible else (math.nan, "–"))
        label, cells = name + (", float32" if dtype == torch.float32 else ""), (cell for _, cell in results)
        print(f"| {label} | {1e3 * results[0][0]:.1f} |", " | ".join(cells), "|", flush=True)
