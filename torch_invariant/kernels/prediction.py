"""Exact means and variances inside GPyTorch's ``ExactGP``."""

from types import SimpleNamespace
from typing import Any

import torch
from gpytorch import settings
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_linear_operator
from torch import Tensor

from ..linalg.choice import Solver, prepare
from ..linalg.cholesky import Cholesky
from ..linalg.exact import as_exact
from ..linalg.kernel_operator import KernelOperator
from ..linalg.posterior import PosteriorCovariance
from ..solvers import Exact


class ExactPrediction(DefaultPredictionStrategy):
    """Factors the training covariance once, and leaves the posterior covariance lazy."""

    solver: Exact = "auto"

    def __init__(self, train_inputs: Any, train_prior_dist: Any, train_labels: Tensor, likelihood: Any) -> None:
        super().__init__(train_inputs, with_exact_solves(train_prior_dist), train_labels, likelihood)
        self._solved: tuple[Solver, Tensor] | None = None

    def exact_prediction(self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any) -> tuple[Any, Any]:
        if settings.observation_nan_policy.value() != "ignore":
            return super().exact_prediction(test_mean, test_test_covar, test_train_covar)
        solver, weights = self.solved()
        prior, cross = to_linear_operator(test_test_covar), to_linear_operator(test_train_covar)
        return test_mean + (cross @ weights)[..., 0], PosteriorCovariance.of(prior, cross, solver)

    def get_fantasy_strategy(
        self,
        inputs: Any,
        targets: Tensor,
        full_inputs: Any,
        full_targets: Tensor,
        full_output: Any,
        **kwargs: Any,
    ) -> "ExactPrediction":
        return ExactPrediction(full_inputs, full_output, full_targets, self.likelihood.get_fantasy_likelihood(**kwargs))

    def solved(self) -> tuple[Solver, Tensor]:
        with_grad = torch.is_grad_enabled() and settings.detach_test_caches.off()
        if self._solved is not None and not with_grad:
            return self._solved
        # Tensors made in inference mode could not serve a later gradient in the test inputs.
        with torch.inference_mode(False), torch.set_grad_enabled(with_grad):
            solver = prepare(as_exact(self.lik_train_train_covar), self.solver)
            if with_grad and not isinstance(solver, Cholesky):
                raise ValueError("A prediction's gradient in the hyperparameters needs Cholesky, and so fewer points.")
            solved = solver, solver.solve((self.train_labels - self.train_prior_dist.loc)[..., None])
        self._solved = self._solved if with_grad else solved
        return solved


def with_exact_solves(distribution: Any) -> Any:
    """The same normal distribution, on a covariance with our solves."""
    return type(distribution)(distribution.mean, as_exact(distribution.lazy_covariance_matrix))


class KernelMatrix(KernelOperator, LazyEvaluatedKernelTensor):
    """Our operator, in the one guise in which ``ExactGP`` asks a covariance how to predict."""

    kernel = SimpleNamespace(prediction_strategy=ExactPrediction)


# Only the type is wanted. The methods of that class would evaluate a module later, with whatever parameters
# it has by then, and would multiply and solve approximately.
for _name in vars(LazyEvaluatedKernelTensor).keys() & vars(LinearOperator).keys() - {"__doc__", "__module__"}:
    setattr(KernelMatrix, _name, getattr(KernelOperator, _name))
