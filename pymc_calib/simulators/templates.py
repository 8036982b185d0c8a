"""Text with ``{name}`` or ``{name:format}`` where a value belongs."""

import re
from collections.abc import Iterable, Mapping

from pymc_calib.simulators.calls import MismatchError


def names_in(template: str, names: Iterable[str]) -> set[str]:
    """Return those of ``names`` that have a place in the template."""
    return {place["name"] for place in _places(names).finditer(template)}


def fill(template: str, values: Mapping[str, object]) -> str:
    """Put in the values. Other braces stay as they are, so JSON and C need no escaping."""
    return _places(values).sub(
        lambda place: _as_text(place["name"], values[place["name"]], place["format"] or ""), template
    )


def _places(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile(rf"\{{(?P<name>{'|'.join(map(re.escape, names))})(?::(?P<format>[^{{}}\n]*))?\}}")


def _as_text(name: str, value: object, spec: str) -> str:
    if spec.endswith("d") and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return format(value, spec)
    except ValueError as error:
        raise MismatchError(f"{name} = {value!r} cannot be written as {{{name}:{spec}}}: {error}.") from None
