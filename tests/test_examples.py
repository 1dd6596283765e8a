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


@needs_data
def test_the_worth_from_training_rows_holds_on_test_rows(run):
    for estimate, on_test_rows in run("grid_worth")["results"].values():
        assert 1 / 1.5 < estimate / on_test_rows < 1.5


def test_the_paper_figure_shows_the_counter_example(run):
    results = run("paper")["results"]
    for measured, _, bound, _ in results.values():
        assert not (bound > measured).any()
    measured, _, _, printed = results["The counter-example: no noise"]
    assert (printed > 1000 * measured).all()


def test_the_diagnostics_tour(run, capsys):
    run("diagnostics_tour")
    assert "The symmetry is worth" in capsys.readouterr().out


def test_both_ways_of_choosing_hyperparameters_get_below_the_noise(run):
    assert all(sum(values) / len(values) < 0.1 for values in run("choosing_hyperparameters")["errors"].values())


def test_wide_networks_approach_their_kernel(run):
    results = run("wide_networks")["results"]
    for name in ("empirical kernel", "plain", "augmented", "symmetrised"):
        assert 4 < results[name][0] / results[name][-1] < 16  # 64 times the width should give 8
    assert results["measured"][-1] == pytest.approx(results["predict_gap"][-1], rel=0.3)


def test_digits(run):
    errors = run("digits")["errors"]
    assert errors["invariant"][0] < errors["plain"][-1]
    assert errors["invariant"][-1] < 0.05


@needs_data
def test_rotations_help_on_raw_coordinates(run):
    plain, invariant, inverse_distances = run("ethanol_coordinates")["errors"].values()
    assert inverse_distances < invariant < plain
