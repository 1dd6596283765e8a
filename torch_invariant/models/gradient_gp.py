"""An invariant GP that observes values, slopes or both."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..averaging.derivatives import Derivatives, Sites
from ..averaging.expansion import Expansion
from ..devices import work_factor
from ..groups.group import Group
from ..kernels.base import Hyperparameter
from ..kernels.describe import describe
from ..linalg.cholesky import Cholesky, factor_in_place, unexplained
from ..linalg.memory import check_memory
from ..progress import progress_bar
from .fitting import log_prior
from .starting import on_log_scale

_BLOCK_NUMBERS = 1 << 21
_MAX_WORK = 2e13
_JITTERS = (1e-13, 1e-11, 1e-9)  # as shares of each observation's own prior variance


class GradientGP(gpytorch.Module):
    """Its targets have a row for each site. It works on features: a map from inputs is the caller's business."""

    value_noise, slope_noise = Hyperparameter(), Hyperparameter()
    points: Tensor
    directions: Tensor
    targets: Tensor
    weights: Tensor
    _factor: Cholesky | None = None
    _expansion: Expansion | None = None

    def __init__(self, kernel: Kernel, group: Group, sites: Sites, targets: Tensor, noise: float = 1e-3) -> None:
        """The scale of ``kernel``, a ``ScaleKernel``, starts from the targets, and each noise as this share of them."""
        super().__init__()
        self.kernel, self.group, self.with_values = kernel, group, sites.with_values
        self.mean = targets[:, 0].mean().item() if sites.with_values else 0.0
        self.register_buffer("centre", group.on(sites.points.shape[1]).mean_image(sites.points.mean(0)))
        parts = self._centred(targets).tensor_split([int(sites.with_values)], 1)
        sizes = [part.square().mean().nan_to_num(0) for part in parts]
        kinds = {"value_noise": sites.with_values, "slope_noise": sites.each > sites.with_values}
        for (name, observed), size in zip(kinds.items(), sizes, strict=True):
            self.register_parameter(f"raw_{name}", torch.nn.Parameter(targets.new_zeros(()), observed))
            self.register_constraint(f"raw_{name}", on_log_scale(targets.new_zeros(())))
            setattr(self, name, noise * size.item() or (noise if observed else 1e-300))
        with torch.no_grad():
            derivatives = self._derivatives()
            prior = derivatives.variances(derivatives.scaled(sites.rows(slice(16))))
            part = prior if sites.each == 1 else prior[:, sites.with_values :]
            kernel.outputscale = kernel.outputscale * (
                (sizes[sites.each > sites.with_values] / part.mean()).nan_to_num(1, 1).item() or 1
            )

    def design(self, sites: Sites) -> Tensor:
        """The observations of some extra functions, with standard normal weights, that a subclass adds to the prior."""
        return sites.points.new_zeros(len(sites.points) * sites.each, 0)

    def loss(self, sites: Sites, targets: Tensor) -> Tensor:
        """The negative log marginal likelihood for each observation, priors included."""
        blocks, noise = list(self._blocks(sites)), self._noise(sites)
        with torch.no_grad():
            solver, errors = self._factorise(iter(blocks), noise, _JITTERS[0]), self._centred(targets).reshape(-1, 1)
            weights = solver.solve(errors)
            value = ((errors * weights).sum() + solver.logdet() + len(errors) * math.log(2 * math.pi)) / 2
            pull = solver.inverse().addmm_(weights, weights.T, alpha=-1)
        # Only its gradient counts. A block below the diagonal also stands for its mirror image.
        linear = (noise * pull.diagonal()).sum() / 2
        for rows, columns, block in blocks:
            linear = linear + (block * pull[rows, columns]).sum() / (2 if rows == columns else 1)
        return (value + (linear - linear.detach()) - log_prior(self)) / len(errors)

    def check_size(self, count: int, each: int) -> None:
        check_memory(torch.Size([count * each] * 2), torch.float64, self.centre.device, matrices=1.2, remedy="")
        if count**2 * self.group.order * each * len(self.centre) > _MAX_WORK:
            raise ValueError(
                f"{count:,} points under {self.group.order:,} elements would not finish. Use fewer, or a subgroup."
            )

    @torch.no_grad()
    def condition(self, sites: Sites, targets: Tensor) -> None:
        self.check_size(len(targets), sites.each)
        for name, value in (("points", sites.points), ("directions", sites.directions), ("targets", targets)):
            self.register_buffer(name, value.clone())
        self._factor = self._expansion = None
        self.register_buffer("weights", self._solver().solve(self._centred(targets).reshape(-1, 1)).view_as(targets))

    @torch.no_grad()
    def predict(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and its gradient, without what ``design`` adds."""
        both = self.expansion(points)
        return both[:, -1] + self.mean, both[:, :-1]

    @property
    def expansion(self) -> Expansion:
        if self._expansion is None:
            self._expansion = self._expand()
        return self._expansion

    @torch.no_grad()
    def variances(self, sites: Sites) -> Tensor:
        """Of new observations, noise included."""
        derivatives, solver, results = self._derivatives(), self._solver(), []
        train_design, given = self.design(self._sites), sites
        train, sites, step = derivatives.scaled(self._sites), derivatives.scaled(sites), self._step(sites)
        for start in progress_bar("Predicting", "runs", range(0, len(sites.points), 4 * step)):
            run = sites.rows(slice(start, start + 4 * step))
            parts = (train.rows(slice(first, first + step)) for first in range(0, len(train.points), step))
            cross = torch.cat([derivatives.covariance(run, derivatives.orbits(part)) for part in parts], dim=2)
            design = self.design(given.rows(slice(start, start + 4 * step)))
            prior = derivatives.variances(run) + design.square().sum(1).view(-1, sites.each)
            explained = solver.explained(cross.flatten(2).flatten(0, 1).T + train_design @ design.T, prior)
            results.append(unexplained(prior, explained.view_as(prior)))
        return torch.cat(results) + self._noise(sites).view(-1, sites.each)

    @torch.no_grad()
    def held_out(self, count: int) -> tuple[Tensor, Tensor]:
        """The errors at the last sites, as predicted from all the others, and their standard deviations."""
        factor, size = self._solver().factor, count * self.targets.shape[1]
        white, corner = self._solver().whiten(self._centred(self.targets).reshape(-1, 1)), factor[-size:, -size:]
        return (corner @ white[-size:]).view(count, -1), corner.norm(dim=1).view(count, -1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_factor", "_expansion")}

    def _apply(self, fn: Callable[[Tensor], Tensor], *arguments: Any, **options: Any) -> "GradientGP":
        self._factor = self._expansion = None  # they would stay behind on the old device
        return super()._apply(fn, *arguments, **options)

    @property
    def _sites(self) -> Sites:
        return Sites(self.points, self.directions, self.with_values)

    def _derivatives(self) -> Derivatives:
        return Derivatives.of(describe(self.kernel, self.centre[None]), self.group.on(len(self.centre)), self.centre)

    def _centred(self, targets: Tensor) -> Tensor:
        return torch.cat([targets[:, :1] - self.mean, targets[:, 1:]], dim=1)

    def _noise(self, sites: Sites) -> Tensor:
        values = self.value_noise.expand(int(sites.with_values))
        slopes = self.slope_noise.expand(sites.directions.shape[1])
        return torch.cat([values, slopes]).repeat(len(sites.points))

    def _step(self, sites: Sites) -> int:
        """How many sites make the side of a block."""
        each = sites.each * max(len(self.centre), self.group.order, sites.each)
        numbers = _BLOCK_NUMBERS * work_factor(self.centre.device)
        return max(1, min(math.isqrt(numbers // 4 // each), 4 * numbers // (each * self.group.order)))

    def _blocks(self, sites: Sites) -> Iterator[tuple[slice, slice, Tensor]]:
        """The lower triangle of the covariance."""
        derivatives, step, each = self._derivatives(), self._step(sites), sites.each
        design, sites = self.design(sites), derivatives.scaled(sites)
        runs = [
            (slice(a * each, (a + step) * each), sites.rows(slice(a, a + step)))
            for a in range(0, len(sites.points), step)
        ]
        for number, (columns, right) in enumerate(progress_bar("Assembling", "strips", runs)):
            orbits = derivatives.orbits(right)
            for rows, left in runs[number:]:
                block = derivatives.covariance(left, orbits).flatten(2).flatten(0, 1)
                yield rows, columns, block.addmm(design[rows], design[columns].T)

    def _factorise(self, blocks: Iterator[tuple[slice, slice, Tensor]], noise: Tensor, jitter: float) -> Cholesky:
        matrix = noise.new_empty(len(noise), len(noise))
        for rows, columns, block in blocks:
            matrix[rows, columns] = block
        matrix.diagonal().mul_(1 + jitter).add_(noise)
        return factor_in_place(matrix)

    def _solver(self) -> Cholesky:
        for jitter in _JITTERS:
            try:
                self._factor = self._factor or self._factorise(
                    self._blocks(self._sites), self._noise(self._sites), jitter
                )
                return self._factor
            except NotPSDError:
                continue
        raise NotPSDError("The covariance is singular, even with jitter. Raise the noise, or shorten the lengthscales.")

    @torch.no_grad()
    def _expand(self) -> Expansion:
        """The mean is a sum over all images of the sites, each with a height and a vector."""
        derivatives = self._derivatives()
        sites, weights = derivatives.scaled(self._sites), self.weights * derivatives.share
        vectors = weights[:, None, self.with_values :] @ sites.directions
        centres, vectors = (derivatives.images(rows).flatten(0, 2) for rows in (sites.points[:, None], vectors))
        heights = (weights[:, 0] if self.with_values else 0 * weights[:, 0]).repeat_interleave(self.group.order)
        return Expansion(derivatives, centres, -2 * vectors, heights)
