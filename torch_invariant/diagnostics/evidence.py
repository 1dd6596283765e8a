"""Whether a symmetry holds, and which of several does."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import RBFKernel
from torch import Tensor

from ..groups.group import Group
from ..kernels import ResidualKernel, tie_lengthscales
from ..models.fitting import fit, log_evidence
from ..models.gp import InvariantGP
from ..models.reading import read_count, read_sample, read_targets
from ..models.starting import column_spreads
from ..progress import progress_bar
from .samples import generator, looks_invariant, some_rows, symmetrized

LEAST_ROWS = 10
_DRAWS = 9_999
_LENGTHSCALES = (0.25, 0.5, 1.5)  # as shares of the distance between typical points
_OVERLAP = 0.05  # the least share of rows whose nearest neighbour is another row's image
_IMAGES = 24


class InconclusiveWarning(UserWarning):
    """The inputs cannot show whether the symmetry holds."""


@dataclass(frozen=True)
class SymmetryTest:
    """The result of ``symmetry_test``.

    Attributes:
        pvalue: the p-value for the hypothesis that the target is invariant. It is at least 1e-4, and it is 1 if the
            data cannot tell.
        conclusive: False if the data cannot tell, because almost no row lies near an image of another.
        note: why the data cannot tell, or an empty string.
    """

    pvalue: float
    conclusive: bool = True
    note: str = ""


class Candidate(NamedTuple):
    group: Group | None
    log_evidence: float


class Ranking(tuple[Candidate, ...]):
    """The result of ``select_group``: a tuple of candidates, from the best down. It prints as a table.

    Each candidate is a named pair ``(group, log_evidence)``, whose group is None for no symmetry. A lead of 5 in log
    evidence is strong.
    """

    @property
    def best(self) -> Group | None:
        """The group with the highest evidence, or None if the model with no symmetry has it."""
        return self[0].group

    def __str__(self) -> str:
        return "\n".join(f"{value - self[0].log_evidence:9.1f}  {group or 'no symmetry'}" for group, value in self)


def symmetry_test(x: Any, y: Any, group: Group, *, max_size: int = 2_000, seed: int = 0) -> SymmetryTest:
    """Test whether the target is invariant under a group.

    The test fits an invariant GP and whitens its errors. It then asks whether they follow a function that averages to 0
    over the group more closely than they do when given random signs.

    Args:
        x: inputs of shape (n, d) with n ≥ 10. They need not be invariant in distribution.
        y: targets of shape (n,).
        group: the symmetry to test, with more than one element.
        max_size: the test uses at most this many random rows.
        seed: for the choice of rows and the random signs.

    Returns:
        A ``SymmetryTest``, whose small ``pvalue`` is evidence against the symmetry. If the data cannot tell, you also
        get an ``InconclusiveWarning``.

    >>> from torch_invariant import diagnostics, groups
    >>> x = diagnostics.sample_cube(60, 2)
    >>> symmetry_test(x, x[:, 0], groups.Symmetric(2)).pvalue < 0.01
    True
    """
    x, group = read_sample(x, group, LEAST_ROWS)
    rows = some_rows(len(x), read_count("max_size", max_size, LEAST_ROWS), seed)
    result = examine(x[rows], read_targets(y, x)[rows], group, seed)
    if not result.conclusive:
        warnings.warn(result.note, InconclusiveWarning, stacklevel=2)
    return result


def examine(x: Tensor, y: Tensor, group: Group, seed: int) -> SymmetryTest:
    if group.order == 1:
        raise ValueError("There is no symmetry to test. Name a group with more than one element.")
    if not _orbits_overlap(x, group):
        note = (
            f"The data cannot tell whether {group!r} holds: almost no row lies near an image of another (are they "
            "sorted?), so an invariant function can fit any targets. Evaluate some images of your rows."
        )
        return SymmetryTest(1.0, False, note)
    model = InvariantGP(x, y, group)
    fit(model)
    with torch.no_grad():
        values, vectors = torch.linalg.eigh(model.covar_module(x).to_dense())
        # The symmetric root keeps each error near its own row, so the noise may differ from place to place.
        whitener = vectors / (values.clamp_min(0) + model.likelihood.noise).sqrt() @ vectors.T
        errors = whitener @ (y - model.mean_module.constant)
        signs = torch.as_tensor(generator(seed).choice([-1.0, 1.0], (1 + _DRAWS, len(x)))).to(x)
        signs[0] = 1
        scores, spreads = [], column_spreads(x, group)
        for share in _LENGTHSCALES:
            base = RBFKernel(ard_num_dims=x.shape[1]).to(x)
            base.lengthscale = share * x.shape[1] ** 0.5 * spreads
            residual = ResidualKernel(tie_lengthscales(base, group), group)(x).to_dense()
            pairs = (errors[:, None] * (whitener @ residual @ whitener) * errors).fill_diagonal_(0)
            scores.append((((signs @ pairs) * signs).sum(1) / pairs.norm()).nan_to_num(0))
    best = torch.stack(scores).amax(0)
    return SymmetryTest((best >= best[0]).double().mean().item())


def select_group(
    x: Any, y: Any, candidates: Iterable[Group | None], *, max_size: int = 2_000, seed: int = 0
) -> Ranking:
    """Rank some groups, and no symmetry, by the evidence for the default ``InvariantGP`` with each.

    The log evidence is the log marginal likelihood, less half the logarithm of the number of rows for each
    hyperparameter.

    Args:
        x: inputs of shape (n, d) with n ≥ 10.
        y: targets of shape (n,).
        candidates: a list of groups. None, for no symmetry, is always added.
        max_size: the GPs are fitted to at most this many random rows.
        seed: for the choice of rows.

    Returns:
        A ``Ranking``, whose ``best`` is the group with the highest evidence.

    >>> from torch_invariant import diagnostics, groups
    >>> x = diagnostics.sample_cube(40, 3)
    >>> y = x[:, :2].prod(-1) + x[:, 2] + 0.01 * diagnostics.sample_gaussian(40, 1, seed=1)[:, 0]
    >>> select_group(x, y, [groups.Symmetric([0, 1]), groups.Symmetric([1, 2])]).best
    Symmetric([0, 1])
    """
    if isinstance(candidates, Group):
        raise TypeError("candidates must be a list of groups; found one group. Put it in brackets.")
    samples = {group: read_sample(x, group, LEAST_ROWS) for group in (*candidates, None)}
    x = samples[None][0]
    rows, y = some_rows(len(x), read_count("max_size", max_size, LEAST_ROWS), seed), read_targets(y, x)
    models = {group: InvariantGP(x[rows], y[rows], resolved) for group, (_, resolved) in samples.items()}
    ranked = (Candidate(g, log_evidence(m, fit(m))) for g, m in progress_bar("Comparing", "groups", models.items()))
    return Ranking(sorted(ranked, key=lambda candidate: -candidate.log_evidence))


def _orbits_overlap(x: Tensor, group: Group) -> bool:
    images = symmetrized(x, group, 0, _IMAGES * len(x)).view(-1, *x.shape)
    if (images == x).all():
        return False
    if looks_invariant(x, group):
        return True
    spreads = column_spreads(x, group)

    def nearest(others: Tensor) -> Tensor:
        return torch.cdist(x / spreads, others / spreads).fill_diagonal_(math.inf).amin(1)

    nearer = torch.stack([nearest(copy) for copy in images]).amin(0) < nearest(x) * (1 - 1e-6) - 1e-6
    return bool(nearer.sum() >= _OVERLAP * len(x))
