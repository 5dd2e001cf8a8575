"""A flight recorder for machine-learning training.

The public interface is what this module exports, `stepring.adapters.<framework>`, and the command
line. Importing it loads only the standard library.
"""

from typing import TYPE_CHECKING

from stepring import _pickled  # noqa: F401
from stepring._start import start
from stepring._version import VERSION as __version__
from stepring.recording import Checkpoint, Recorder, Span

if TYPE_CHECKING:
    from stepring._run import Run, open_run
    from stepring.run import RunError

__all__ = ["Checkpoint", "Recorder", "Run", "RunError", "Span", "__version__", "open_run", "start"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in ("Run", "RunError", "open_run"):
            raise AttributeError(f"module 'stepring' has no attribute {name!r}")
        from stepring import _run

        return getattr(_run, name)

    def __dir__() -> list[str]:
        return __all__
