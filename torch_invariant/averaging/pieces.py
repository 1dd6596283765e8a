"""Sums of small pieces, differentiable to any order, that hold one piece's graph at a time."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Contribution = tuple[int, Any, Tensor]  # which output, where in it, and what to add
Piece = Callable[..., list[Contribution]]
Pieces = Callable[[], Iterable[Piece]]

_IN_BATCHED_GRADIENT = ContextVar("in_batched_gradient", default=False)


def add_up(pieces: Pieces, shape: Sequence[int], *tensors: Tensor) -> Tensor:
    """The sum of what each piece contributes when called with ``tensors``."""
    if needs_plain_torch() or len(list(islice(pieces(), 2))) < 2:
        return _add_up(pieces, [shape], tensors)[0]
    return _Recomputed.apply(pieces, [shape], *tensors)[0]


def add_up_gradients(
    pieces: Pieces, tensors: Sequence[Tensor], needs: Sequence[bool], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients of such a sum, which are again a sum of pieces."""
    wanted = [number for number, need in enumerate(needs) if need]

    def gradient_pieces() -> Iterable[Piece]:
        return (partial(_gradient_piece, piece, len(tensors), wanted) for piece in pieces())

    def whole(*inputs: Tensor) -> list[Contribution]:
        _IN_BATCHED_GRADIENT.set(True)
        return [(n, None, value) for n, value in enumerate(_add_up(pieces, [part.shape for part in upstream], inputs))]

    if any(map(_is_batched, upstream)):  # it cannot be cut into pieces, so the whole graph is built at once
        parts = copy_context().run(_gradient_piece, whole, len(tensors), wanted, *tensors, *upstream)
        found = {number: gradient for number, _, gradient in parts}
    else:
        shapes = [tensors[number].shape for number in wanted]
        found = dict(enumerate(_Recomputed.apply(gradient_pieces, shapes, *tensors, *upstream)))
    return [found.get(wanted.index(number)) if need else None for number, need in enumerate(needs)]


def needs_plain_torch() -> bool:
    """Whether ``torch.func`` or forward mode is tracing us. Neither sees into a recomputation or a compiled loop."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or _IN_BATCHED_GRADIENT.get()


def needs_torch_gradient(upstream: Tensor) -> bool:
    """Whether a backward pass must itself be differentiable, or serves many rows of a Jacobian at once."""
    return torch.is_grad_enabled() or _is_batched(upstream)


def _is_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def _add_up(pieces: Pieces, shapes: Sequence[Sequence[int]], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs: dict[int, Tensor] = {}
    for piece in pieces():
        for number, index, value in piece(*tensors):
            if number not in outputs:
                outputs[number] = value.new_zeros(shapes[number])
            outputs[number][index] += value
    return tuple(outputs[n] if n in outputs else tensors[0].new_zeros(shape) for n, shape in enumerate(shapes))


def _gradient_piece(piece: Piece, count: int, wanted: list[int], *tensors: Tensor) -> list[Contribution]:
    inputs, upstream = list(tensors[:count]), tensors[count:]
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        for number in wanted:  # a node of its own, so that a tensor given twice is not counted twice
            tensor = inputs[number]
            attached = higher_order and tensor.requires_grad
            inputs[number] = tensor.view_as(tensor) if attached else tensor.detach().requires_grad_()
        parts = [
            (value, upstream[n] if index is None else upstream[n][index])
            for n, index, value in piece(*inputs)
            if value.requires_grad
        ]
        if not parts:
            return []
        gradients = torch.autograd.grad(
            [value.expand_as(weight) for value, weight in parts],
            [inputs[number] for number in wanted],
            [weight for _, weight in parts],
            create_graph=higher_order,
            allow_unused=True,
        )
    return [(number, ..., gradient) for number, gradient in enumerate(gradients) if gradient is not None]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Pieces, shapes: Sequence[Sequence[int]], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.pieces = pieces
        ctx.save_for_backward(*tensors)
        return _add_up(pieces, shapes, tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return (
            None,
            None,
            *add_up_gradients(ctx.pieces, ctx.saved_tensors, ctx.needs_input_grad[2:], upstream),
        )
