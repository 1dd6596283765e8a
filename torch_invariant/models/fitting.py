"""Hyperparameters by marginal likelihood."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import gpytorch
import numpy as np
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from ..groups.columns import is_count
from ..kernels.prediction import with_exact_solves
from ..linalg.cholesky import noting_jitter
from ..progress import progress_bar
from .coordinates import Coordinates
from .lbfgs import LEAST_GAIN, minimize
from .reading import check_finite

Loss = Callable[[], Tensor]


@dataclass(frozen=True)
class FitResult:
    """The outcome of fitting hyperparameters.

    Attributes:
        converged: whether the optimiser stopped because no step gave a gain that matters.
        loss: the negative log marginal likelihood, priors included, divided by the number of training values.
        evaluations: how often the likelihood and its gradient were computed, over all starts.
        message: why the optimiser stopped.
    """

    converged: bool
    loss: float
    evaluations: int
    message: str


def fit(
    model: ExactGP, *, restarts: int = 0, max_iterations: int = 500, seed: int = 0, progress: bool = True
) -> FitResult:
    """Maximise the marginal likelihood of any ``ExactGP`` by L-BFGS, and leave it in eval mode.

    Solves are by Cholesky at every size. Priors, constraints and frozen parameters are honoured. An error or an
    interrupt leaves the model as it was.

    Args:
        model: a GPyTorch ``ExactGP`` with finite training data. Its parameters are changed in place.
        restarts: the number of further runs, from random points around the start. The best run is kept.
        max_iterations: the most L-BFGS iterations in each run.
        seed: for the random points.
        progress: show a progress bar once the fit has taken five seconds.

    Returns:
        A ``FitResult``, which says whether the best run converged, and at what loss.

    >>> from torch_invariant import InvariantGP, groups
    >>> x = torch.linspace(0, 3, 12, dtype=torch.float64)
    >>> model = InvariantGP(x, x.cos() + 0.05 * (40 * x).sin(), groups.SignFlips(1))
    >>> fit(model).converged, model.training
    (True, False)
    """
    _check(model, restarts, max_iterations)
    return fit_to_loss(model, partial(negative_log_likelihood, model), restarts, max_iterations, seed, progress)


def fit_to_loss(
    model: gpytorch.Module,
    loss: Loss,
    restarts: int = 0,
    max_iterations: int = 500,
    seed: int = 0,
    progress: bool = True,
) -> FitResult:
    """What ``fit`` does, for any module and any loss of its parameters."""
    before = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    was_training = model.training
    model.train()
    try:
        with progress_bar("Fitting", "steps", shown=progress) as bar:
            result = _fit(model, loss, restarts, max_iterations, np.random.default_rng(seed), bar)
    except BaseException:
        for parameter, value in before:
            parameter.data.copy_(value)
        model.train(was_training)
        raise
    model.eval()
    return result


def log_evidence(model: ExactGP, result: FitResult) -> float:
    """The marginal likelihood, charged for its fitted hyperparameters as by the Bayesian information criterion."""
    count = model.train_targets.numel()
    fitted = sum(value.numel() for value in model.parameters() if value.requires_grad)
    return -count * result.loss - fitted * math.log(count) / 2


def negative_log_likelihood(model: ExactGP) -> Tensor:
    """GPyTorch's training loss, with exact solves. Extra leading dimensions of the targets share one factor."""
    inputs, targets = model.train_inputs, model.train_targets
    marginal = with_exact_solves(model.likelihood(with_exact_solves(model(*inputs)), *inputs))
    errors = targets - marginal.mean
    if len(marginal.event_shape) == 2:  # several tasks
        errors = (errors if marginal._interleaved else errors.mT).flatten(-2)
    covariance = marginal.lazy_covariance_matrix
    columns = errors.reshape(-1, *covariance.shape[:-1]).movedim(0, -1)
    quadratic, logdet = covariance.inv_quad_logdet(columns, logdet=True)
    total = -(quadratic.sum() + columns.shape[-1] * logdet.sum() + errors.numel() * math.log(2 * math.pi)) / 2
    total = total + sum(term.loss(*inputs).sum() for term in model.added_loss_terms())
    return -(total + log_prior(model)) / errors.numel()


