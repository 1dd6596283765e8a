"""Reads and checks the data and the numbers that a user passes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..devices import check_float64
from ..groups.columns import is_count
from ..groups.group import Group, as_group


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is, and a copy of anything else that holds numbers."""
    if isinstance(values, Tensor):
        return values
    array = np.array(values, order="C")
    return torch.from_numpy(array if array.dtype == np.float32 else array.astype(np.float64))


def read_points(x: Any, like: Tensor) -> Tensor:
    """New points, in the precision and on the device of the training inputs."""
    x = as_tensor(x).to(like)
    x = x[:, None] if x.dim() == 1 else x
    if x.dim() < 2 or x.shape[-1] != like.shape[-1]:
        raise ValueError(f"Expected points of shape (..., m, {like.shape[-1]}); found shape {tuple(x.shape)}.")
    return x


def check_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        index = tuple((~values.isfinite()).nonzero()[0].tolist())
        raise ValueError(f"{name} holds NaN or infinity, first at index {index}. Drop those rows or fill them in.")


def read_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot hold float64 tensors here ({error}). Use 'cpu'.") from None


def group_for(table: Any, group: Group | None) -> Group:
    """The group with positions in place of a DataFrame's column names."""
    group, names = as_group(group), column_names(table)
    if names is None:
        return group
    numbers = [column for column in group.columns if isinstance(column, int)]
    if set(numbers) <= set(names) and any(names.index(number) != number for number in numbers):
        raise ValueError(
            f"The numbers in {group!r} could be positions or this table's column labels, which differ. Pass "
            "X.to_numpy() for positions, or make the labels strings and name them."
        )
    return group.resolve(names)


def column_names(table: Any) -> list[Any] | None:
    return list(table.columns) if hasattr(table, "columns") else None


def check_columns(name: str, table: Any, expected: Any) -> None:
    """A table with names must have the expected ones, if any are."""
    if expected is not None and column_names(table) not in (None, list(expected)):
        raise ValueError(f"{name} must have the training data's columns in their order: {list(expected)}.")


def read_sample(x: Any, group: Group | None, least: int = 1) -> tuple[Tensor, Group]:
    """The rows as a float64 matrix, and the group with positions in place of a DataFrame's column names."""
    group = group_for(x, group)
    rows = as_tensor(x).detach()
    check_float64(rows.device)
    rows = (rows[:, None] if rows.dim() == 1 else rows).double()
    if rows.dim() != 2 or len(rows) < least or not rows.numel():
        raise ValueError(f"x must be a matrix of at least {least} rows; found shape {tuple(rows.shape)}.")
    check_finite("x", rows)
    group.on(rows.shape[1])
    return rows, group


def read_targets(y: Any, x: Tensor) -> Tensor:
    values = as_tensor(y).detach().to(x)
    if values.shape not in (x.shape[:1], (len(x), 1)):
        raise ValueError(f"y must have one value for each of the {len(x)} rows; found shape {tuple(values.shape)}.")
    check_finite("y", values)
    return values.flatten()


def read_number(name: str, value: Any) -> float:
    number = float(value.detach() if isinstance(value, Tensor) else value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be a finite number from 0; found {value!r}.")
    return number


def read_count(name: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        raise ValueError(f"{name} must be a whole number from {least}; found {value!r}.")
    return int(value)
