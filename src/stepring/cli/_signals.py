"""Lets a command clear up when it is told to end."""

import contextlib
import signal
from collections.abc import Iterator

_ENDINGS = (signal.SIGTERM, signal.SIGHUP)
_LONGEST_CLEARING_S = 20  # closing a pipe that nobody reads would take for ever


class _Ended(BaseException):
    pass


@contextlib.contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block, as Ctrl-C does, and then kill as they would have."""
    received: list[int] = []

    def die(*_: object) -> None:
        signal.signal(received[0], signal.SIG_DFL)
        signal.raise_signal(received[0])

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second, as systemd sends, must not cut the clearing short
            signal.signal(signal.SIGALRM, die)
            signal.alarm(_LONGEST_CLEARING_S)
            raise _Ended

    handled = [each for each in _ENDINGS if signal.getsignal(each) == signal.SIG_DFL]  # not nohup's
    try:
        for number in handled:
            signal.signal(number, unwind)
        yield
    finally:
        if received:
            die()
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
