"""Real processes for tests: running scripts, waiting on conditions, finding helpers."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import psutil
import pytest


def wait_until(condition, timeout=20.0, what=None):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"timed out waiting for {what or condition}")
        time.sleep(0.01)
    return value


def write_script(source):
    path = Path(f"script_{uuid.uuid4().hex[:8]}.py").absolute()
    path.write_text(textwrap.dedent(source))
    return str(path)


def start_script(source, *arguments, env=None, prefix=(), **options):
    """Start Python on `source`, with pipes for all three streams."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [*prefix, sys.executable, write_script(source), *map(str, arguments)],
        env={**os.environ, **(env or {})},
        text=True,
        **(pipes | options),
    )


def run_command(command, *, env=None, code=0, timeout=200):
    """Run to the end and check the exit code, unless `code` is None."""
    result = subprocess.run(
        [str(part) for part in command],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert code in (None, result.returncode), f"{result.returncode}\n{result.stdout}{result.stderr}"
    return result


def run_script(source, *arguments, prefix=(), **options):
    return run_command([*prefix, sys.executable, write_script(source), *arguments], **options)


def run_stepring(*arguments, **options):
    return run_command([sys.executable, "-m", "stepring", *arguments], **options)


def torchrun(script, *arguments, ranks=2, restarts=0):
    """The command that launches `script` on loopback."""
    return [
        *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
        *("--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"),
        *(script, *map(str, arguments)),
    ]


def warnings_in(stderr):
    return [line for line in stderr.splitlines() if line.startswith("stepring: ")]


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def helpers(under):
    """The live helper processes of runs below the directory `under`."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        if arguments[-2:-1] == ["stepring-flusher"] and Path(arguments[-1]).is_relative_to(under):
            found.append(process)
    return found


def require_program(name):
    """The path of a system program. Without it the test is skipped, or fails under CI."""
    path = shutil.which(name)
    if path is None:
        missing(f"{name} is not installed")
    return path


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def suspend(process):
    """Stop it, and wait for each thread: they run on until one of them has taken the signal."""

    def stopped(thread):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
        return True

    process.suspend()
    wait_until(lambda: all(map(stopped, process.threads())), what="the process to stop")
