"""Networks of finite width."""

from functools import reduce

import torch
from torch import Tensor, nn

from ..groups.action import Table
from ..groups.group import Group, as_group
from ..groups.images import Images

_ROWS_AT_ONCE = 1 << 14


class ScaledLinear(nn.Module):
    """A layer whose variances are factors in the forward pass, so that they scale its gradients too."""

    def __init__(
        self, inputs: int, outputs: int, weight_variance: float, bias_variance: float, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, generator=generator, device="cpu"))
        self.bias = nn.Parameter(torch.randn(outputs, generator=generator, device="cpu"))
        self.to(torch.get_default_device())  # drawn on the CPU, so that a seed gives the same network everywhere
        self.weight_factor, self.bias_factor = (weight_variance / inputs) ** 0.5, bias_variance**0.5

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x * self.weight_factor, self.weight, self.bias * self.bias_factor)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]} -> {self.weight.shape[0]}"


class Activation(nn.Module):
    def __init__(self, name: str, negative_slope: float) -> None:
        super().__init__()
        self.name, self.negative_slope = name, negative_slope

    def forward(self, x: Tensor) -> Tensor:
        if self.name == "erf":
            return x.erf()
        return nn.functional.gelu(x) if self.name == "gelu" else nn.functional.leaky_relu(x, self.negative_slope)

    def extra_repr(self) -> str:
        return self.name


class Symmetrized(nn.Module):
    """A network averaged over a group, which makes it invariant. It shares its parameters with ``net``.

    Args:
        net: any torch module that takes the first dimension of its input as the batch.
        group: a finite group that is small enough to list, or None. It acts on the last dimension of the input.

    >>> from torch_invariant.groups import Symmetric
    >>> net, x = Symmetrized(nn.Linear(3, 1), Symmetric(3)), torch.rand(5, 3)
    >>> net(x).allclose(net(x.flip(-1)), atol=1e-6)
    True
    """

    def __init__(self, net: nn.Module, group: Group | None) -> None:
        super().__init__()
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be a torch.nn.Module; found {type(net).__name__}.")
        self.net, self.group = net, as_group(group)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 1:
            return self(x[None])[0]
        images = Images(self.group.on(x.shape[-1]), whole=True)
        images.listing.check_listable()

        def total(elements: Table) -> Tensor:
            # The images join the first dimension, which is the one that every module takes for its batch.
            moved = images.listing.images(x, elements).movedim(-3, 0)
            return self.net(moved.flatten(0, 1)).unflatten(0, moved.shape[:2]).sum(0)

        step = max(1, _ROWS_AT_ONCE // max(1, x.shape[:-1].numel()))
        return reduce(torch.add, map(total, images.tables(step))) / images.count

    def extra_repr(self) -> str:
        return f"group={self.group!r}"
