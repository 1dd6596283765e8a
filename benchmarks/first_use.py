"""Times the import, and the first fit of a process, with an empty compile cache and with a full one."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

PROGRAM = """
import time, gpytorch, numpy as np
start = time.perf_counter()
import torch_invariant as ti
ti.InvariantKernel, ti.groups
times = [time.perf_counter() - start]
X, model = np.random.default_rng(0).random((60, 5)), ti.GPRegressor(ti.groups.Symmetric({}))
for _ in range(2):
    start = time.perf_counter()
    model.fit(X, np.sin(4 * X).sum(axis=1)).predict(X, return_std=True)
    times.append(time.perf_counter() - start)
print(times[0], times[1] - times[2])
"""


def run(count, cache):
    command, environment = [sys.executable, "-c", PROGRAM.format(count)], os.environ | {"NUMBA_CACHE_DIR": cache}
    return [float(word) for word in subprocess.check_output(command, env=environment).split()]


for count in (3, 5):
    with TemporaryDirectory() as cache:
        (_, cold), (importing, warm) = run(count, cache), run(count, cache)
    print(f"- S{count} on 5 columns: the first fit takes {cold:.1f} s extra, and {warm:.1f} s in later processes")
print(f"- The import, with the kernels and the groups, adds {importing:.2f} s to GPyTorch's")
