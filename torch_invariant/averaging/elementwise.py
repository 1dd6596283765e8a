"""A profile at every entry of some tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .profiles import Profile
from .shortcut import Shortcut

_WORTH_COMPILING = 4096


def at_each(profile: Profile, *arguments: Tensor) -> Tensor:
    """The arguments broadcast. The first is the largest."""
    shortcut = _Elementwise(profile)
    return shortcut(*arguments) if arguments[0].numel() >= _WORTH_COMPILING else shortcut.plain(*arguments)


@dataclass(frozen=True)
class _Elementwise(Shortcut):
    profile: Profile

    def plain(self, *tensors: Tensor) -> Tensor:
        if self.profile.gives_slopes:
            return _WithOwnSlopes.apply(self.profile, *tensors)
        return self.profile.function(*tensors, self.profile.setting)

    def forward(self, *tensors: Tensor) -> Tensor:
        return self._run(tensors, None, [True])[0]

    def backward(self, upstream: Tensor, needs: Sequence[bool], *tensors: Tensor) -> Sequence[Tensor | None]:
        return self._run(tensors, upstream, needs)

    def _run(self, tensors: Sequence[Tensor], upstream: Tensor | None, wanted: Sequence[bool]) -> list[Any]:
        from .fused.elementwise import run  # Numba loads on first use

        whole = torch.broadcast_tensors(*tensors)
        inputs = [given if given.numel() == 1 else wide for given, wide in zip(tensors, whole, strict=True)]
        outputs = [whole[0].new_empty(whole[0].shape) if want else None for want in wanted]
        run(self.profile, inputs, upstream, outputs)
        return outputs


class _WithOwnSlopes(torch.autograd.Function):
    """Autograd's derivatives, through a square root, are wrong at distance 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(profile: Profile, s: Tensor, theta: Tensor) -> Tensor:
        return profile.function(s, theta, profile.setting)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.profile, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes = ctx.profile.function(*ctx.saved_tensors, ctx.profile.setting)[1:]
        needs = ctx.needs_input_grad[1:]
        return None, *(upstream * slope if need else None for slope, need in zip(slopes, needs, strict=True))

    @staticmethod
    def jvp(ctx: Any, _: None, d_s: Tensor, d_theta: Tensor) -> Tensor:
        _value, slope, theta_slope = ctx.profile.function(*ctx.saved_tensors, ctx.profile.setting)
        return slope * d_s + theta_slope * d_theta
