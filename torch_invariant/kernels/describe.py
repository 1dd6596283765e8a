"""Turns GPyTorch kernels into expressions. Classes count by exact type, since a subclass may change ``forward``."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from gpytorch import kernels, settings
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from ..averaging import profiles
from ..averaging.expressions import Constant, Expression, Product, Selected, Sum, select
from ..averaging.leaves import Form, Opaque, Profiled, Structure
from ..averaging.profiles import Profile
from .base import LeafKernel, WrappingKernel, active_columns, check_width
from .tying import ties

Read = Callable[[str], Tensor]  # fetches a hyperparameter
Described = tuple[Profile, Tensor | None, Tensor | None]  # with the weights of the columns, and theta


class _Known(NamedTuple):
    form: Form
    profile: Callable[[Any, Read], Described | None] = lambda kernel, read: None


def _radial(function: Callable[..., Any], read: Read, theta: Tensor | None = None) -> Described:
    return Profile(function), read("lengthscale") ** -2, theta


def _polynomial(kernel: Any, read: Read) -> Described | None:
    whole = kernel.power >= 1 and kernel.power == int(kernel.power)
    return (Profile(profiles.polynomial, False, int(kernel.power)), None, read("offset")) if whole else None


_KNOWN = {
    kernels.RBFKernel: _Known(Form.RADIAL, lambda k, read: _radial(profiles.rbf, read)),
    kernels.MaternKernel: _Known(Form.RADIAL, lambda k, read: _radial(profiles.MATERN[k.nu], read)),
    kernels.RQKernel: _Known(Form.RADIAL, lambda k, read: _radial(profiles.rational_quadratic, read, read("alpha"))),
    kernels.PiecewisePolynomialKernel: _Known(Form.RADIAL),
    kernels.CosineKernel: _Known(Form.RADIAL),
    kernels.LinearKernel: _Known(
        Form.DOT, lambda k, read: (Profile(profiles.polynomial, False, 1), read("variance"), None)
    ),
    kernels.PolynomialKernel: _Known(Form.DOT, _polynomial),
    kernels.PeriodicKernel: _Known(Form.PER_COLUMN),
}

# functional_call swaps a module's parameters while it runs, so no other thread may read them meanwhile.
SWAPPING = threading.RLock()


def describe(kernel: Kernel, x: Tensor, **params: Any) -> Expression:
    """The kernel at its present parameters, in the precision and on the device of ``x``."""
    with SWAPPING:
        return _describe(kernel, x, None, True, params)


def as_opaque(kernel: Kernel, x: Tensor, structure: Structure, selects: bool, params: dict[str, Any]) -> Opaque:
    with SWAPPING:
        named = dict(kernel.named_parameters())
    outputs = kernel.num_outputs_per_input(x, x)
    # Copies, since the call may come after the kernel's parameters have changed in place.
    parameters = tuple(parameter.to(x.device, x.dtype, copy=True) for parameter in named.values())
    function = partial(_call, _Caller(kernel, selects, params), tuple(named))
    return Opaque(structure, function, parameters, kernel.batch_shape, outputs)


def _describe(kernel: Kernel, x: Tensor, given: list[int] | None, selects: bool, params: dict[str, Any]) -> Expression:
    """``given`` are the columns of ``x`` that reach the kernel. It ``selects`` its active_dims among them, unless
    a ScaleKernel has done that for it."""
    width = x.shape[-1] if given is None else len(given)
    active = active_columns(kernel, width) if selects else None
    columns = given if active is None else active if given is None else [given[c] for c in active]
    kind = type(kernel)

    def read(name: str) -> Tensor:
        return getattr(kernel, name).to(x.device, x.dtype)

    if kind is kernels.ScaleKernel:
        return _describe(kernel.base_kernel, x, columns, False, params).scaled(read("outputscale")[..., None, None])
    if kind in (kernels.AdditiveKernel, kernels.ProductKernel):
        parts = tuple(_describe(part, x, columns, True, params) for part in kernel.kernels)
        return Sum(parts) if kind is kernels.AdditiveKernel else Product(parts)
    if kind is kernels.ConstantKernel:
        return Constant(read("constant")[..., None])
    if isinstance(kernel, LeafKernel) and kind.forward is LeafKernel.forward:
        return kernel.leaf(x, columns)
    if isinstance(kernel, WrappingKernel) and kind.forward is WrappingKernel.forward:
        if vars(kind).get("same_values"):  # looked through, so that the base's structure refers to our columns
            return kernel.batched(_describe(kernel.base_kernel, x, columns, True, params), x)
        inner = kernel.batched(kernel.expression(select(columns, x, x)[0], **params), x)
        return inner if columns is None else Selected(columns, inner)

    if kind in _KNOWN:
        check_width(kernel, x, columns)
    structure = _structure(kernel, columns)
    if kind is kernels.PeriodicKernel:
        parameters = read("lengthscale"), read("period_length")
        return Selected(columns, Opaque(structure, _periodic, parameters, kernel.batch_shape, 1))
    described = _KNOWN[kind].profile(kernel, read) if kind in _KNOWN else None
    if described is None:
        return Selected(given, as_opaque(kernel, x, structure, selects, params))
    profile, weights, theta = described
    one = x.new_ones(1, 1)
    if weights is not None and len(set(structure.ties or ())) == 1:  # one weight takes a faster way to its gradient
        weights = weights[..., :1]
    return Profiled(
        structure,
        profile,
        one if weights is None else weights,
        0 * one if theta is None else theta[..., None],
        one,
    )


def _structure(kernel: Kernel, columns: list[int] | None) -> Structure:
    # A multitask kernel calls its data kernel's forward directly, and reads the inputs nowhere else.
    reader = kernel.data_covar_module if type(kernel) is kernels.MultitaskKernel else kernel
    while type(reader) is kernels.ScaleKernel:
        reader = reader.base_kernel
    form = _KNOWN[type(reader)].form if type(reader) in _KNOWN else None
    return Structure(type(reader).__name__, form, columns, ties(reader) if form else None)


def _periodic(parameters: tuple[Tensor, ...], x1: Tensor, x2: Tensor, diagonal: bool) -> Tensor:
    """GPyTorch's formula, without its detour through distances, which have no second derivative."""
    lengthscale, period = (parameter.mT for parameter in parameters)
    a, b = (x.mT.contiguous() * (math.pi / period) for x in (x1, x2))
    if diagonal:
        return ((a - b).sin().square() * (-2 / lengthscale)).sum(-2).exp()
    return ((a[..., :, None] - b[..., None, :]).sin().square() * (-2 / lengthscale[..., None])).sum(-3).exp()


