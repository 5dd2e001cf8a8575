"""Rebuilds a pickled recorder or span. Users' saved models name these two, so they never change."""

from stepring.recording._recorder import Recorder
from stepring.recording._start import rejoin
from stepring.recording._writer import Span


def recorder(path: str) -> Recorder:
    return rejoin(path)


def span(owner: Recorder, name: str, step: int | None) -> Span:
    return owner.span(name, step)
