"""Compiles every Triton kernel for one kind of GPU, with no device, and prints a line of JSON about each.

Usage: python tests/gpu/compile_all.py 90 [base ...]
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from bases import FUSED_BASES
from triton.backends.compiler import GPUTarget

from torch_invariant import InvariantKernel, groups
from torch_invariant.averaging.gpu import average, jobs


class Compiler:
    """Takes the kernel's place, and compiles each launch without running it."""

    def __init__(self, kernel):
        self.kernel, self.binaries = kernel, {}

    def __getitem__(self, grid):
        def launch(job, *arguments, **options):
            binary = self.kernel.warmup(job, *arguments, grid=grid, **options)
            self.binaries[binary.hash] = job.__name__, binary

        return launch


def launch_everything(base, group, x, y):
    expression = InvariantKernel(base, group).expression(x)
    with torch.no_grad():
        loops = expression.loops(x, y, triangle=y is x)
        loops.values(with_stretch=False)
        if not expression.inner.profile.reads_norms:
            loops.values(with_stretch=True)
        loops.gradients(x.new_ones(len(x) * len(y) + 1)[len(x) % 2 :][: len(x) * len(y)].view(len(x), -1), with_y=True)
        loops.product(x[:, 0])
        loops = expression.loops(x, x, triangle=False)
        loops.diagonal()
        loops.diagonal_gradients(x[:, 0])


def resources(binary):
    """Registers for each thread, and bytes of local memory, which is where spilt ones go."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(binary.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", report)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {
        "registers": registers,
        "local": stack + local,
        "atomics": len(re.findall(r"\b(atom|red)\.", binary.asm["ptx"])),
    }


def main(capability, names):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    average.DEVICE_TYPE = "cpu"
    jobs.run = compiler = Compiler(jobs.run)
    for name in names or FUSED_BASES:
        for dtype in (torch.float32, torch.float64):
            base, many, one = (
                FUSED_BASES[name]().to(dtype),
                torch.rand(64, 16, dtype=dtype),
                torch.rand(1, 1, dtype=dtype),
            )
            compiler.binaries.clear()
            launch_everything(base, groups.Cyclic(16), many, many)
            launch_everything(base, groups.Symmetric(3), many[1:8, :3], many[:33, :3])
            launch_everything(base, None, one, one)
            for job, binary in compiler.binaries.values():
                print(json.dumps({"base": name, "dtype": str(dtype), "job": job, **resources(binary)}), flush=True)
    return compiler


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
