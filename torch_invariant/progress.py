"""Progress bars, for work that turns out to be long."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

QUIET_SECONDS = 5


def progress_bar(
    description: str, unit: str, items: Iterable[Any] | None = None, shown: bool = True, **options: Any
) -> tqdm:
    """It shows in a terminal or a notebook, and never in a log."""
    hidden = None if shown else True
    return tqdm(items, description, unit=f" {unit}", delay=QUIET_SECONDS, leave=False, disable=hidden, **options)
