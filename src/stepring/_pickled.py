"""Pickles a recorder or a span. Users' saved models name these two, so they never change."""

import copyreg
import os

from stepring._start import start
from stepring.config import Config, Identity, Options, read_parent
from stepring.recording import Recorder, Span, current_recorder


def recorder(path: str) -> Recorder:
    """A worker of the run records on. Anyone else, say loading a saved model, starts nothing."""
    if (current := current_recorder()) is not None:
        return current
    if (parent := read_parent(os.environ)) is not None and parent.path == path:
        return start()
    identity = Identity(os.path.basename(path), path, 0, True, None)
    return Recorder(Config(identity, Options(disabled=True)))


def span(owner: Recorder, name: str, step: int | None) -> Span:
    return owner.span(name, step)


copyreg.pickle(Recorder, lambda each: (recorder, (each.path,)))
copyreg.pickle(Span, lambda each: (span, each._arguments()))
