"""Progress bars."""

import logging
import sys
from typing import NoReturn

from tqdm import tqdm


def progress(label: str, unit: str, total: int | None = None, done: int = 0, keep: bool = False) -> "tqdm[NoReturn]":
    """A bar on the rank that logs. In a log file it is redrawn rarely, and not at all for short work."""
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=total is not None and total >= 100_000,
        leave=keep,
        dynamic_ncols=True,
        delay=0 if keep else 1 if on_terminal else 30,
        mininterval=0.2 if on_terminal else 30,
        disable=not logging.getLogger("shardtune").isEnabledFor(logging.INFO),
    )
