"""Reads the ways in which a user can name columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

Column = int | str
Columns = int | Iterable[Column] | Iterable[Iterable[Column]]
Blocks = tuple[tuple[Column, ...], ...]

MAX_COLUMNS = 1 << 22  # an image of 2,048 × 2,048 pixels


def first_columns(count: int) -> tuple[int, ...]:
    """Refuses a count whose columns alone would fill the memory."""
    if count > MAX_COLUMNS:
        raise ValueError(
            f"A group can act on at most {MAX_COLUMNS:,} columns; found {count:,}. Give the number of columns, not "
            "the order of the group."
        )
    return tuple(range(count))


def plain(value: Any) -> Any:
    """Turn arrays, tensors, ranges and their scalars into nested tuples of Python values."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return tuple(plain(item) for item in value)
    return value


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def read_blocks(columns: Columns) -> Blocks:
    """Read a count, a list of columns or a list of equally long blocks."""
    items = plain(columns)
    if is_count(items):
        items = first_columns(items)
    if not isinstance(items, tuple) or not items:
        raise ValueError(f"columns must be a positive count, a list of columns or a list of blocks; found {columns!r}.")
    blocks = tuple(item if isinstance(item, tuple) else (item,) for item in items)
    lengths = sorted({len(block) for block in blocks})
    if len(lengths) > 1 or lengths == [0]:
        raise ValueError(f"Blocks of columns must be equally long and not empty; found lengths {lengths}.")
    for column, uses in Counter(flatten(blocks)).items():
        if not (is_count(column, least=0) or isinstance(column, str)):
            raise ValueError(f"A column is a position from 0 or a DataFrame's column name; found {column!r}.")
        if uses > 1:
            raise ValueError(f"Column {column!r} is named {uses} times. Name each column once.")
    return blocks


def flatten(blocks: Blocks) -> tuple[Column, ...]:
    return tuple(column for block in blocks for column in block)


def position(column: Column, names: Sequence[str]) -> int:
    if isinstance(column, int):
        return column
    if names.count(column) != 1:
        raise ValueError(
            f"Column {column!r} is named, which the data must have exactly once; its columns are {list(names)}."
        )
    return names.index(column)
