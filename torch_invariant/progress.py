"""Progress bars, for work that turns out to be long."""

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

QUIET_SECONDS = 5


def progress_bar(description: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    return tqdm(items, description, unit=f" {unit}", delay=QUIET_SECONDS, leave=False, **options)
