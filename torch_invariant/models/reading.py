"""Checks what a user passes to a function that takes data."""

import math
from typing import Any

from torch import Tensor

from ..groups.columns import is_count
from ..groups.group import Group, as_group
from .gp import as_tensor, check_finite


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
