"""The per-batch side of the C++ core: the flusher and the readers of a journal.

A *stream* is the journal of one writing process, named by 20 hex digits. Its events are numbered
from 0; a *cursor* is the number of the first event not yet dealt with. Calls that take time
release the GIL. One object is for one thread at a time, except `Flusher`.
"""

from typing import Literal, final

def list_streams(run_path: str) -> list[str]:
    """The streams of a run directory, sorted."""

@final
class OtlpFeed:
    """Follows one stream, even while it is written, and encodes it as OTLP export requests."""

    def __init__(
        self, run_path: str, stream: str, signal: Literal["logs", "traces"], cursor: int
    ) -> None: ...
    def next(self) -> tuple[bytes, int, int] | None:
        """The next (request, items in it, cursor after it), or None if there is nothing new.

        A request is at most 1 MiB, and requests of one signal may be concatenated. It is empty,
        with no items, when the events up to the cursor gave nothing for this signal. Raises
        OSError if the journal cannot be read just now; the call may then be repeated.
        """
    @property
    def ended(self) -> bool:
        """Whether `next` has handed out the end of the process, so that no more can come."""

@final
class LineFeed:
    """Follows one stream, even while it is written, and formats it as event lines."""

    def __init__(self, run_path: str, stream: str) -> None: ...
    def next(self) -> bytes | None:
        """Some more whole lines of ASCII, or None if there is nothing new."""
    @property
    def cursor(self) -> int: ...
    @property
    def ended(self) -> bool: ...
