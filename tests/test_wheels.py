"""What `make wheels` checks, once it has built the wheels and fetched their Pythons."""

import re
import sys
from pathlib import Path

import pytest

from support.processes import run_command
from support.stacks import walk_a_busy_rank

PROJECT = Path(__file__).parents[1]


def pip_install(python, *arguments, **options):
    """Into a new environment, of which it returns the folder of programs and pip's result."""
    run_command([PROJECT / f"build/wheels/python{python}/bin/python", "-m", "venv", "environment"])
    programs = Path("environment/bin").absolute()
    return programs, run_command([programs / "pip", "install", *arguments], **options)


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def check_a_wheel_installs_with_no_compiler_and_works(minor):
    (wheel,) = PROJECT.glob(f"dist/*-cp3{minor}-*manylinux*.whl")
    audit = run_command([sys.executable, "-m", "auditwheel", "show", wheel]).stdout
    assert int(re.search(r'platform\s+tag:\s+"manylinux_2_(\d+)_', audit)[1]) <= 28

    programs, _ = pip_install(f"3.{minor}", "--only-binary=:all:", wheel, env={"PATH": "nowhere"})
    demo = run_command([programs / "stepring", "demo"], env={"PATH": str(programs)})
    assert "BATCH" in demo.stdout
    (module,) = programs.parent.glob("lib/python3.??/site-packages/stepring/recording/_writer.*.so")
    assert bytes(PROJECT / "build") not in module.read_bytes()  # as a place to look for libraries
    walk_a_busy_rank(programs / "python", module, 10_000)


def check_free_threaded_python_is_refused_with_the_remedy():
    _, result = pip_install("3.14t", "--no-deps", PROJECT, code=1)
    said = " ".join((result.stdout + result.stderr).split())
    assert "does not support free-threaded Python" in said
    assert "Use the usual build of the same version" in said
