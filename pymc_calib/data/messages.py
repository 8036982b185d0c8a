"""Pieces shared by the errors and warnings about data."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_PACKAGE = str(Path(__file__).parents[1])


def warn(message: str) -> None:
    """Warn at the line of the user's code that called into the package."""
    warnings.warn(message, UserWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE,))


def shown(value: object) -> str:
    """Return a value as the user would type it."""
    return repr(value.item() if isinstance(value, np.generic) else value)


def listed(values: Iterable[object], *, most: int = 8) -> str:
    """Return the first few values, and say how many are left out."""
    items = list(values)
    text = ", ".join(map(shown, items[:most]))
    return text if len(items) <= most else f"{text} and {len(items) - most} more"


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 run" or "3 runs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
