"""`stepring.start()`."""

from typing import Unpack

from stepring.config import GivenOptions
from stepring.recording import Recorder, after_import, current_options, start_for_framework


def start(**options: Unpack[GivenOptions]) -> Recorder:
    """Open this process's recorder, or join the one that is open.

    It returns once a flusher is attached. Close it, or use it in `with`; otherwise it is closed at
    exit. A bad or conflicting option raises ValueError. See docs/configuration.md.
    """
    recorder = start_for_framework(options, keep=False)
    if current_options().auto_instrument:
        from stepring._auto import attach

        attach()
    if current_options().collectives and not current_options().disabled:
        after_import("torch", _record_collectives)
    return recorder


def _record_collectives() -> None:
    from stepring.adapters.torch import record_collectives

    record_collectives()
