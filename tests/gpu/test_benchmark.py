import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_at_toy_sizes():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    tables = subprocess.check_output([sys.executable, script, "--toy"], encoding="utf-8").strip().split("\n\n")
    assert [len(table.splitlines()) - 2 for table in tables] == [14, 4, 3]
