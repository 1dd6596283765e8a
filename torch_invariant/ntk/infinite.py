"""The kernels of infinitely wide, fully connected networks."""

import math
from itertools import pairwise
from numbers import Real
from typing import Any

import torch
from gpytorch.constraints import Positive
from torch import Tensor

from ..averaging.leaves import Form, Profiled, Structure
from ..averaging.profiles import Profile
from ..groups.columns import is_count
from ..kernels.base import Hyperparameter, LeafKernel
from . import layers
from .networks import Activation, ScaledLinear

_PROFILES = {"erf": layers.erf, "gelu": layers.gelu}
_SLOPES = {"relu": 0.0, "abs": -1.0}
_ACTIVATIONS = ("relu", "leaky_relu", "abs", "erf", "gelu")


class _NetworkKernel(LeafKernel):
    weight_variance, bias_variance = Hyperparameter(), Hyperparameter()
    depth: int
    activation: str
    negative_slope: float
    _with_tangent: float

    def __init__(
        self,
        depth: int,
        activation: str = "relu",
        weight_variance: float = 2.0,
        bias_variance: float = 0.1,
        *,
        negative_slope: float = 0.01,
        **kwargs: Any,
    ) -> None:
        if not is_count(depth, least=0):
            raise ValueError(f"depth counts hidden layers, so it must be a whole number from 0; found {depth!r}.")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {_ACTIVATIONS}; found {activation!r}.")
        if not isinstance(negative_slope, Real) or not math.isfinite(negative_slope):
            raise ValueError(f"negative_slope must be a finite number; found {negative_slope!r}.")
        super().__init__(**kwargs)
        self.depth, self.activation = int(depth), activation
        self.negative_slope = _SLOPES.get(activation, float(negative_slope))
        for name in ("raw_weight_variance", "raw_bias_variance"):
            # In float32, a variance of 0.1 would put an error of 1e-7 into a kernel that is later made float64.
            self.register_parameter(name, torch.nn.Parameter(torch.zeros(self.batch_shape, dtype=torch.float64)))
            self.register_constraint(name, Positive())
        self.weight_variance, self.bias_variance = weight_variance, bias_variance
        self.raw_bias_variance.requires_grad_(bool(self.bias_variance.any()))

    def leaf(self, x: Tensor, columns: list[int] | None) -> Profiled:
        function = _PROFILES.get(self.activation, layers.piecewise_linear)
        setting = self.depth, self.negative_slope, self._with_tangent
        profile = Profile(function, setting=setting, reads_norms=True, gives_slopes=False, cost=1 + 2 * self.depth)
        theta = torch.stack([self.weight_variance, self.bias_variance], dim=-1)[..., None, :].to(x)
        one, width = x.new_ones(1, 1), x.shape[-1] if columns is None else len(columns)
        return Profiled(Structure(type(self).__name__, Form.DOT, columns), profile, one / width, theta, one)

    def network(self, inputs: int, width: int, outputs: int = 1, *, seed: int = 0) -> torch.nn.Sequential:
        """Build a finite network whose kernel tends to this one as its width grows. The kernel must have no batch.

        Args:
            inputs: the number of input columns.
            width: the number of units in each hidden layer.
            outputs: the number of outputs.
            seed: for the random parameters.

        Returns:
            A module from shape (..., inputs) to (..., outputs), on the CPU. It is in NTK parameterisation, so its
            parameters are standard normal, and the variances are factors in its forward pass.

        >>> tuple(NTKKernel(depth=2).network(inputs=3, width=16)(torch.ones(5, 3)).shape)
        (5, 1)
        """
        if not all(map(is_count, (inputs, width, outputs))) or self.batch_shape:
            raise ValueError(
                "A network needs a kernel with no batch, and positive whole numbers as inputs, width and outputs; "
                f"found {inputs!r}, {width!r} and {outputs!r}."
            )
        generator, sizes = torch.Generator().manual_seed(seed), [inputs, *[width] * self.depth, outputs]
        variances = self.weight_variance.item(), self.bias_variance.item()
        modules: list[torch.nn.Module] = []
        for fan_in, fan_out in pairwise(sizes):
            modules += (
                ScaledLinear(fan_in, fan_out, *variances, generator),
                Activation(self.activation, self.negative_slope),
            )
        return torch.nn.Sequential(*modules[:-1])

    def extra_repr(self) -> str:
        return f"depth={self.depth}, activation={self.activation!r}"


class NTKKernel(_NetworkKernel):
    """The neural tangent kernel of an infinitely wide, fully connected network.

    It determines how the network's output moves under gradient descent.

    Args:
        depth: the number of hidden layers, from 0.
        activation: "relu", "leaky_relu", "abs", "erf" or "gelu".
        weight_variance: the variance of each layer's weights, times its number of inputs. It is trainable.
        bias_variance: the variance of each layer's biases. It is trainable, unless it is 0.
        negative_slope: the slope of "leaky_relu" below 0. The other activations ignore it.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    >>> NTKKernel(depth=1, bias_variance=0.0)(torch.ones(1, 3)).to_dense().item()
    4.0
    """

    _with_tangent = 1.0


class NNGPKernel(_NetworkKernel):
    """The covariance of an infinitely wide, fully connected network's output at its random initialisation.

    Args:
        depth: the number of hidden layers, from 0.
        activation: "relu", "leaky_relu", "abs", "erf" or "gelu".
        weight_variance: the variance of each layer's weights, times its number of inputs. It is trainable.
        bias_variance: the variance of each layer's biases. It is trainable, unless it is 0.
        negative_slope: the slope of "leaky_relu" below 0. The other activations ignore it.
        **kwargs: GPyTorch's ``active_dims`` and ``batch_shape``.

    >>> round(NNGPKernel(depth=1, bias_variance=0.0)(torch.ones(1, 3)).to_dense().item(), 5)
    2.0
    """

    _with_tangent = 0.0
