"""Every kernel compiles for the A100 and the H100, which needs neither."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from bases import FUSED_BASES

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_is_one_binary_with_no_spills_and_no_atomics(capability):
    # In a process of its own, since one that interprets cannot compile.
    paths = os.pathsep.join([str(FOLDER.parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    command = [sys.executable, FOLDER / "compile_all.py", str(capability)]
    binaries = list(map(json.loads, subprocess.check_output(command, env=environment).splitlines()))
    assert [binary for binary in binaries if binary["local"] or binary["atomics"]] == []
    for base in FUSED_BASES:
        for dtype in ("torch.float32", "torch.float64"):
            found = Counter(binary["job"] for binary in binaries if (binary["base"], binary["dtype"]) == (base, dtype))
            matrices = 1 if base.endswith(("ntk", "nngp")) else 2  # a second also keeps a lengthscale's derivative
            others = dict.fromkeys(["matrix_gradients", "diagonal", "diagonal_gradients", "product"], 1)
            assert found == {"matrix": matrices, **others}
