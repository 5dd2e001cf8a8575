"""The native reader of stacks, against a running interpreter."""

import _thread
import os
import platform
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import stepring
from stepring.recording import _connection, _writer
from support.journal import events
from support.processes import require_program, run_command, run_script, wait_until
from support.stacks import walk_a_busy_rank

ROOT = Path(__file__).parents[2]


def test_no_frame_of_a_busy_thread_is_false():
    walk_a_busy_rank(sys.executable, _writer.__file__, 10_000)


def find_python(minor):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    probe = "import sysconfig as s; assert not s.get_config_var('Py_GIL_DISABLED')"
    probe += "; print(s.get_path('include'))"
    for folder in (*map(Path, os.get_exec_path()), *pyenv.glob("versions/*/bin")):
        if (python := folder / f"python3.{minor}").exists():
            result = subprocess.run([python, "-c", probe], capture_output=True, text=True)
            if result.returncode == 0 and Path(result.stdout.strip(), "Python.h").exists():
                return python, result.stdout.strip()
    pytest.skip(f"there is no Python 3.{minor} with its headers on PATH or in pyenv")


@pytest.mark.stress
@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_a_million_walks_on_each_python(minor):
    """Only the per-event bindings are compiled again."""
    python, include = find_python(minor)
    built = ROOT / "build/python"
    run_command(
        [
            *(require_program("c++"), "-std=c++20", "-shared", "-fPIC", "-pthread", "-w"),
            *(f"-I{folder}" for folder in (include, ROOT / "csrc", ROOT / "bindings")),
            *(built / "bindings/writer.cpp", ROOT / "bindings/interpreter.cpp"),
            *(built / "csrc/libstepring.a", "-o", "_writer.so"),
        ],
        timeout=900,
    )
    print(walk_a_busy_rank(python, Path("_writer.so").absolute(), 60_000))  # of 17 walks each


def test_names_of_every_width_and_lines_far_apart_are_read():
    source = "def é():\n return 漢()\n" + "\n" * 5000 + "def 漢():\n x = (1,\n\n 2)\n return take()"
    names = {"take": lambda: _writer.count_stacks(_writer.this_thread(), 1)}
    exec(compile(source, "/a/🙂\n\udc80.py", "exec"), names)
    (stack,) = names["é"]()
    assert stack.split("\n")[-3:-1] == ["/a/🙂??.py:2 é", "/a/🙂??.py:5007 漢"]


def test_a_thread_that_has_ended_or_never_was_gives_no_stack():
    found, before = [], _thread._count()
    thread = threading.Thread(target=lambda: found.append(_writer.this_thread()))
    thread.start()
    thread.join()
    wait_until(lambda: _thread._count() <= before)
    nowhere = [{"state": address, "id": 0} for address in (0, 8, 1 << 40, (1 << 64) - 8)]
    for each in (*found, *nowhere):
        assert _writer.count_stacks(each, 3) == {"": 3}


STALLS = """
    import time, stepring

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(0.8)

    with stepring.start(run="job", dir=".") as recorder:
        for step in range(15):
            with recorder.span("BATCH"):
                time.sleep(0.03)
        before_the_stall()
        descend(900)
"""


def recorded_stacks():
    return [
        e["attributes"]["stepring.stack"] for e in events("job") if e["event"] == "PYTHON_STACK"
    ]


def test_a_filter_that_kills_for_process_vm_readv_is_survived_and_a_deep_stack_is_cut(stacks):
    number = {"x86_64": 310, "aarch64": 270}.get(platform.machine())
    if number is None:
        pytest.skip("the call's number on this machine is not listed")
    install_filter = f"""
    import ctypes, platform, struct

    def before_the_stall():
        rules = [(0x20, 0, 0, 0), (0x15, 0, 1, {number}), (6, 0, 0, 1 << 31), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in rules))
        libc, seccomp = ctypes.CDLL(None), 317 if platform.machine() == "x86_64" else 277
        assert libc.prctl(38, 1, 0, 0, 0) == 0  # no new privileges
        program = struct.pack("HP", len(rules), ctypes.addressof(code))
        assert libc.syscall(seccomp, 1, 1, program) == 0  # for every thread
    """
    run_script(install_filter + STALLS)
    stack = recorded_stacks()[-1]
    assert len(stack) <= 7 << 10
    assert re.fullmatch(r".* <module>(\n.* descend)+\n\.\.\.(\n.* descend)+", stack)


def test_an_unknown_interpreter_gives_no_stack_and_a_note(stacks, monkeypatch):
    monkeypatch.setattr(_connection, "_stack_trouble", lambda: "unknown_layout")
    exec("if True:" + STALLS.replace("900", "1"), {"before_the_stall": lambda: None})
    assert recorded_stacks() == []
    notes = stepring.open_run("job").report()["diagnosis"]["notes"]
    assert any(note.startswith("No Python stack can be taken of rank 0") for note in notes)
