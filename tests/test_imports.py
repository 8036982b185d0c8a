"""The package's imports run one way, and each outside one is declared."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pymc_calib"
LAYERS = [
    "storage",
    "data",
    "gp",
    "learning",
    "simulators",
    "forward",
    "models",
    "steps",
    "sampling",
    "analysis",
    "plots",
]
ALLOWED = {layer: set(LAYERS[:position]) for position, layer in enumerate(LAYERS)} | {
    "gp": set(),
    "learning": {"storage", "gp"},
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


@pytest.mark.parametrize("layer", ["gp", "learning", "forward"])
def test_the_numerics_need_no_pymc(layer):
    assert not {parts[0] for _, parts in imports_in(PACKAGE / layer)} & {"pymc", "pytensor"}


# They have no underscore, but are a compiled function's insides.
INTERNALS = {"vm", "jit_fn", "maker", "input_storage"}


def names_in(source):
    """Return what a module imports from PyMC or PyTensor, its attributes, and what its classes define."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] in ("pymc", "pytensor"):
                names |= {*module.split("."), *(alias.name for alias in node.names)}
            case ast.Import():
                paths = [alias.name.split(".") for alias in node.names]
                names |= {part for path in paths if path[0] in ("pymc", "pytensor") for part in path}
            case (
                ast.Attribute(attr=name)
                | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(name), *_])
            ):
                names.add(name)
            case ast.ClassDef():
                names |= defined_in(node.body)
    return names


def defined_in(statements):
    names = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assignments = [node for node in statements if isinstance(node, ast.Assign | ast.AnnAssign)]
    return names | {
        node.id
        for assignment in assignments
        for node in ast.walk(assignment)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }


def own_names(source):
    """Return the private names that a module gives to its methods, and to attributes that it sets."""
    nodes = list(ast.walk(ast.parse(source)))
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return methods | {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }


@pytest.fixture(scope="module")
def private_uses():
    """Return a function that gives the private names of PyMC's and PyTensor's that a module uses."""
    import pymc
    import pytensor

    text = "".join(
        path.read_text() for each in (pymc, pytensor) for path in Path(each.__file__).parent.rglob("*.py")
    )
    theirs = set(re.findall(r"\b_[a-zA-Z]\w*", text)) - set(dir(NamedTuple("Any", []))) | INTERNALS
    # A name that we define is ours, unless it overrides one of a class that we extend.
    bases = pymc.step_methods.compound.BlockedStep, pymc.SymbolicRandomVariable, pymc.Continuous, pymc.Model
    hooks = {name for base in bases for name in [*dir(base), *base.__annotations__]}
    ours = set().union(*(own_names(path.read_bytes()) for path in PACKAGE.rglob("*.py"))) - hooks
    return lambda source: names_in(source) & theirs - ours


def test_private_names_of_pymc_and_pytensor_are_used_in_one_module(private_uses):
    uses = {path.name: names for path in PACKAGE.rglob("*.py") if (names := private_uses(path.read_bytes()))}
    assert uses.pop("pymc_private.py")
    assert uses == {}


@pytest.mark.parametrize(
    "source",
    [
        "from pytensor.graph.replace import _vectorize_node",
        "step.step_adapt._tuned_stats.clear()",
        "getattr(step.step_adapt, '_tuned_stats')",
        "function.vm.jit_fn(argument)",
        "class Step:\n    _state_class = None",
        "class RV:\n    _print_name = None",
        "class Step:\n    def _progressbar_config(cls): ...",
    ],
)
def test_each_kind_of_private_use_is_seen(private_uses, source):
    assert private_uses(source)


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
