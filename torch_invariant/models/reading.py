"""Checks what a user passes to a function that takes data."""

import math
from typing import Any

from torch import Tensor

from ..groups.columns import is_count
from ..groups.group import Group, as_group
from .gp import as_tensor, check_finite


def read_sample(x: Any, group: Group | None, least: int = 1) -> tuple[Tensor, Group]:
    """The rows as a float64 matrix, and the group with positions in place of a DataFrame's column names."""
    group = as_group(group).resolve(list(x.columns)) if hasattr(x, "columns") else as_group(group)
    rows = as_tensor(x).detach().double()
    rows = rows[:, None] if rows.dim() == 1 else rows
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
