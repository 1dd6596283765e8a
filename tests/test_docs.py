"""Every Python snippet in the manual runs, each page from top to bottom, and so does every docstring's."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
from functools import cached_property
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
# These only implement a hook of GPyTorch, torch or ASE, or one of our own.
HOOKS = {
    *("expand_batch", "extra_repr", "forward", "num_outputs_per_input", "prediction_strategy"),
    *("calculate", "calculation_required", "get_property"),
    *("batched", "expression", "leaf", "on", "selected"),
}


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


def _is_ours(definition):
    return definition.__module__.startswith("torch_invariant")


def _public_definitions():
    """The name, the object and the docstring of each public function, class, method and property."""
    modules = [ti, ti.bayesopt, ti.diagnostics, ti.groups, ti.molecules, ti.ntk, ti.plots, ti.solvers]
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    exported["torch_invariant.molecules.Calculator"] = ti.molecules.Calculator
    for name, definition in exported.items():
        if not inspect.ismodule(definition):
            yield name, definition, definition.__doc__
        if inspect.isclass(definition):
            yield from _public_members(name, definition)


def _public_members(class_name, cls):
    owners = [owner for owner in cls.__mro__ if _is_ours(owner)]
    for name in sorted({name for owner in owners for name in vars(owner)} - HOOKS):
        if name.startswith("_") and name != "__call__":
            continue
        versions = [vars(owner)[name] for owner in owners if name in vars(owner)]
        member = versions[0]
        if inspect.isfunction(member) or isinstance(member, property | cached_property):
            # An override may leave its docstring to the base class.
            yield f"{class_name}.{name}", member, next((each.__doc__ for each in versions if each.__doc__), None)


def _section(docstring, title):
    match = re.search(rf"^{title}:\n((?:    .*\n)+)", inspect.cleandoc(docstring) + "\n", re.MULTILINE)
    return match[1] if match else ""


def _described(docstring, title):
    return set(re.findall(r"^    \*{0,2}(\w+): \S", _section(docstring, title), re.MULTILINE))


def _docstring_faults(definition, docstring):
    if not docstring:
        yield "has no docstring"
        return
    if dataclasses.is_dataclass(definition):
        expected = {field.name for field in dataclasses.fields(definition)}
        described = _described(docstring, "Args") | _described(docstring, "Attributes")
    else:
        function = definition.__init__ if inspect.isclass(definition) else definition
        if not inspect.isfunction(function):  # a property, or the constructor of a warning, an error or a tuple
            return
        signature = inspect.signature(function)
        expected = signature.parameters.keys() - {"self"}
        described = _described(docstring, "Args")
        if signature.return_annotation is not None and not _section(docstring, "Returns"):
            yield "has no Returns section"
    yield from (f"does not describe {name}" for name in sorted(expected - described) if not name.startswith("_"))
    yield from (f"describes {name}, which it does not have" for name in sorted(described - expected))


def test_public_docstrings_describe_every_argument_and_result():
    faults = [
        f"{name} {fault}"
        for name, definition, docstring in _public_definitions()
        for fault in _docstring_faults(definition, docstring)
    ]
    assert not faults, "\n".join(faults)
