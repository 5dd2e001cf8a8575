"""Reads back what a run recorded."""

import json
import os

from stepring import _core

PAUSES = ("GC", "SHORT_GC", "COMPILE")


def events(run_path):
    """Every event as an event line's dict, process by process."""
    found = []
    for stream in _core.list_streams(os.fspath(run_path)):
        feed = _core.LineFeed(os.fspath(run_path), stream)
        while (lines := feed.next()) is not None:
            found += map(json.loads, lines.splitlines())
    return found


def own_events(run_path):
    """Those that the program recorded itself."""
    return [event for event in events(run_path) if not event["event"].startswith("PROCESS_")]


def spans(run_path):
    """(name, step, status) of every span, in order of start; None for no step."""
    import stepring

    table = stepring.open_run(run_path).spans()
    return [
        (str(name), None if step < 0 else int(step), str(status))
        for name, step, status in zip(table["name"], table["step"], table["status"], strict=True)
    ]
