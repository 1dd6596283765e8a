"""The tangent kernel of a network as it is."""

from typing import Any

import torch
from torch import Tensor, nn

from ..averaging.expressions import Expression, Selected, select
from ..averaging.leaves import Opaque, Structure
from ..kernels.base import LeafKernel
from .gradients import Gradients


class EmpiricalNTKKernel(LeafKernel):
    """The tangent kernel ``∇f(x) · ∇f(y)`` of a finite network ``f``, computed in bounded memory.

    The gradients are with respect to the network's trainable parameters. The kernel follows the network as it trains,
    and never changes it: the network's parameters are not hyperparameters of the kernel.

    Args:
        net: a module that maps rows of shape (n, d) to one number each, or to several if you give ``output``. Batch
            norm and dropout must be in eval mode.
        output: the index of the output to take, if the network has several.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    >>> kernel = EmpiricalNTKKernel(nn.Linear(2, 1))
    >>> kernel(torch.tensor([[1.0, 2.0]])).to_dense().item()
    6.0
    """

    net: nn.Module

    def __init__(self, net: nn.Module, *, output: int | None = None, **kwargs: Any) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module; found {type(net).__name__}.")
        super().__init__(**kwargs)
        object.__setattr__(self, "net", net)  # as a submodule, a GP's fit would train it, and switch its dropout on
        self.output = output

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the network's first parameter, or torch's default if it has none."""
        return next(self.net.parameters(), torch.empty(0)).dtype

    def leaf(self, x: Tensor, columns: list[int] | None) -> Expression:
        gradients = Gradients(self.net, self.output, select(columns, x, x)[0])
        structure = Structure(type(self).__name__, None, columns)
        return Selected(columns, Opaque(structure, gradients.products, (), torch.Size(), 1, careful=False))
