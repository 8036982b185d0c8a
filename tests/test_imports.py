"""The package's imports run one way, and each outside one is declared."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pymc_calib"
LAYERS = ["storage", "data", "gp", "simulators", "models", "steps", "sampling", "analysis", "plots"]
ALLOWED = {layer: set(LAYERS[:position]) for position, layer in enumerate(LAYERS)} | {
    "gp": set(),
    "simulators": {"storage", "data"},
}
# Imported only while running inside it, to draw progress in a notebook.
HOSTS = {"IPython"}


def imports_in(folder):
    """Yield the file and the dotted name's parts for every import, those inside functions too."""
    for path in sorted(folder.rglob("*.py")):
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(file.parent.parts))
                yield from ((file, [*module.split("."), alias.name]) for alias in node.names)


def normalised(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement).group()).lower()


@pytest.fixture(scope="module")
def dependencies():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_every_module_is_in_a_layer():
    tops = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert tops == {*LAYERS, "__init__.py"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    allowed = [[name] for name in ALLOWED[layer] | {layer}]
    ours = [(file, parts) for file, parts in imports_in(PACKAGE / layer) if parts[0] == "pymc_calib"]
    assert ours
    assert [(file, parts) for file, parts in ours if parts[1:2] not in allowed] == []


def test_the_gaussian_processes_need_no_pymc():
    assert not {parts[0] for _, parts in imports_in(PACKAGE / "gp")} & {"pymc", "pytensor"}


def test_private_names_of_pymc_are_imported_in_one_module():
    files = {
        file.name
        for file, parts in imports_in(PACKAGE)
        if parts[0] == "pymc" and any(part.startswith("_") for part in parts)
    }
    assert files <= {"pymc_private.py"}


def test_every_outside_import_is_declared(dependencies):
    declared, providers = set(map(normalised, dependencies)), packages_distributions()
    outside = {parts[0] for _, parts in imports_in(PACKAGE)} - {
        "pymc_calib",
        *sys.stdlib_module_names,
        *HOSTS,
    }
    assert "pymc" in outside
    assert {
        name for name in outside if declared.isdisjoint(map(normalised, providers.get(name, [])))
    } == set()


def test_every_dependency_has_a_lower_bound(dependencies):
    assert [requirement for requirement in dependencies if ">=" not in requirement] == []
