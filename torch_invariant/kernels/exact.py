"""Our solvers for any kernel."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from ..averaging.expressions import Expression, broadcast
from ..averaging.methods import unaveraged
from .base import WrappingKernel, read_inputs
from .describe import describe
from .prediction import KernelMatrix


class ExactKernel(WrappingKernel):
    """A kernel with unchanged values, whose likelihood, means and variances are as exact as Cholesky's at every size.

    Above 800 points, GPyTorch switches to iterative solves with loose tolerances. In a model, the kernels of this
    library prevent that by themselves, also inside a ``ScaleKernel``. But when you add or multiply kernels, GPyTorch
    chooses the solver, so wrap the whole sum or product. Also wrap a scaled kernel if you call ``solve`` on its matrix
    yourself.

    Args:
        kernel: any GPyTorch kernel.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    >>> from gpytorch.kernels import LinearKernel, RBFKernel
    >>> from torch_invariant import InvariantKernel, groups
    >>> kernel = ExactKernel(LinearKernel() + InvariantKernel(RBFKernel(), groups.Symmetric(3)))
    """

    same_values = True

    def __init__(self, kernel: Kernel, **kwargs: Any) -> None:
        super().__init__(kernel, **kwargs)

    def expression(self, x: Tensor, **params: Any) -> Expression:
        return _expression(self.base_kernel, x, params)


def exact_covariance(kernel: Kernel, x1: Tensor, x2: Tensor) -> KernelMatrix:
    """What ``ExactKernel(kernel)(x1, x2)`` returns, for models that keep their kernel unwrapped."""
    x1, x2 = read_inputs(x1, x2, kernel)
    return KernelMatrix.of(_expression(kernel, x1, {}), x1, x2)


def overrides_forward(model: Any, known: Any) -> bool:
    """Whether the model has a prior of its own, in place of that of the ``known`` class. ``prior_at`` would miss it."""
    return getattr(model.forward, "__func__", None) is not known.forward


def prior_at(model: Any, x: Tensor, images: Tensor, train_x: Tensor) -> tuple[Any, ...]:
    """What ``ExactGP`` needs to predict at ``x``, with the kernel taken at ``images`` of it, but for a normal's class.

    GPyTorch would join the two sets of points, and so copy the training inputs for each batch of new ones.
    """
    images, train_x = read_inputs(images, train_x, model.covar_module)
    expression = _expression(model.covar_module, images, {})
    prior, cross = (KernelMatrix.of(expression, images, other) for other in (images, train_x))
    batch = broadcast(cross.batch_shape, model.train_targets.shape[:-1])
    return model.mean_module(x), prior, cross, batch, x.shape[-2:-1]


def _expression(kernel: Kernel, x: Tensor, params: dict[str, Any]) -> Expression:
    return unaveraged(describe(kernel, x, **params), x.shape[-1])
