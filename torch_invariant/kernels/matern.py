"""The Matérn kernel of any smoothness."""

from numbers import Real
from typing import Any

from torch import Tensor

from ..averaging.leaves import Form, Profiled, Structure
from ..averaging.mixtures import matern_profile
from .base import LeafKernel, check_width
from .tying import ties


class GeneralMaternKernel(LeafKernel):
    """The Matérn kernel of any smoothness, accurate to 1e-8.

    Args:
        nu: the smoothness, from 0.1 to 1e6. It is not trained.
        **kwargs: GPyTorch's ``ard_num_dims``, ``lengthscale_prior``, ``lengthscale_constraint``, ``active_dims`` and
            ``batch_shape``.

    >>> import torch
    >>> kernel = GeneralMaternKernel(nu=1.0).initialize(lengthscale=1.0)
    >>> round(kernel(torch.tensor([0.0]), torch.tensor([1.0])).to_dense().item(), 4)
    0.4443
    """

    has_lengthscale = True
    nu: float

    def __init__(self, nu: float, **kwargs: Any) -> None:
        if not isinstance(nu, Real) or not 0.1 <= float(nu) <= 1e6:
            raise ValueError(f"nu must be a number from 0.1 to 1e6; found {nu!r}. RBFKernel is its limit.")
        super().__init__(**kwargs)
        self.nu = float(nu)

    def leaf(self, x: Tensor, columns: list[int] | None) -> Profiled:
        check_width(self, x, columns)
        structure, one = Structure(type(self).__name__, Form.RADIAL, columns, ties(self)), x.new_ones(1, 1)
        return Profiled(structure, matern_profile(self.nu), self.lengthscale.to(x) ** -2, one, one)

    def extra_repr(self) -> str:
        return f"nu={self.nu}"
