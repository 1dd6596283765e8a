"""One short summary of what a symmetry does for a fitted model."""

import html
import textwrap
from dataclasses import dataclass, replace
from typing import Any

from ..groups.group import Group
from ..groups.listing import spell_count
from ..kernels.invariant import NotCommutingError
from .bounds import gap_bound
from .curves import LEAST_POINTS, MAX_SIZE, Worth, noise_variance_of, worth_of
from .dimension import EffectiveDimension, effective_dimension
from .evidence import SymmetryTest, examine
from .fitted import Fitted, count_targets, read_model
from .gap import Gap, held_out_gaps
from .parts import kernel_parts
from .samples import looks_invariant, some_rows

_CONTRADICTED = 0.005


@dataclass(frozen=True, repr=False)
class Report:
    """A summary of what a symmetry does for a model. It prints as text, and as a table in a notebook.

    A figure that does not apply is None, and ``notes`` says why. A gap is the mean squared error that averaging over
    the group removes from a model with the fitted kernel and ridge, but no symmetry.

    Attributes:
        title: a line that names the group, its order and the number of training points.
        worth: the ``Worth``, which says how many times the data the symmetry is worth.
        measured_gap: the ``Gap`` as measured by leaving out one point at a time.
        test: the ``SymmetryTest`` of whether the symmetry holds, or None.
        predicted_gap: the ``Gap`` as the kernel's spectrum predicts it, or None.
        gap_bound: the proven lower bound on the mean gap at the fitted noise, as a ``Gap``, or None.
        effective_dimension: the ``EffectiveDimension`` of the fitted kernel, or None.
        notes: caveats, and the reasons why figures were left out.
    """

    title: str
    worth: Worth
    measured_gap: Gap
    test: SymmetryTest | None
    predicted_gap: Gap | None = None
    gap_bound: Gap | None = None
    effective_dimension: EffectiveDimension | None = None
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = self._rows()
        width = max(len(label) for label, _ in rows)
        table = "\n".join(f"  {label:<{width}}  {value}" for label, value in rows)
        paragraphs = [textwrap.fill(text, 80) for text in (self.title, self._verdict(), *self.notes)]
        return "\n\n".join([*paragraphs[:2], table, *paragraphs[2:]])

    def _repr_html_(self) -> str:
        def tag(name: str, text: str) -> str:
            # A notebook would also read the text between two dollar signs as a formula.
            return f'<{name} style="text-align: left">{html.escape(text).replace("$", "<span>$</span>")}</{name}>'

        table = "".join(f"<tr>{tag('td', label)}{tag('td', value)}</tr>" for label, value in self._rows())
        notes = "".join(tag("p", note) for note in self.notes)
        return f"<div>{tag('h4', self.title)}{tag('p', self._verdict())}<table>{table}</table>{notes}</div>"

    def _verdict(self) -> str:
        worth = self.worth
        if self.test and self.test.pvalue < _CONTRADICTED:
            return (
                f"The data contradict this symmetry (p = {self.test.pvalue:.2g}). Only a soft model is safe with it. "
                f"The model is worth {worth} of one with no symmetry."
            )
        if worth.high < 1:
            return f"The symmetry makes predictions worse: it is worth {worth}. Check that it holds."
        if worth.low <= 1:
            return f"The data do not show whether the symmetry helps: it is worth {worth}."
        return (
            f"The symmetry is worth {worth}. With it, {worth.size / worth.value:,.0f} points predict as well as "
            f"{worth.size:,} do without."
        )

    def _rows(self) -> list[tuple[str, str]]:
        rows = [
            (f"cross-validated RMSE from {self.worth.size:,} points", f"{self.worth.invariant_error**0.5:.3g}"),
            ("the same with no symmetry", f"{self.worth.plain_error**0.5:.3g}"),
            ("gap: squared error that averaging a plain model removes", f"{self.measured_gap.value:.2g}"),
        ]
        if self.test and self.test.conclusive:
            rows.append(("p-value for the symmetry being exact", f"{self.test.pvalue:.2g}"))
        if self.predicted_gap:
            rows.append(("the gap as the kernel's spectrum predicts it", f"{self.predicted_gap.value:.2g}"))
        if self.gap_bound:
            rows.append(("its proven lower bound, at the fitted noise", f"{self.gap_bound.value:.2g}"))
        if dimension := self.effective_dimension:
            share = 100 * dimension.residual / (dimension.total or 1)
            rows.append(("effective dimension that the symmetry removes", f"{share:.3g}%"))
        return rows


