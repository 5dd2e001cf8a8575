"""`stepring run`: runs a command so that each Python process in it is instrumented."""

import contextlib
import dataclasses
import os
import re
import resource
import signal
import sys
import time
from typing import NoReturn

from rich.console import Console

import _stepring_boot
from stepring._ids import clock_attributes
from stepring._warn import warn_once
from stepring.config import (
    LAUNCHED_VARIABLE,
    launcher_rank,
    lone_run_name,
    resolve_settings,
    safe_run_name,
    shared_run_name,
)

_PASSED_ON = {
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1),
    *(signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG),
}
_FROM_THE_TERMINAL = 0x80  # SI_KERNEL
_LAST_WORD_S = 3.0  # for the flusher to write down a death


def launch(command: list[str]) -> NoReturn:
    """Run `command`, print its report, and end as it did."""
    path, environment = _prepare(command)
    earlier = _streams(path)
    code = _run(command, environment)
    # Under `srun stepring run` there is one of these for each rank.
    if path is not None and not launcher_rank(os.environ):
        try:
            _report(path, earlier, code)
        except BaseException as error:  # Rich answers a closed pipe with SystemExit
            warn_once("report", f"cannot print the report of {path}: {error!r}")
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's
        with contextlib.suppress(OSError):  # SIGKILL
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    with contextlib.suppress(Exception):
        sys.stderr.flush()
    os._exit(code if code >= 0 else 128 - code)  # a failed flush at shutdown would change it


def _prepare(command: list[str]) -> tuple[str | None, dict[str, str]]:
    """The run directory, or None if nothing is to be recorded, and the command's environment."""
    environment = {**os.environ, "STEPRING_AUTO_INSTRUMENT": "true"}
    try:
        options = resolve_settings({}, environment).options
    except ValueError as error:
        warn_once("start", f"nothing is recorded, and training goes on: {error}")
        return None, {**os.environ, "STEPRING_AUTO_INSTRUMENT": "false"}
    if options.disabled:
        return None, dict(os.environ)
    name = options.run or shared_run_name(os.environ) or _name_after(command)
    clock = clock_attributes()["stepring.clock"]
    site = os.path.join(os.path.dirname(_stepring_boot.__file__), "site")
    return os.path.join(options.dir, name), environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH")))),
        "STEPRING_RUN": name,
        "STEPRING_DIR": options.dir,
        LAUNCHED_VARIABLE: f"{clock} {os.getpid()} {time.monotonic_ns()}",
    }


def _name_after(command: list[str]) -> str:
    # Each node of a torchrun job has its own `stepring run`, and they share only this.
    shared = _argument(command, "rdzv[-_]id") or os.environ.get("PET_RDZV_ID")
    if shared and shared != "none":
        return safe_run_name(shared)
    nodes = _argument(command, "nnodes|num[-_]nodes|num[-_]machines") or os.environ.get(
        "PET_NNODES"
    )
    if os.path.basename(command[0]) == "srun":  # which takes the name to every node
        nodes = None
    scripts = (re.search(r"(?:^|/)(\w[\w-]{0,60})\.py$", each, re.ASCII) for each in command)
    stem = next((match[1] for match in scripts if match), "run")
    return lone_run_name(os.environ, stem, nodes or "1")


def _argument(command: list[str], names: str) -> str | None:
    found = re.search(rf"\0--(?:{names})[=\0]([^\0]+)", "\0".join(command))
    return found[1] if found else None


def _run(command: list[str], environment: dict[str, str]) -> int:
    """The exit code, or minus the signal that killed it."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, there is no status to collect
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        child = os.posix_spawnp(
            command[0],
            command,
            environment,
            setsigmask=mask,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
        )
    except OSError as error:
        warn_once("launch", f"cannot run {command[0]}: {error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        # With a limit, since another thread may take the SIGCHLD.
        got = signal.sigtimedwait(awaited, 1)
        if got is None or got.si_signo == signal.SIGCHLD:
            continue
        typed = got.si_code == _FROM_THE_TERMINAL and got.si_signo != signal.SIGHUP
        if not typed:  # Ctrl-C has gone to the command too, and a second one would force it
            with contextlib.suppress(OSError):
                os.kill(child, got.si_signo)
    for number in _PASSED_ON:  # a late one must not replace the command's exit code
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return os.waitstatus_to_exitcode(ended[1])


def _streams(path: str | None) -> set[str]:
    try:
        return set() if path is None else set(os.listdir(os.path.join(path, "journal")))
    except OSError:
        return set()


def _report(path: str, earlier: set[str], code: int) -> None:
    deadline = time.monotonic() + _LAST_WORD_S
    while not _streams(path) - earlier:
        # A rank that died at once may have all its events still in its ring.
        if code == 0 or not os.path.isdir(path) or time.monotonic() > deadline:
            warn_once("report", f"no training was recorded in {path}")
            return
        time.sleep(0.05)
    from stepring.cli._progress import reading_bar
    from stepring.live import follow
    from stepring.run import note_failed_command
    from stepring.views import render_report

    run, deadline = follow(path), time.monotonic() + _LAST_WORD_S
    with reading_bar():
        while (content := run.report()).state == "running" and time.monotonic() < deadline:
            time.sleep(0.05)
    if code != 0 and content.state == "finished":
        warn_once("exit", f"every rank ended normally, but the command failed with status {code}")
        last = {each.stream for each in run.read().use.attempts[-1].ranks.values()}
        with contextlib.suppress(OSError):
            note_failed_command(path, last - earlier)
        content = dataclasses.replace(content, state="failed")
    Console(stderr=True, highlight=False).print(render_report(content))
