"""Which part of the package may import which, and what a trainer is made to load."""

import ast
import re
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]
PACKAGE = PROJECT / "src/stepring"

# A part may import those before it.
LAYERS = (
    *("model", "recording", "adapters", "hyperpod", "run", "steps", "goodput", "diagnosis"),
    *("report", "live", "devices", "files", "otlp", "flusher", "serve", "cluster", "views", "cli"),
)
IN_THE_TRAINER = ("recording", "adapters", "hyperpod")
# Against the order, and so only inside a function, when an option asks for it.
ON_REQUEST = {
    ("recording", "stepring.flusher"),
    ("recording", "stepring.otlp"),
    ("recording", "stepring.adapters._auto"),
    ("adapters", "stepring.hyperpod._auto"),
}
FRAMEWORKS = {"keras", "lightning", "pytorch_lightning", "ray", "torch", "transformers"}
NATIVE_LAYERS = (
    "base",
    "ring",
    "journal",
    "spans",
    "samples",
    "lines",
    "otlp",
    "receive",
    "flusher",
)


def imports(node, lazy=False):
    """Each module imported at run time, and whether that is inside a function."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, lazy) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        whole = node.module == "stepring"
        yield from ((f"stepring.{a.name}" if whole else node.module, lazy) for a in node.names)
    typing_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if typing_only else ast.iter_child_nodes(node):
        yield from imports(child, lazy or isinstance(node, ast.FunctionDef))


def imports_of(part):
    paths = sorted((PACKAGE / part).rglob("*.py"))
    assert paths
    return [(path.name, *each) for path in paths for each in imports(ast.parse(path.read_text()))]


def test_every_folder_has_its_place_in_the_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("part", LAYERS)
def test_a_part_imports_none_that_comes_after_it(part):
    later = tuple(f"stepring.{each}" for each in LAYERS[LAYERS.index(part) + 1 :])
    assert [
        (file, module)
        for file, module, lazy in imports_of(part)
        if module.startswith(later) and not (lazy and (part, module) in ON_REQUEST)
    ] == []


@pytest.mark.parametrize("part", IN_THE_TRAINER)
def test_what_runs_in_a_trainer_imports_only_the_standard_library_and_its_framework(part):
    allowed = {"stepring", *sys.stdlib_module_names}
    assert [
        (file, module)
        for file, module, lazy in imports_of(part)
        if (top := module.partition(".")[0]) not in allowed
        and not (top in FRAMEWORKS and (lazy or part != "recording"))
    ] == []


def test_the_modules_that_all_parts_share_import_only_the_standard_library():
    for name in ("_atomic", "_version", "_words"):
        modules = {module for module, _ in imports(ast.parse((PACKAGE / f"{name}.py").read_text()))}
        assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names


def test_only_the_documented_modules_look_public():
    modules = {
        str(path.relative_to(PACKAGE).with_suffix("")).removesuffix("/__init__")
        for path in PACKAGE.rglob("*.py")
        if not path.name.startswith("_")
        or (path.match("adapters/*/__init__.py") and "__all__" in path.read_text())
    }
    assert modules == {f"adapters/{name}" for name in ("keras", "lightning", "ray", "transformers")}


@pytest.mark.parametrize("part", NATIVE_LAYERS)
def test_native_code_includes_no_later_part_and_no_python(part):
    later = (*(f"{each}/" for each in NATIVE_LAYERS[NATIVE_LAYERS.index(part) + 1 :]), "Py", "py")
    assert [
        (path.name, header)
        for path in sorted((PROJECT / "csrc" / part).iterdir())
        for header in re.findall(r'#include ["<](.*)[">]', path.read_text())
        if header.startswith(later)
    ] == []
