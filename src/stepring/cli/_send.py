"""`stepring export --otlp`."""

import os
from pathlib import Path

from stepring._words import plain
from stepring.cli._folded import tell_of_folded
from stepring.cli._progress import progress_bar
from stepring.config import require_transport, resolve_destinations
from stepring.live import follow
from stepring.otlp import ExportError, send_run


def send_with_progress(
    path: Path | None, endpoint: str, protocol: str | None, again: bool, samples: bool | None = None
) -> None:
    destinations = resolve_destinations(endpoint, protocol, os.environ)
    require_transport(destinations)
    run = follow(path)
    processes = run.read().processes
    sizes = {process.stream: process.facts["cursor"] for process in processes}
    sent = dict.fromkeys(sizes, 0)
    with progress_bar() as bar:
        task = bar.add_task("Sending", total=sum(sizes.values()))

        def show(stream: str, cursor: int, rejected: int, error: str) -> None:
            reached = min(cursor, sizes.get(stream, 0))
            bar.advance(task, reached - sent.get(stream, 0))
            sent[stream] = reached

        totals = send_run(run.path, destinations, show, again=again, samples=samples)
    tell_of_folded(processes)

    done = f"{totals.delivered:,} log records and spans were delivered"
    if totals.rejected:
        raise ExportError(f"{done}, and {totals.rejected:,} rejected: {totals.message}")
    if not totals.delivered and not again:
        done = "The collector has had all of this run. To send it once more, add --again"
    print(plain(f"{done} ({totals.message})." if totals.message else f"{done}."))
