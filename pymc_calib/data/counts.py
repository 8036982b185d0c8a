"""Checking an option that counts something."""

from numbers import Integral


def checked_count(name: str, value: object, *, least: int = 1) -> int:
    """Return ``value`` as an int, or raise an error that names the option."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} up.")
    return int(value)
