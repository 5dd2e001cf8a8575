"""Keeps `stepring top` up to date, and acts on its keys."""

import io
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from rich.console import Console, Group

from stepring.diagnosis import load_rules
from stepring.live import follow
from stepring.model.report import Report
from stepring.run import RunError, find_run
from stepring.views._screen import Screen, screen
from stepring.views._top import Frame, Selection, parse_ranks, top_frame, waiting_frame

_LINES = {"j": 1, "B": 1, "k": -1, "A": -1, "g": -sys.maxsize, "G": sys.maxsize}
_LINES |= {"H": -sys.maxsize, "1~": -sys.maxsize, "F": sys.maxsize, "4~": sys.maxsize}
_PAGES = {" ": 1, "6~": 1, "C": 1, "b": -1, "5~": -1, "D": -1}


def watch(
    path: Path | None,
    *,
    rules: Path | None,
    window: str | None,
    ranks: str | None,
    interval: float,
    once: bool,
    bar: Callable[[], AbstractContextManager[None]],
) -> None:
    """`bar` is shown over the first reading, which alone takes in the whole run."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no ellipsis
    console = Console(highlight=False)
    selection = Selection(() if ranks is None else parse_ranks(ranks))
    load_rules(rules, window)  # a mistake should not wait for the run to begin
    live = not once and sys.stdout.isatty() and not console.is_dumb_terminal
    if not live or (path and os.path.isfile(path)):
        with bar():
            report = follow(path, rules=rules, window=window).report()
    else:
        try:
            with screen(console) as terminal:
                found = _await_run(console, terminal, path, interval)
                run = follow(found, rules=rules, window=window)
                with bar():
                    run.report()
                report = _follow(console, terminal, run.report, selection, interval)
        except KeyboardInterrupt:
            return
    console.print(Group(*top_frame(console, report, selection, live=False).lines))


def _keys(terminal: Screen, timeout: float) -> list[str]:
    keys = terminal.keys(timeout)
    if {"q", "Q"} & set(keys):
        raise KeyboardInterrupt
    return keys


def _await_run(console: Console, terminal: Screen, path: Path | None, interval: float) -> str:
    while True:
        try:
            return find_run(path)
        except RunError as error:
            terminal.draw(waiting_frame(console, str(error)).lines)
        _keys(terminal, interval)


def _follow(
    console: Console,
    terminal: Screen,
    read: Callable[[], Report],
    selection: Selection,
    interval: float,
) -> Report:
    """The last report. A job that has failed may be restarted, so it is still watched."""
    while True:
        began = time.monotonic()
        report = read()
        if report.state in ("finished", "stopped"):
            return report
        # It may share a node with the job, so it rests for at least as long as it has worked.
        due = began + max(interval, 2 * (time.monotonic() - began))
        while True:
            frame = top_frame(console, report, selection, live=True)
            terminal.draw(frame.lines)
            keys = _keys(terminal, due - time.monotonic())
            selection = _after(keys, selection, frame)
            if not keys and time.monotonic() >= due:
                break


def _after(keys: list[str], selection: Selection, frame: Frame) -> Selection:
    first, by_rank = frame.first, selection.by_rank
    for key in keys:
        name = key[2:] or key  # an escape sequence goes by its end
        if key == "s":
            first, by_rank = 0, not by_rank
        first = max(first + _LINES.get(name, 0) + _PAGES.get(name, 0) * frame.page, 0)
    return selection._replace(first=first, by_rank=by_rank)
