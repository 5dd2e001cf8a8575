"""Each kind of distribution installs and runs `stepring demo` away from the checkout.

A native build takes a minute or more, so `make test` packs what it has compiled already into a
wheel, and sees that the sdist holds every source. `make dist-check` runs the `check_` function,
which builds and installs each kind as a user would.
"""

import os
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.processes import require_program, run_command

PROJECT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _build_tools_of_this_environment(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def build(*options):
    """Build into ./dist, and return what is there by suffix."""
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist"]
    run_command([*command, *options, PROJECT], timeout=900)
    return {path.suffix: path.absolute() for path in Path("dist").iterdir()}


def install(requirement, *options):
    """Install into a new virtual environment, and return that."""
    environment = Path("environment").absolute()
    run_command([sys.executable, "-m", "venv", "--without-pip", environment])
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    run_command([*pip, "install", *options, requirement], timeout=900)
    return environment


def assert_demo_runs(environment):
    script = "from stepring import _core, recording; print(_core.__file__, *recording.__path__)"
    places = run_command([environment / "bin/python", "-c", script]).stdout.split()
    assert [Path(place).is_relative_to(environment) for place in places] == [True, True]
    assert "BATCH" in run_command([environment / "bin/stepring", "demo"]).stdout


def test_the_sdist_holds_every_source_and_nothing_built():
    with tarfile.open(build("--sdist")[".gz"]) as sdist:
        packed = {Path(*Path(name).parts[1:]) for name in sdist.getnames()}
    sources = {Path(name) for name in ("CMakeLists.txt", "README.md", "pyproject.toml")}
    for folder in ("bindings", "csrc", "src"):
        files = (path for path in (PROJECT / folder).rglob("*") if path.is_file())
        sources |= {path.relative_to(PROJECT) for path in files if path.suffix != ".pyc"}
    assert sources - packed == set()
    assert not {path.parts[0] for path in packed} & {".venv", "build", "stepring-runs"}


@pytest.mark.timeout(1000)
def test_a_wheel_runs_the_demo():
    built = build("--wheel", "-Cbuild-dir=build/python")  # the Makefile's
    with zipfile.ZipFile(built[".whl"]) as wheel:
        files = set(wheel.namelist())
    assert {"stepring/py.typed", "stepring/_core.pyi", "stepring/recording/_writer.pyi"} <= files
    assert {"stepring/diagnosis/rules/rules.yaml", "stepring/views/html/scripts/page.js"} <= files
    assert not [name for name in files if name.endswith((".cpp", ".h", ".a", ".pyc"))]

    environment = install(built[".whl"], "--no-index", "--no-deps")
    # Lends the dependencies. A path line does not run that folder's editable-install hook.
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert_demo_runs(environment)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def check_an_install_with_only_the_declared_dependencies_runs_the_demo(kind):
    if kind == "git":
        require_program("git")
        requirement = f"git+{PROJECT.as_uri()}"
    else:
        (requirement,) = build(f"--{kind}").values()
    assert_demo_runs(install(requirement))
