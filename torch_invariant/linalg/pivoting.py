"""Randomly pivoted Cholesky: a low-rank factor from few rows, which suits a matrix whose entries are costly."""

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..progress import progress_bar

_PROPOSALS = 256
_DEPENDENT = 1e-10  # a point with less than this share of its variance unexplained, such as a pivot's image


@torch.no_grad()
def pivoted_factor(matrix: LinearOperator, rank: int, seed: int, enough: float = 0.0) -> tuple[Tensor, Tensor]:
    """Rows ``F`` with ``FᵀF ≈ matrix``, and their pivots, on which ``F`` is upper triangular.

    Pivots are proposed in blocks and thinned by rejection (Epperly, Tropp and Webber, 2024). It stops early once the
    unexplained variances add up to ``enough``.
    """
    random, variances = np.random.default_rng(seed), matrix.diagonal()
    factor, left = variances.new_empty(min(rank, len(variances)), len(variances)), variances.clone()
    pivots, floors = variances.new_zeros(0, dtype=torch.long), _DEPENDENT * variances
    with progress_bar("Choosing pivots", "pivots", total=len(factor)) as bar:
        while len(pivots) < len(factor):
            chances = torch.where(left > floors, left, 0).numpy(force=True)
            if not chances.sum() > enough:
                break
            proposed = torch.as_tensor(
                random.choice(len(left), _PROPOSALS, p=chances / chances.sum()), device=left.device
            )
            done = factor[: len(pivots)]
            block = matrix[proposed, :][:, proposed].to_dense() - done[:, proposed].T @ done[:, proposed]
            left[proposed] = block.diagonal()
            kept, root = _thin(
                block.numpy(force=True), floors[proposed].numpy(force=True), len(factor) - len(done), random
            )
            if not kept:
                continue
            chosen = proposed[kept]
            rows = matrix[chosen, :].to_dense() - done[:, chosen].T @ done
            rows = torch.linalg.solve_triangular(torch.as_tensor(root).to(rows), rows, upper=False)
            factor[len(done) : len(done) + len(rows)], pivots = rows, torch.cat([pivots, chosen])
            left = (left - rows.square().sum(0)).index_fill(0, chosen, 0)
            bar.update(len(rows))
    return factor[: len(pivots)], pivots


def _thin(
    block: np.ndarray, floors: np.ndarray, most: int, random: np.random.Generator
) -> tuple[list[int], np.ndarray]:
    """Keep each proposal with the share of its variance that the earlier ones leave. Also gives their factor."""
    needed, root = np.maximum(random.random(len(block)) * block.diagonal(), floors), np.zeros_like(block)
    kept: list[int] = []
    for j in range(len(block)):
        if block[j, j] > needed[j] and len(kept) < most:
            root[j:, j] = column = block[j:, j] / np.sqrt(block[j, j])
            block[j:, j:] -= column[:, None] * column
            kept.append(j)
    return kept, root[np.ix_(kept, kept)]
