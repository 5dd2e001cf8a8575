"""Lets a command hear how far the reading of a run has got, without each layer passing it on."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

# Is told the stage, how much of it is done, and how much there is.
Listener = Callable[[str, float, float], None]

listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextlib.contextmanager
def listening(hear: Listener) -> Iterator[None]:
    """To what this thread reads."""
    token = listener.set(hear)
    try:
        yield
    finally:
        listener.reset(token)


def tell(stage: str, done: float, total: float) -> None:
    if (hear := listener.get()) is not None:
        hear(stage, done, total)
