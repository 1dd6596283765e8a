"""A kernel for functions whose outputs turn with their inputs."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.equivariant import EquivariantAverage, Represented
from ..averaging.expressions import Expression
from ..averaging.methods import COMMUTES, unaveraged
from ..groups.group import Group
from ..groups.representations import read_representation, represented
from .invariant import GroupKernel


class EquivariantKernel(GroupKernel):
    """A kernel for functions whose outputs transform with their inputs, so that ``f(gx) = ρ(g) f(x)``.

    The outputs of each point lie side by side, as in ``MultitaskKernel``. With t outputs, n points give a covariance
    matrix of shape (n·t, n·t).

    Args:
        base_kernel: any GPyTorch kernel with one output.
        group: a finite group.
        representation: the orthogonal matrices ``ρ``, each of shape (t, t). With ``"vector"`` the outputs move as the
            inputs do, and ``"sign"`` is the determinant of that. You can also give a function from an element's matrix
            on the inputs to ``ρ``, or a list with ``ρ`` for each generator.
        **kwargs: ``commutes``, which declares that a kernel of your own has ``k(gx, gy) = k(x, y)``, and GPyTorch's
            ``active_dims`` and ``batch_shape``.

    >>> import torch
    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant.groups import SignFlips
    >>> odd = EquivariantKernel(RBFKernel(), SignFlips(1), "sign")
    >>> odd(torch.tensor([1.0]), torch.tensor([-1.0, 0.0, 1.0])).to_dense().sign().tolist()
    [[-1.0, 0.0, 1.0]]
    """

    def __init__(self, base_kernel: Kernel, group: Group | None, representation: Any, **kwargs: Any) -> None:
        super().__init__(base_kernel, group, **kwargs)
        self.representation = read_representation(representation)
        if isinstance(self.representation, tuple) and all(isinstance(column, int) for column in self.group.columns):
            represented(self.group.on(max(map(int, self.group.columns), default=0) + 1), self.representation)

    def expression(self, x: Tensor, **params: Any) -> Expression:
        base, listing = self._describe_base(x, params)
        if base.outputs != 1:
            raise ValueError("EquivariantKernel needs a base with one output. The representation gives it the others.")
        obstacle = None if self.commutes else base.obstacle(listing)
        elements = represented(listing, self.representation)
        left, right = (Represented(listing, whole, *elements) for whole in (obstacle is not None, True))
        return EquivariantAverage(
            unaveraged(base, listing.width, careful=True), left, right, True, obstacle or COMMUTES
        )

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        width = x1.shape[-1] if self.active_dims is None else self.active_dims.numel()
        return represented(self.group.on(width), self.representation)[1].shape[-1]
