"""What `.importlinter` cannot say of the layout, and what a trainer is made to load."""

import ast
import re
import sys
from collections import Counter
from pathlib import Path

import pytest

import stepring

PROJECT = Path(__file__).parents[1]
PACKAGE = PROJECT / "src/stepring"

IN_THE_TRAINER = ("model", "config", "recording", "adapters", "hyperpod", "_auto.py", "_ids.py")
IN_THE_TRAINER += ("_atomic.py", "_pickled.py", "_start.py", "_version.py", "_warn.py", "_words.py")
FRAMEWORKS = {"keras", "lightning", "pytorch_lightning", "ray", "torch", "transformers"}
NATIVE_LAYERS = (
    "base",
    "ring",
    "journal",
    "spans",
    "steps",
    "samples",
    "lines",
    "files",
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


def trees(part="."):
    root = PACKAGE / part
    paths = [root] if root.is_file() else sorted(root.rglob("*.py"))
    assert paths
    return [(str(path.relative_to(PACKAGE)), ast.parse(path.read_text())) for path in paths]


def imports_of(part):
    return [(file, *each) for file, tree in trees(part) for each in imports(tree)]


def test_no_part_imports_the_whole_package():
    """Or it would have every layer. The demo's job is a user's program."""
    whole = {"stepring", *(f"stepring.{name}" for name in stepring.__all__)}
    assert {file for file, module, _ in imports_of(".") if module in whole} == {"cli/_demo_job.py"}


@pytest.mark.parametrize("part", IN_THE_TRAINER)
def test_what_runs_in_a_trainer_imports_only_the_standard_library_and_its_framework(part):
    allowed = {"stepring", *sys.stdlib_module_names}
    assert [
        (file, module)
        for file, module, lazy in imports_of(part)
        if (top := module.partition(".")[0]) not in allowed
        and not (top in FRAMEWORKS and (lazy or part in ("adapters", "hyperpod")))
    ] == []


@pytest.mark.parametrize("part", ["adapters", "hyperpod", "_auto.py"])
def test_an_adapter_uses_no_private_member_of_the_recorder(part):
    private = {name for name in dir(stepring.Recorder) if re.match("_[a-z]", name)}
    assert [
        (file, ast.unparse(node))
        for file, tree in trees(part)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private
        if ast.unparse(node.value) not in ("self", "super()")
    ] == []


def test_few_dictionaries_are_untyped():
    """Those that are lie at the edges, where JSON and YAML come and go."""
    lines = [
        f"{path.name}: {line.strip()}"
        for path in PACKAGE.parent.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
        for line in path.read_text().splitlines()
        if re.search(r"(dict|Mapping)\[\w+, Any\]", line)
    ]
    assert len(lines) <= 25, "\n".join(lines)


def test_no_folder_has_more_than_20_files():
    paths = (path for path in PACKAGE.parent.rglob("*") if path.suffix not in (".pyc", ".so"))
    sizes = Counter(path.parent for path in paths if path.is_file())
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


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
