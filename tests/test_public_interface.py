"""Pins the public names and signatures. After an addition, run ``python -m tests.test_public_interface``."""

import inspect
import re
import runpy
from pathlib import Path

import pymc_calib as pmc

PINNED = Path(__file__).with_name("public_interface.txt")
DOCS = Path(__file__).parents[1] / "docs"
INTERNAL = set(runpy.run_path(str(DOCS / "conf.py"))["_INTERNAL"].split(", "))


def signature_of(function):
    """Leave the annotations out, since their text changes with the libraries' versions."""
    parameters = inspect.signature(function).parameters.values()
    text = str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def describe(name, value):
    if inspect.ismodule(value):
        for member in sorted(value.__all__):
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield from describe_class(name, value)
    else:
        yield name + signature_of(value)


def describe_class(name, cls):
    """Of what it inherits, only our own members count."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pymc_calib")]
    members = {member for base in ours for member in [*vars(base), *inspect.get_annotations(base)]}
    constructor = next((member for member in ("__init__", "__new__") if member in members), None)
    yield f"class {name}" + (signature_of(getattr(cls, constructor)) if constructor else "")
    for member in sorted(members - INTERNAL):
        if member == "__call__" or not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"{name}.{member}" + (signature_of(value) if is_method else "")


def test_the_interface_is_the_pinned_one():
    assert list(describe("pmc", pmc)) == PINNED.read_text().splitlines()


def test_the_api_page_has_every_public_name():
    page = (DOCS / "api.md").read_text()
    documented = re.findall(r"^\.\. auto\w+:: [\w.]+\.(\w+)$", page, re.MULTILINE)
    assert sorted(documented) == sorted(pmc.__all__)


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe("pmc", pmc)) + "\n")
