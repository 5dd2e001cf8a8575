"""Each kind of distribution installs and runs `stepring demo` away from the checkout.

A native build takes a minute or more, so `make test` does one, offline: a wheel from the sdist.
`make dist-check` runs the `check_` function, which installs each kind as a user would.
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


@pytest.mark.timeout(1000)
def test_a_wheel_built_from_the_sdist_runs_the_demo():
    built = build("-Ccmake.build-type=None")  # optimising doubles the time, and proves no more

    with tarfile.open(built[".gz"]) as sdist:
        top_level = {Path(name).parts[1] for name in sdist.getnames()}
    assert not top_level & {".venv", "build", "stepring-runs"}
    with zipfile.ZipFile(built[".whl"]) as wheel:
        files = set(wheel.namelist())
    assert {"stepring/py.typed", "stepring/_core.pyi", "stepring/recording/_writer.pyi"} <= files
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
