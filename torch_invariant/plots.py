"""Pictures of the diagnostics. Each draws on the Matplotlib axes that it is given, or on new ones, and returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor

from .diagnostics import Eigensystem, LearningCurves, Parts
from .diagnostics.fitted import Fitted, read_model
from .diagnostics.functions import split_fitted
from .diagnostics.samples import symmetrized
from .groups.columns import is_count, position
from .groups.group import Group

try:
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("Plots need Matplotlib. Install it with: pip install matplotlib") from error

__all__ = ["learning_curves", "posterior", "spectra", "split"]

_COLOURS = Parts("0.35", "tab:blue", "tab:orange")
_STEPS = 150
_MOST_IMAGES = 48


def spectra(spectrum: Parts[Eigensystem], ax: Axes | None = None) -> Axes:
    """Plot the eigenvalues of a kernel ``k``, its invariant part ``k̄`` and its residual ``k⊥``, on logarithmic axes.

    Args:
        spectrum: the result of ``diagnostics.spectrum``.
        ax: the Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import diagnostics, groups
    >>> ax = spectra(diagnostics.spectrum(RBFKernel(), groups.Symmetric(2), diagnostics.sample_cube(50, 2)))
    >>> ax.get_ylabel()
    'eigenvalue'
    >>> plt.close(ax.figure)
    """
    ax = _axes(ax)
    labels = "$k$", r"invariant, $\bar k$", r"residual, $k^\perp$"
    for part, colour, label in zip(spectrum, _COLOURS, labels, strict=True):
        values = part.eigenvalues.numpy(force=True)
        ax.loglog(np.arange(1, len(values) + 1), values, ".-", markersize=3, linewidth=1, color=colour, label=label)
    ax.set(xlabel="rank", ylabel="eigenvalue")
    ax.legend()
    return ax


def learning_curves(curves: LearningCurves, ax: Axes | None = None) -> Axes:
    """Plot the errors with and without the symmetry, and the measured gap beside its prediction and its bound.

    Args:
        curves: the result of ``diagnostics.learning_curves``.
        ax: the Matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The axes.
    """
    ax = _axes(ax)
    for values, style, colour, label in (
        (curves.plain, "o-", _COLOURS.total, "plain"),
        (curves.invariant, "o-", _COLOURS.invariant, "invariant"),
        (curves.measured_gap, ".-", _COLOURS.residual, "gap, measured"),
        (curves.predicted_gap, "--", _COLOURS.residual, "gap, predicted"),
        (curves.gap_bound, ":", _COLOURS.residual, "gap, lower bound"),
    ):
        if values is not None and values.any():
            ax.loglog(curves.sizes, values, style, color=colour, label=label)
    ax.set(xlabel="training points", ylabel="mean squared error", title=f"Worth {curves.worth}")
    ax.legend()
    return ax


def split(
    model: Any,
    ax: Any = None,
    *,
    group: Group | None = None,
    columns: Sequence[int | str] | None = None,
    target: int | None = None,
) -> Any:
    """Plot a fitted function, its average over the group, and the difference between the two.

    Along one column they are three lines on the same axes. Over two columns they are three colour maps.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        ax: the Matplotlib axes to draw on, or three of them for two columns. By default a new figure is made.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        columns: the one or two input columns to draw, by position or name. Any others stay at their mean. By default
            all are drawn, which needs a model with one or two columns.
        target: which target to take, counting from 0. It is required if the model has several.

    Returns:
        The axes, or all three for two columns.
    """
    fitted = read_model(model, group, target)
    view, labels = _Slice(model, fitted, columns), ("$f$", r"$\bar f$", r"$f^\perp$")
    parts = [view.shaped(function(view.points)) for function in split_fitted(fitted)]
    if len(view.columns) == 1:
        ax = _axes(ax)
        for values, colour, label in zip(parts, _COLOURS, labels, strict=True):
            ax.plot(*view.ticks, values, color=colour, label=label)
        view.scatter(ax, fitted.x, fitted.y, color=_COLOURS.total, label="data")
        ax.legend()
        return ax
    ax = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")[1] if ax is None else ax
    if np.size(ax) != 3:
        raise ValueError("A split in two dimensions needs three axes, as from plt.subplots(1, 3).")
    reach = np.abs(parts[2]).max() or 1.0
    shared = {"vmin": parts[0].min(), "vmax": parts[0].max()}
    styles = shared, shared, {"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}
    for axes, values, label, style in zip(np.ravel(ax), parts, labels, styles, strict=True):
        view.shade(axes, values, **style)
        view.scatter(axes, fitted.x, fitted.y, size=6, color="black")
        axes.set_title(label)
    return ax


@torch.no_grad()
def posterior(
    model: Any, ax: Axes | None = None, *, columns: Sequence[int | str] | None = None, target: int | None = None
) -> Axes:
    """Plot the posterior mean of a GP, and along one column also the 95% band of the function, without the noise.

    If every column is drawn, the training points and their orbits are shown too.

    Args:
        model: a fitted ``GPRegressor``, or a GP in eval mode. It must have a symmetry, and not use Nyström.
        ax: the Matplotlib axes to draw on. By default a new figure is made.
        columns: the one or two input columns to draw, by position or name. Any others stay at their mean. By default
            all are drawn, which needs a model with one or two columns.
        target: which target to take, counting from 0. It is required if the model has several.

    Returns:
        The axes.
    """
    fitted, gp = read_model(model, None, target), getattr(model, "model_", model)
    gp = gp.models[target or 0] if hasattr(gp, "models") else gp
    if not isinstance(gp, ExactGP) or gp.training:
        raise TypeError("Only a fitted GPRegressor, or a GP in eval mode, has a posterior. Try plots.split.")
    view, ax = _Slice(model, fitted, columns), _axes(ax)
    normal = gp(view.points.to(gp.train_targets))
    mean = view.shaped(normal.mean)
    if len(view.columns) == 1:
        band = 1.96 * view.shaped(normal.stddev)
        ax.plot(*view.ticks, mean, color=_COLOURS.invariant, label="mean")
        ax.fill_between(view.ticks[0], mean - band, mean + band, color=_COLOURS.invariant, alpha=0.2, label="95%")
    else:
        view.shade(ax, mean)
    targets = fitted.y.repeat(len(view.images) // len(fitted.y))
    view.scatter(ax, fitted.x, fitted.y, color="black", label="data")
    view.scatter(ax, view.images, targets, facecolors="none", edgecolors="black", label="their orbits")
    if view.shows_data or len(view.columns) == 1:
        ax.legend()
    return ax


class _Slice:
    """A grid along one or two columns that covers the data and their images."""

    def __init__(self, model: Any, fitted: Fitted, columns: Sequence[int | str] | None) -> None:
        width = fitted.x.shape[1]
        names = list(getattr(model, "feature_names_in_", [f"column {column}" for column in range(width)]))
        self.columns = [
            position(c, names) if isinstance(c, str) else c for c in (range(width) if columns is None else columns)
        ]
        known = all(is_count(column, least=0) and column < width for column in self.columns)
        if not known or len(self.columns) not in (1, 2) or len(set(self.columns)) < len(self.columns):
            raise ValueError(f"Choose one or two of the columns 0 to {width - 1} to draw, as in columns=[0, 1].")
        self.labels = [names[column] for column in self.columns]
        self.images = symmetrized(fitted.x, fitted.group, 0, _MOST_IMAGES * len(fitted.x))
        self.shows_data = len(self.columns) == width  # other points do not lie in the slice
        ends = torch.cat([fitted.x, self.images])[:, self.columns].aminmax(dim=0)
        ranges = zip(ends.min.tolist(), ends.max.tolist(), strict=True)
        self.ticks = [np.linspace(a - (b - a) / 20, b + (b - a) / 20, _STEPS) for a, b in ranges]
        grid = np.stack(np.meshgrid(*self.ticks), axis=-1).reshape(-1, len(self.columns))
        self.points = self.images.mean(0).repeat(len(grid), 1)
        self.points[:, self.columns] = torch.from_numpy(grid).to(self.points)

    def shaped(self, values: Tensor) -> np.ndarray:
        return values.numpy(force=True).reshape([_STEPS] * len(self.columns))

    def shade(self, ax: Axes, values: np.ndarray, **style: Any) -> None:
        ax.figure.colorbar(ax.pcolormesh(*self.ticks, values, rasterized=True, **style), ax=ax)

    def scatter(self, ax: Axes, x: Tensor, y: Tensor, size: int = 18, **style: Any) -> None:
        for axis, label in zip((ax.xaxis, ax.yaxis), self.labels, strict=False):
            axis.set_label_text(label, parse_math=False)
        if self.shows_data:
            coordinates = torch.column_stack([x[:, self.columns], y]).numpy(force=True)
            ax.scatter(coordinates[:, 0], coordinates[:, 1], s=size, zorder=3, **style)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax
