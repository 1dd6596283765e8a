"""Kernel ridge regression in torch: the predictor, and the choice of what the user has left out."""

from dataclasses import dataclass
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.methods import average, unaveraged
from ..groups.canonical import canonical
from ..groups.group import Group
from ..kernels.describe import describe
from ..linalg.choice import prepare
from ..linalg.kernel_operator import KernelOperator
from ..linalg.memory import check_memory
from ..solvers import Exact, SolveResult
from .fitting import FitResult, fit
from .gp import InvariantGP
from .reading import read_points
from .starting import target_spread, with_scale

AVERAGING = ("kernel", "predictor", "none")
_RIDGES_PER_DECADE = 8


@dataclass(frozen=True, eq=False)
class Ridge:
    """All that a ridge regression needs but its data."""

    kernel: Kernel
    group: Group
    averaging: str
    alpha: float
    intercept: Tensor
    """With the shape of one row's targets."""


class RidgePredictor(torch.nn.Module):
    """``k(x, centers) @ weights + intercept``, with ``k`` averaged as ``averaging`` says. Differentiable in ``x``."""

    centers: Tensor
    targets: Tensor
    """At the centres, if those are all the training points."""
    weights: Tensor
    intercept: Tensor

    def __init__(self, ridge: Ridge, centers: Tensor, weights: Tensor, targets: Tensor | None = None) -> None:
        super().__init__()
        self.group, self.base_kernel = ridge.group, ridge.kernel
        self.averaging, self.alpha = ridge.averaging, ridge.alpha
        buffers = {"centers": centers, "targets": targets, "intercept": ridge.intercept, "weights": weights}
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x: Any) -> Tensor:
        matrix = ridge_matrix(self.base_kernel, self.group, self.averaging, self.centers, read_points(x, self.centers))
        return matrix @ self.weights + self.intercept

    def extra_repr(self) -> str:
        return f"group={self.group!r}, alpha={self.alpha:.3g}, averaging={self.averaging!r}"


@torch.no_grad()
def fit_ridge(ridge: Ridge, x: Tensor, y: Tensor, choice: Exact) -> tuple[RidgePredictor, SolveResult]:
    gram = ridge_matrix(ridge.kernel, ridge.group, ridge.averaging, x)
    solver = prepare(gram.add_diagonal(x.new_tensor([ridge.alpha])), choice)
    weights = solver.solve((y - ridge.intercept).reshape(len(y), -1)).reshape(y.shape)
    return RidgePredictor(ridge, x, weights, y).eval(), solver.result


def ridge_matrix(kernel: Kernel, group: Group, averaging: str, x: Tensor, new: Tensor | None = None) -> KernelOperator:
    """The matrix that a model on the points ``x`` trains with, or that it predicts with at ``new`` points."""
    if averaging not in AVERAGING:
        raise ValueError(f"averaging must be one of {AVERAGING}; found {averaging!r}.")
    if kernel.batch_shape or kernel.num_outputs_per_input(x, x) != 1:
        raise ValueError("This model needs a kernel with no batch shape and one output.")
    base, listing = describe(kernel, x), group.on(x.shape[-1])
    if averaging == "none" or (averaging == "predictor" and new is None):
        return KernelOperator.of(unaveraged(base, x.shape[-1]), x if new is None else new, x)
    averaged = average(base, listing, right=averaging == "kernel")
    return KernelOperator.of(averaged, x if new is None else canonical(listing, new), x)


def choose_kernel(x: Tensor, y: Tensor, group: Group, averaged: bool, centre: bool) -> tuple[Kernel, FitResult]:
    """The default kernel, fitted by marginal likelihood to all targets at once, each scaled to variance 1."""
    rows = y.reshape(len(y), -1).T
    rows = rows - rows.mean(-1, keepdim=True) if centre else rows
    rows = rows / target_spread(torch.cat([rows, -rows], dim=-1))[:, None]
    model = InvariantGP(x, rows[0], group)
    if not averaged:  # the tie stays, so that the predictor's average is a single sum
        model = InvariantGP(x, rows[0], None, model.base_kernel)
    model.set_train_data(targets=rows, strict=False)
    model.mean_module.requires_grad_(False).constant = 0.0
    result = fit(model)
    return with_scale(model.base_kernel, model.covar_module.outputscale.item()), result


@torch.no_grad()
def choose_ridge(matrix: KernelOperator, y: Tensor, centre: bool) -> float:
    """The ridge with the least leave-one-out error, from rounding level to well past the largest eigenvalue."""
    check_memory(matrix.shape, matrix.dtype, matrix.device)
    gram, y = matrix.to_dense(), (y - y.mean(0) if centre else y).reshape(len(y), -1)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram)
    largest = eigenvalues[-1].item() if eigenvalues[-1] > 0 else 1.0
    ridges = largest * torch.logspace(3, -15, 18 * _RIDGES_PER_DECADE + 1, dtype=gram.dtype, device=gram.device)
    # Each error is charged for what rounding could hide in it, so that a tiny ridge wins only on merit.
    rounding = 4 * min(max(-eigenvalues[0].item(), torch.finfo(gram.dtype).eps * largest), largest)
    ridges = ridges[ridges >= rounding]
    errors = leave_one_out_errors(eigenvalues, eigenvectors, y / target_spread(y.T), ridges, centre)
    return ridges[(errors * (1 + rounding / ridges)).argmin()].item()


def leave_one_out_errors(eigenvalues: Tensor, eigenvectors: Tensor, y: Tensor, ridges: Tensor, centre: bool) -> Tensor:
    """For each ridge, the mean squared error on each point of the model that was fitted without it.

    With ``centre``, ``y`` (n, targets) has mean 0, and each model takes the mean of its own points as intercept.
    """
    inverse = 1 / (eigenvalues[:, None] + ridges)
    diagonal = eigenvectors.square() @ inverse

    def solve(column: Tensor) -> Tensor:
        return eigenvectors @ (inverse * (column @ eigenvectors)[:, None])

    shift = solve(torch.ones_like(y[:, 0])) / max(len(y) - 1, 1) if centre else 0
    errors = [((solve(column) + shift * column[:, None]) / diagonal).square().mean(0) for column in y.T]
    return torch.stack(errors).mean(0)
