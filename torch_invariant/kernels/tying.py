"""Lengthscales that are shared by the columns that a group mixes."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import AdditiveKernel, Kernel, MultitaskKernel, ProductKernel, ScaleKernel
from torch import Tensor

from ..groups.group import Group, as_group
from ..groups.listing import orbit_means
from .base import WrappingKernel

_PER_COLUMN = ("raw_lengthscale", "raw_variance", "raw_period_length")


class Tied(Interval):
    """A constraint that spreads one raw value for each label over all the columns with that label.

    The tie is part of the kernel's structure: no optimiser step, setter or loaded state can undo it.
    """

    def __init__(self, untied: Interval, labels: Sequence[int]) -> None:
        super().__init__(0.0, 1.0, untied._transform, untied._inv_transform)
        self.untied = untied
        self.labels = list(labels)
        self.lower_bound, self.upper_bound = untied.lower_bound, untied.upper_bound

    def transform(self, tensor: Tensor) -> Tensor:
        spreads = tensor.shape[-1:] == (max(self.labels) + 1,)  # a setter may give one value for all
        return self.untied.transform(tensor[..., self.labels] if spreads else tensor)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        """Unequal values within a tie are replaced by their mean."""
        values = transformed_tensor
        if _has_columns(values):
            first_columns = np.unique(self.labels, return_index=True)[1]
            values = orbit_means(values, np.array(self.labels))[..., first_columns.tolist()]
        return self.untied.inverse_transform(values)

    def __repr__(self) -> str:
        return f"Tied({self.untied!r}, {len(set(self.labels))} values for {len(self.labels)} columns)"


def tie_lengthscales(base_kernel: Kernel, group: Group | None) -> Kernel:
    """Copy an ARD kernel, with one lengthscale for each set of columns that the group mixes.

    The copy commutes with the group, so ``InvariantKernel`` averages it over one input only, which is ``group.order``
    times less work.

    Args:
        base_kernel: a GPyTorch kernel, which is left unchanged. In a sum, a product or a scaled kernel, every part is
            tied. Bounds that are given column by column are refused.
        group: a group from ``torch_invariant.groups`` whose columns are given by position, or None.

    Returns:
        The copy. Its ``lengthscale`` still has one entry for each column, and each set starts from its mean.

    >>> from gpytorch.kernels import RBFKernel
    >>> from torch_invariant.groups import Symmetric
    >>> tied = tie_lengthscales(RBFKernel(ard_num_dims=4), Symmetric(3))
    >>> tuple(tied.lengthscale.shape), tuple(tied.raw_lengthscale.shape)
    ((1, 4), (1, 2))
    """
    group, tied = as_group(group), deepcopy(base_kernel)
    reach = max((column + 1 for column in group.columns if isinstance(column, int)), default=0)
    for kernel, columns in readers(tied):
        for name in _per_column_parameters(kernel):
            read = columns or list(range(getattr(kernel, name.removeprefix("raw_")).shape[-1]))
            orbits = group.on(max(max(read) + 1, reach if columns else 0)).column_orbits
            _tie(kernel, name, np.unique(orbits[read], return_inverse=True)[1].tolist())
    return tied


def ties(kernel: Kernel) -> list[tuple[int, ...]] | None:
    """For each column that the kernel reads, which raw values it uses. None if all use the same."""
    constraints = {name: kernel.constraint_for_parameter_name(name) for name in _per_column_parameters(kernel)}
    labels = [
        constraint.labels if isinstance(constraint, Tied) else range(getattr(kernel, name).shape[-1])
        for name, constraint in constraints.items()
    ]
    return list(zip(*labels, strict=True)) if labels else None


def _per_column_parameters(kernel: Kernel) -> list[str]:
    own = dict(kernel.named_parameters(recurse=False))
    return [
        name
        for name in _PER_COLUMN
        if name in own and (_has_columns(own[name]) or isinstance(kernel.constraint_for_parameter_name(name), Tied))
    ]


def _has_columns(values: Tensor | float) -> bool:
    return isinstance(values, Tensor) and values.dim() > 0 and values.shape[-1] > 1


def readers(
    kernel: Kernel, columns: list[int] | None = None, selects: bool = True
) -> Iterator[tuple[Kernel, list[int] | None]]:
    """Each kernel in a composition, with the input columns that reach its ``forward``."""
    if selects and kernel.active_dims is not None:
        columns = [column if columns is None else columns[column] for column in kernel.active_dims.tolist()]
    yield kernel, columns
    if isinstance(kernel, AdditiveKernel | ProductKernel):
        for part in kernel.kernels:
            yield from readers(part, columns, selects=True)
    elif isinstance(kernel, ScaleKernel | WrappingKernel):
        yield from readers(kernel.base_kernel, columns, selects=isinstance(kernel, WrappingKernel))
    elif isinstance(kernel, MultitaskKernel):
        yield from readers(kernel.data_covar_module, columns, selects=False)


def _tie(kernel: Kernel, name: str, labels: list[int]) -> None:
    raw, old = getattr(kernel, name), kernel.constraint_for_parameter_name(name)
    untied = old.untied if isinstance(old, Tied) else old
    if _has_columns(untied.lower_bound) or _has_columns(untied.upper_bound):
        raise ValueError(f"Cannot tie {name}, whose bounds are given column by column. Give one pair of bounds.")
    new = Tied(untied, labels)
    with torch.no_grad():
        kernel.register_parameter(
            name, torch.nn.Parameter(new.inverse_transform(old.transform(raw)), raw.requires_grad)
        )
    kernel.register_constraint(name, new)
