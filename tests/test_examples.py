import os
import re
import runpy
from pathlib import Path

import numpy as np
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


@needs_data
def test_a_force_field_for_ethanol(run):
    results = run("force_field")
    field, frame = results["field"], results["test"]["coords"][0]
    assert results["errors"].mean() < 0.7
    assert 0.88 <= results["coverage"] <= 0.99
    assert np.ptp(results["totals"]) < 0.005
    assert results["relaxed"]
    (energy, forces), steps = field.predict(frame), 1e-4 * np.eye(27).reshape(27, 9, 3)
    slopes = (field.predict(frame + steps)[0] - field.predict(frame - steps)[0]) / 2e-4
    np.testing.assert_allclose(-slopes, forces.ravel(), atol=1e-4)
    order = [0, 1, 2, 4, 3, 6, 5, 7, 8]
    moved_energy, moved_forces = field.predict(frame[order, ::-1] + 1)
    assert moved_energy == pytest.approx(energy, abs=1e-7)
    np.testing.assert_allclose(moved_forces, forces[order, ::-1], atol=1e-7)


@needs_data
def test_the_grid_data_pick_their_own_symmetry(run):
    results = run("grid_groups")
    assert results["ranking"].best == results["true"]
    assert results["pvalues"][results["delays_alone"]] < 0.01 < results["pvalues"][results["true"]]


def test_classification(run):
    errors = run("classification")["errors"]
    assert errors["invariant"] < min(errors["plain"], 0.1)


def test_bayesian_optimisation(run):
    plain, invariant = run("bayesian_optimisation")["regrets"].values()
    assert invariant[-1] < plain[-1]


def test_several_machines_on_one(run, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "4000", "50"])
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    assert run("several_machines")["error"] < 0.1
