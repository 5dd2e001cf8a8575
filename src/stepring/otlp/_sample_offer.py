"""Decides whether a destination gets a run's samples, of which most back ends want none."""

import contextlib
import os
from collections.abc import Callable

from stepring import _core
from stepring._warn import warn_once
from stepring.model import OFFER, WELCOME, samples_path
from stepring.otlp._exporter import Batch, SignalExporter
from stepring.otlp._progress import SAMPLES
from stepring.otlp._sender import FailedAttempt

VARIABLE = "STEPRING_SEND_SAMPLES"
_CHOICES = {"": None, "auto": None, "true": True, "1": True, "false": False, "0": False}


def configured_choice() -> bool | None:
    """None leaves it to the destination."""
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text not in _CHOICES:
        warn_once(VARIABLE, f"ignoring {VARIABLE}: it must be true, false or auto")
    return _CHOICES.get(text)


class SampleOffer:
    """For the thread of `exporter`, which sends logs."""

    def __init__(self, run_path: str, exporter: SignalExporter, wanted: bool | None) -> None:
        self.exporter = exporter
        self.declined = False
        self._path = samples_path(run_path)
        self._wanted = wanted
        self.taken: set[str] = set()

    def new_streams(
        self, prefixes: tuple[str, ...], pause: Callable[[FailedAttempt], None]
    ) -> list[str]:
        """Those to begin sending, by the exporter's names. The first one prompts the offer."""
        if self._wanted is False:
            return []
        found: set[str] = set()
        with contextlib.suppress(OSError):  # the events must go on
            found = {name for name in _core.list_streams(self._path) if name.startswith(prefixes)}
        if found and self._wanted is None:
            self._wanted = WELCOME in self.exporter.send(Batch([OFFER], items=1), pause).message
            self.declined = not self._wanted
        new = found - self.taken if self._wanted else set()
        self.taken |= new
        return [SAMPLES + name for name in sorted(new)]