def report(
    model: Any, group: Group | None = None, *, target: int = 0, max_size: int = MAX_SIZE, seed: int = 0
) -> Report:
    """Summarise what the symmetry is worth to a fitted model.

    It refits the model some thirty times, on subsets of the training data. It needs at least 10 training points.

    Args:
        model: a fitted ``GPRegressor``, ``KernelRidge`` or ``InvariantGP``, or another ``ExactGP`` with one kernel, a
            constant mean and Gaussian noise. A Nyström model is refused, since it keeps no training data.
        group: the symmetry to ask about, for a model that has none. By default it is the model's own.
        target: which target to take, counting from 0, if the model has several.
        max_size: the most training points in a subset, and the most on which the gaps and the test are computed.
        seed: for the folds, the subsets and the other random choices.

    Returns:
        A ``Report``. Print it to read the verdict and the figures.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant import KernelRidge, diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> summary = report(KernelRidge(groups.Symmetric(3), RBFKernel()).fit(x, x.prod(-1)))
    >>> summary.title
    'Symmetric([0, 1, 2]), of order 6, on 40 training points'
    >>> summary.worth.value > 1
    True
    """
    fitted = read_model(model, group, target)
    named = group or getattr(model, "group", None) or fitted.group
    title = f"{named!r}, of order {spell_count(fitted.group.order)}, on {len(fitted.x):,} training points"
    title += f" (target {target} of {count_targets(model)}, counting from 0)" if count_targets(model) > 1 else ""
    worth = worth_of(fitted, max_size, seed)
    rows = some_rows(len(fitted.x), max(max_size, LEAST_POINTS), seed)
    notes = [f"The gaps are for {len(rows):,} of the points."] if len(rows) < len(fitted.x) else []
    fitted = replace(fitted, x=fitted.x[rows], y=fitted.y[rows])
    kernels = kernel_parts(fitted.kernel, fitted.group, fitted.x, None)
    centred = fitted.y - fitted.intercept
    measured, predicted = held_out_gaps(kernels, fitted.group, fitted.x, centred, fitted.alpha, seed)
    theory = _theory(fitted, predicted, seed, notes)
    return Report(title, worth, measured, _test(fitted, seed, notes), notes=tuple(notes), **theory)


def _test(model: Fitted, seed: int, notes: list[str]) -> SymmetryTest | None:
    try:
        test = examine(model.x, model.y, model.group, seed)
    except ValueError:
        notes.append("Whether the symmetry holds was not tested, since the test's kernel has no average over it.")
        return None
    notes.extend(filter(None, [test.note]))
    return test


def _theory(model: Fitted, predicted: Gap, seed: int, notes: list[str]) -> dict[str, Any]:
    """The figures whose assumptions hold. For the others it adds to ``notes``."""
    arguments = model.kernel, model.group, model.x
    try:
        dimension = effective_dimension(*arguments, seed=seed)
    except NotCommutingError:
        notes.append(
            "The kernel does not commute with the group, so the theory does not apply and the gap is only measured. "
            "tie_lengthscales gives a kernel that does."
        )
        return {}
    if not looks_invariant(model.x, model.group):
        notes.append(
            "The training inputs are not distributed like their images (are they sorted?), so the gap is only "
            "measured. It is the gain on those images. The gain on inputs like your own is what the RMSE shows."
        )
        return {"effective_dimension": dimension}
    noise = noise_variance_of(model)
    bound = gap_bound(*arguments, n=len(model.x), alpha=model.alpha, noise_variance=noise, seed=seed)
    notes.extend(filter(None, [bound.note]))
    return {"effective_dimension": dimension, "predicted_gap": predicted, "gap_bound": bound}
