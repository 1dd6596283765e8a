"""Every Python snippet in the manual runs, each page from top to bottom, and so does every docstring's."""

import doctest
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import torch_invariant as ti

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SNIPPET.search(page.read_text("utf-8"))
]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(ti.__path__, "torch_invariant.")
    if not module.ispkg and ">>> " in Path(module.module_finder.find_spec(module.name).origin).read_text("utf-8")
]


@pytest.fixture(autouse=True)
def _scratch_space(monkeypatch, tmp_path):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_without_warnings(page, recwarn, tmp_path, monkeypatch):
    (tmp_path / f"snippets_of_{page.stem}.py").write_text("\n".join(SNIPPET.findall(page.read_text("utf-8"))), "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    import_module(f"snippets_of_{page.stem}")
    assert not [
        str(warning.message) for warning in recwarn if issubclass(warning.category, UserWarning | RuntimeWarning)
    ]


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    result = doctest.testmod(import_module(name))
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", [*ti.__all__, "bayesopt", "plots"])
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(ti, name).__doc__
    assert any(name in page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
