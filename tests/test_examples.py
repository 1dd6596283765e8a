import os
import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
needs_data = pytest.mark.skipif(
    not Path(os.environ.get("TORCH_INVARIANT_DATA", "no data")).is_dir(), reason="TORCH_INVARIANT_DATA names no folder"
)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs an example in an empty folder, and returns its variables."""
    if "TORCH_INVARIANT_DATA" in os.environ:
        monkeypatch.setenv("TORCH_INVARIANT_DATA", os.path.abspath(os.environ["TORCH_INVARIANT_DATA"]))
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def test_the_demo_shows_a_gain_and_saves_a_plot(run, capsys):
    run("demo")
    plain, invariant = map(float, re.findall(r"RMSE (\S+)", capsys.readouterr().out))
    assert invariant < plain / 3
    assert Path("demo.png").stat().st_size


@needs_data
def test_grid_stability(run):
    results = run("grid_stability")["results"]
    rmse, coverage, change = results["invariant"]
    assert rmse <= 0.0062 < results["plain"][0]
    assert 0.9 <= coverage <= 0.98
    assert change < 1e-14


@needs_data
def test_ethanol_energies(run):
    results = run("ethanol_energies")["results"]
    error, change = results["invariant"]
    assert error <= 0.25 < results["plain"][0]
    assert change < 1e-9


def test_an_example_says_where_to_get_its_data(run, monkeypatch):
    monkeypatch.delenv("TORCH_INVARIANT_DATA", raising=False)
    with pytest.raises(SystemExit, match="Download it from"):
        run("grid_stability")
