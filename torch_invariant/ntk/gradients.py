"""Inner products of a network's gradients at different inputs.

The gradient in the weights of a linear layer is an outer product, of the layer's input and the gradient at its
output. Two of those multiply factor by factor, at a cost that is linear in the width and not quadratic. Every other
parameter gets its whole gradient, for as many rows at a time as fit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..averaging.pieces import Contribution, Piece, add_up
from ..kernels.describe import SWAPPING

Factors = list[tuple[Tensor, Tensor | None]]  # each is (rows, uses, size); a whole gradient has no second factor

_BLOCK_BYTES = 1 << 28
_RANDOM = "The network's output is random, as with dropout in training mode, so it has no kernel. Call net.eval()."


class Gradients:
    """A snapshot of a network, for inputs like ``x``."""

    def __init__(self, net: nn.Module, output: int | None, x: Tensor) -> None:
        _check_modes(net)
        self.net, self.output = net, output
        with SWAPPING, torch.inference_mode(False):
            named = [*net.named_parameters(), *net.named_buffers()]
            self.state = {name: _copy_like(value, x) for name, value in named}
            trainable = [name for name, value in named if value.requires_grad]
            if not trainable:
                raise ValueError("The network has no trainable parameter, so it has no tangent kernel.")
            row = x.new_ones(x.shape[-1])
            self.vectorised = self._vectorises(row)
            nudges, held = self._probe(row, trainable)
        self.nudges = nudges if self.vectorised else {}  # one row may not show what the layers do on others
        self.whole = {name: self.state[name] for name in trainable if name not in self.nudges}
        # Whole gradients are held twice for a moment, as they are computed.
        numbers = 2 * sum(value.numel() for value in self.whole.values()) + 3 * held
        most_uses = max((sum(nudge.shape[:-1].numel() for nudge in calls) for calls in self.nudges.values()), default=1)
        budget = _BLOCK_BYTES // x.element_size()
        self.rows = max(1, min(budget // max(1, numbers), int((budget / 8) ** 0.5 / most_uses)))

    def products(self, _: tuple[Tensor, ...], x1: Tensor, x2: Tensor, diagonal: bool) -> Tensor:
        if x1.dim() > 2 or x2.dim() > 2:
            batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
            pairs = zip(*(x.expand(*batch, -1, -1).flatten(0, -3) for x in (x1, x2)), strict=True)
            return torch.stack([self.products(_, a, b, diagonal) for a, b in pairs]).unflatten(0, batch)

        def pieces() -> Iterator[Piece]:
            piece = self._diagonal if diagonal else partial(self._strip, x2 is x1)
            return (partial(piece, slice(start, start + self.rows)) for start in range(0, len(x1), self.rows))

        return add_up(pieces, (len(x1),) if diagonal else (len(x1), len(x2)), x1, x2)

    def _strip(self, gram: bool, rows: slice, x1: Tensor, x2: Tensor) -> list[Contribution]:
        first, blocks = self._factors(x1[rows]), []
        for start in range(0, rows.stop if gram else len(x2), self.rows):
            columns = slice(start, start + self.rows)
            block = _multiply("iuk,jvk->iujv", first, first if gram and columns == rows else self._factors(x2[columns]))
            mirrored = [(0, (columns, rows), block.T)] if gram and columns != rows else []
            blocks += [(0, (rows, columns), block), *mirrored]
        return blocks

    def _diagonal(self, rows: slice, x: Tensor, _: Tensor) -> list[Contribution]:
        factors = self._factors(x[rows])
        return [(0, rows, _multiply("iuk,ivk->iuv", factors, factors))]

    def _factors(self, x: Tensor) -> Factors:
        def of_row(row: Tensor) -> Any:
            return torch.func.grad(self._run, argnums=(0, 1), has_aux=True)(self.whole, self.nudges, row)

        with SWAPPING, torch.inference_mode(False):
            if not self.vectorised:
                rows = (torch.cat([part.flatten() for part in of_row(row)[0][0].values()]) for row in x)
                return [(torch.stack(list(rows))[:, None], None)]
            (whole, nudged), inputs = torch.func.vmap(of_row)(x)

        def by_use(calls: list[Tensor]) -> Tensor:
            return torch.cat([call.reshape(len(x), -1, call.shape[-1]) for call in calls], dim=1)

        factors: Factors = [(gradient.reshape(len(x), 1, -1), None) for gradient in whole.values()]
        return factors + [(by_use(nudged[name]), by_use(inputs[name])) for name in self.nudges]

    def _run(self, whole: dict[str, Tensor], nudges: dict[str, list[Tensor]], row: Tensor) -> tuple[Tensor, Any]:
        """The output, with a nudge added after each linear layer, and the inputs of those layers."""
        inputs: dict[str, list[Tensor]] = {name: [] for name in nudges}

        def nudged(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            inputs[name].append(x.clone())  # the network may go on to change it in place
            return nn.functional.linear(x, weight, bias) + nudges[name][len(inputs[name]) - 1]

        with _OnLinear({id(self.state[name]): name for name in nudges}, nudged):
            return self._call(self.state | whole, row), inputs

    def _vectorises(self, row: Tensor) -> bool:
        """False for a network that branches on its data, or has a layer that ``vmap`` does not know."""
        try:
            torch.func.vmap(torch.func.grad(partial(self._call, self.state)))(row[None])
        except RuntimeError as error:
            if "randomness" in str(error):
                raise ValueError(_RANDOM) from None
            return False
        return True

    def _probe(self, row: Tensor, trainable: list[str]) -> tuple[dict[str, list[Tensor]], int]:
        """Zeros like each output of the weights worth factoring, and how many numbers one row's pass holds."""
        outputs: dict[str, list[Tensor]] = defaultdict(list)
        live, held = {name: self.state[name].detach().requires_grad_() for name in trainable}, []

        def record(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            outputs[name].append(nn.functional.linear(x, weight.detach(), bias))
            return outputs[name][-1]

        def count(saved: Tensor) -> Tensor:
            held.append(saved.numel() if saved.grad_fn and saved._base is None else 0)
            return saved

        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved),
            _OnLinear({id(value): name for name, value in live.items() if value.dim() == 2}, record),
        ):
            value = self._call(self.state | live, row.requires_grad_())
        used_elsewhere = dict(
            zip(live, torch.autograd.grad(value, list(live.values()), allow_unused=True), strict=True)
        )
        nudges = {}
        for name, calls in outputs.items():
            uses, (fan_out, fan_in) = sum(call.shape[:-1].numel() for call in calls), live[name].shape
            held.append(uses * (fan_in + fan_out))
            # Factors win ties by a margin, since a whole gradient is also slow to write.
            if used_elsewhere[name] is None and uses * uses * (fan_in + fan_out) <= 4 * fan_in * fan_out:
                nudges[name] = [torch.zeros_like(call) for call in calls]
        return nudges, sum(held)

    def _call(self, state: dict[str, Tensor], row: Tensor) -> Tensor:
        values = torch.func.functional_call(self.net, state, (row[None],))
        if not isinstance(values, Tensor):
            raise TypeError(f"The network must return one tensor; found a {type(values).__name__}. Wrap it.")
        values = values.flatten()
        if self.output not in range(len(values)) and (self.output is not None or len(values) != 1):
            raise ValueError(
                f"The network has {len(values)} outputs for each row, and the kernel needs one. Pick it with "
                f"output=, from 0 to {len(values) - 1}."
            )
        return values[self.output or 0]


class _OnLinear(TorchFunctionMode):
    """Hands each call of a linear layer with one of these weights to ``replacement``."""

    def __init__(self, names: dict[int, str], replacement: Callable[..., Tensor]) -> None:
        super().__init__()
        self.names, self.replacement = names, replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear and len(args) > 1 and id(args[1]) in self.names:
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return self.replacement(self.names[id(args[1])], *args[:2], bias)
        return func(*args, **kwargs or {})


def _multiply(pattern: str, first: Factors, second: Factors) -> Tensor:
    total: Any = 0
    for (a, b), (c, d) in zip(first, second, strict=True):
        products = torch.einsum(pattern, a, c)
        total = total + (products if b is None else products * torch.einsum(pattern, b, d)).sum((1, -1))
    return total


def _copy_like(value: Tensor, x: Tensor) -> Tensor:
    return value.detach().to(x.device, x.dtype if value.is_floating_point() else None, copy=True)


def _check_modes(net: nn.Module) -> None:
    for name, module in net.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.training and module.p:
            raise ValueError(_RANDOM)
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None):
            raise ValueError(
                f"The batch norm {name!r} makes each row's output depend on the other rows, so there is no kernel. "
                "Call net.eval(), and let it track running statistics."
            )
