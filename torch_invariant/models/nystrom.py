"""Kernel ridge regression on a few centres, and the sparse GP whose mean it is."""

import torch
from torch import Tensor

from ..linalg.cholesky import Cholesky, gram_of, unexplained
from ..linalg.memory import check_memory
from ..linalg.pivoting import pivoted_factor
from ..progress import progress_bar
from ..solvers import Nystrom
from .reading import read_points
from .ridge import Ridge, RidgePredictor, ridge_matrix
from .table import Table

_CANDIDATES = 4  # for each centre
_RUN_ENTRIES = 1 << 23


class SparseGP(RidgePredictor):
    """The GP of Titsias (2009) with ``centers`` as its inducing points, and ``alpha`` as its noise."""

    prior_factor: Tensor
    posterior_factor: Tensor

    def variance(self, x: Tensor) -> Tensor:
        """Of the function, without the noise."""
        x, model = read_points(x, self.centers), (self.base_kernel, self.group, self.averaging)
        features = Cholesky(self.prior_factor).whiten(ridge_matrix(*model, self.centers, x).to_dense().mT)
        missed = unexplained(ridge_matrix(*model, x).diagonal(), features.square().sum(-2))
        return missed + self.alpha * Cholesky(self.posterior_factor).whiten(features).square().sum(-2)


@torch.no_grad()
def fit_nystrom(ridge: Ridge, table: Table, settings: Nystrom, column: int | None = None) -> SparseGP:
    """One pass over the table, for one ``column`` of its targets or for all."""
    count = min(settings.centers, table.count)
    check_memory(torch.Size([count, count]), torch.float64, table.device, matrices=_CANDIDATES + 4)
    candidates, _ = table.sample(_CANDIDATES * count, settings.seed)
    model = ridge.kernel, ridge.group, "kernel" if ridge.averaging == "kernel" else "none"

    def choose() -> tuple[Tensor, Tensor]:
        factor, pivots = pivoted_factor(ridge_matrix(*model, candidates), count, settings.seed)
        return candidates[pivots], factor[:, pivots].T.tril()

    centers, factor = table.agreed(choose)
    # In whitened features the sums are as well conditioned as the kernel matrix, not as its square.
    gram, moments = centers.new_zeros(factor.shape), centers.new_zeros(len(factor), ridge.intercept.numel())
    with progress_bar("Fitting", "rows", total=len(table.X)) as bar:
        for x, y in table.runs(max(1, _RUN_ENTRIES // max(len(centers), table.X.shape[1]))):
            features = Cholesky(factor).whiten(ridge_matrix(*model, centers, x).to_dense().T)
            gram += gram_of(features.T)
            moments += features @ ((y if column is None else y[:, column]) - ridge.intercept).reshape(len(y), -1)
            bar.update(len(x))
    posterior = Cholesky.of(table.total(gram), gram.new_tensor(ridge.alpha))
    weights = torch.linalg.solve_triangular(factor.T, posterior.solve(table.total(moments)), upper=True)
    fitted = SparseGP(ridge, centers, weights.reshape(len(centers), *ridge.intercept.shape))
    fitted.register_buffer("prior_factor", factor)
    fitted.register_buffer("posterior_factor", posterior.factor)
    return fitted.eval()