def log_prior(model: gpytorch.Module) -> Tensor | int:
    return sum(prior.log_prob(read(module)).sum() for _, module, prior, read, _ in model.named_priors())


def _check(model: ExactGP, restarts: int, max_iterations: int) -> None:
    if not isinstance(model, ExactGP) or model.train_inputs is None or model.train_targets is None:
        raise TypeError(f"fit takes a GPyTorch ExactGP with training data; found {type(model).__name__}.")
    if not is_count(restarts, least=0) or not is_count(max_iterations):
        raise ValueError(
            f"restarts must be a whole number from 0, and max_iterations from 1; found {restarts!r} and "
            f"{max_iterations!r}."
        )
    for values in (*model.train_inputs, model.train_targets):
        check_finite("The model's training data", values)


@torch.enable_grad()
def _fit(
    model: gpytorch.Module, loss: Loss, restarts: int, max_iterations: int, random: np.random.Generator, bar: tqdm
) -> FitResult:
    coordinates = Coordinates(model)
    if not coordinates.parameters:
        return FitResult(True, loss().item(), 1, "no parameter is trainable")
    objective = _Objective(loss, coordinates, bar)
    limits = coordinates.limits()
    start = coordinates.read().clip(*limits)
    others = (start + random.standard_normal((restarts, len(start)))).clip(*limits)
    runs = [objective.minimize(point, limits, max_iterations) for point in (start, *others)]
    best = min(runs, key=lambda run: run.loss)
    coordinates.write(best.position)
    return FitResult(best.converged, best.loss, objective.evaluations, best.message)


@dataclass
class _Run:
    position: np.ndarray
    loss: float = math.inf
    converged: bool = False
    message: str = ""


class _Objective:
    def __init__(self, loss: Loss, coordinates: Coordinates, bar: tqdm) -> None:
        self.loss, self.coordinates, self.bar = loss, coordinates, bar
        self.evaluations, self.starts_singular = 0, False

    def minimize(self, start: np.ndarray, limits: np.ndarray, max_iterations: int) -> _Run:
        run = _Run(start)
        outcome = minimize(partial(self._evaluate, run=run), start, limits, max_iterations)
        if outcome.success:
            run.converged, run.message = True, "no further step gains"
        elif outcome.status == 1:
            run.message = f"it reached max_iterations={max_iterations}"
        elif self._rounding(run) > LEAST_GAIN:  # as with noise-free, smooth targets
            run.converged, run.message = True, "further gains are lost in rounding"
        else:
            run.message = "the line search failed; check that the kernel is smooth in its parameters"
        return run

    def _rounding(self, run: _Run) -> float:
        """How far the loss jumps over a step that is too short to change it."""
        step = 64 * torch.finfo(self.coordinates.parameters[0].dtype).eps
        return max(abs(self._evaluate(run.position + k * step, replace(run))[0] - run.loss) for k in (-1, 1))

    def _evaluate(self, position: np.ndarray, run: _Run) -> tuple[float, np.ndarray]:
        self.evaluations += 1
        gradient_of = self.coordinates.write(position)
        try:
            with noting_jitter() as jitter:
                loss = self.loss()
            self.starts_singular |= bool(jitter) and self.evaluations == 1
            if jitter and not self.starts_singular:
                raise NotPSDError("Rounding has outgrown the noise, so the variances here would mean nothing.")
            value, gradient = loss.item(), gradient_of(loss)
            if not np.isfinite(value) or not np.isfinite(gradient).all():
                raise NanError("The likelihood or its gradient is not finite. Check the kernel and its priors.")
        except (NanError, NotPSDError, ValueError):
            if self.evaluations == 1:
                raise
            # A step too far. A finite loss makes the line search step back; an infinite one would end it.
            return min(run.loss, 1e300) + 1, np.zeros_like(position)
        if value < run.loss:
            run.position, run.loss = position.copy(), value
        self.bar.set_postfix(loss=f"{run.loss:.5f}", refresh=False)
        self.bar.update()
        return value, gradient
