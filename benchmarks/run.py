"""Runs benchmarks, and writes what each prints between its two markers in docs/performance.md.

Usage: python benchmarks/run.py [name ...]. By default, those that need no further package and no GPU.
"""

import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "performance.md"

for name in sys.argv[1:] or re.findall(r"<!-- (?!gpu)(\w+) -->", PAGE.read_text("utf-8")):
    output = subprocess.run(
        [sys.executable, FOLDER / f"{name}.py"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    print(output)
    before, rest = PAGE.read_text("utf-8").split(f"<!-- {name} -->")
    PAGE.write_text(f"{before}<!-- {name} -->\n\n{output}\n{rest[rest.index('<!-- / -->') :]}", "utf-8")
