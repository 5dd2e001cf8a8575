"""The progress bar of slow commands."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from stepring.run import listening

_DELAY_S = 0.5


def progress_bar() -> Progress:
    """On standard error, only in a terminal, and gone when it is done."""
    console = Console(stderr=True)
    shown = sys.stderr is not None and sys.stderr.isatty() and console.is_interactive
    return Progress(console=console, transient=True, redirect_stdout=False, disable=not shown)


@contextlib.contextmanager
def reading_bar() -> Iterator[None]:
    """Shows how far the reading of a run has got, if it turns out to be slow."""
    bar, due = progress_bar(), time.monotonic() + _DELAY_S
    task = bar.add_task("")

    def hear(stage: str, done: float, total: float) -> None:
        if time.monotonic() < due:
            return
        if stage != bar.tasks[0].description:  # or the time left would be that of the last
            bar.reset(task, description=stage, total=total)
            bar.start()
        bar.update(task, completed=done, total=total)

    try:
        with listening(hear):
            yield
    finally:
        if bar.live.is_started:
            bar.stop()