class _Caller(torch.nn.Module):
    """Evaluates a kernel to the end, so that nothing lazy outlives the swap of its parameters."""

    def __init__(self, kernel: Kernel, selects: bool, params: dict[str, Any]) -> None:
        super().__init__()
        self.kernel, self.selects, self.params = kernel, selects, params

    def forward(self, x1: Tensor, x2: Tensor, diagonal: bool) -> Tensor:
        with settings.lazily_evaluate_kernels(False):
            call = self.kernel if self.selects else self.kernel.forward
            values = to_dense(call(x1, x2, diag=diagonal, **self.params))
        return values.to(x1.dtype)


def _call(
    caller: _Caller,
    names: tuple[str, ...],
    parameters: tuple[Tensor, ...],
    x1: Tensor,
    x2: Tensor,
    diagonal: bool,
) -> Tensor:
    with SWAPPING:
        buffers = {name: b.to(x1.device, x1.dtype) for name, b in caller.named_buffers() if b.is_floating_point()}
        state = {f"kernel.{name}": parameter for name, parameter in zip(names, parameters, strict=True)}
        values = torch.func.functional_call(caller, state | buffers, (x1, x2, diagonal))
        for name, buffer in caller.named_buffers():
            if buffer.is_floating_point() and name not in buffers:  # made on first use, in this call's precision
                buffer.data = buffer.data.to(next(caller.parameters(), buffer).dtype)
        return values
