import ast
import re
from pathlib import Path

import torch_invariant

PACKAGE = Path(torch_invariant.__file__).parent


def test_imports_point_down_the_map_in_the_contributing_page():
    page = (Path(__file__).parents[1] / "docs" / "contributing.md").read_text("utf-8")
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in page.splitlines() if line.startswith("| `")]
    depth = {name: number for number, names in enumerate(rows) for name in names}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                assert depth[node.module.split(".")[0]] > depth[parts[0]], f"{path} imports {node.module}"
