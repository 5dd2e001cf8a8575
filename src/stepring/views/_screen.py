"""Takes over the terminal, reads keys, and gives it back as it was."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import tty
from collections.abc import Iterator

from rich.console import Console
from rich.control import Control
from rich.screen import Screen as FullScreen
from rich.text import Text

_KEY = re.compile(r"\x1b[\[O][0-9;]*[~A-Za-z]|.", re.DOTALL)
_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Screen:
    def __init__(self, console: Console, woken: int) -> None:
        self._console = console
        self._woken = woken
        self._keyboard = [0] if os.isatty(0) else []
        self._held = contextlib.ExitStack()

    def enter(self) -> None:
        for keyboard in self._keyboard:
            mode = termios.tcgetattr(keyboard)
            self._held.callback(termios.tcsetattr, keyboard, termios.TCSAFLUSH, mode)
            tty.setcbreak(keyboard)
        self._held.enter_context(self._console.screen())

    def restore(self) -> None:
        with contextlib.suppress(OSError, termios.error):  # the terminal has gone
            self._held.close()

    def draw(self, lines: list[Text]) -> None:
        with self._console:
            self._console.control(Control.home())
            self._console.print(FullScreen(*lines), end="")

    def keys(self, timeout: float) -> list[str]:
        """Those pressed. It returns early, perhaps with none, if the frame must be drawn again."""
        ready, _, _ = select.select([self._woken, *self._keyboard], [], [], max(timeout, 0))
        if self._woken in ready and signal.SIGTSTP in os.read(self._woken, 256):
            self.restore()
            os.kill(os.getpid(), signal.SIGSTOP)
            self.enter()
            return []
        if 0 not in ready:
            return []
        return _KEY.findall(os.read(0, 1024).decode(errors="replace")) or ["q"]  # or it hung up


@contextlib.contextmanager
def screen(console: Console) -> Iterator[Screen]:
    with contextlib.ExitStack() as stack:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        stack.callback(os.close, woken)
        stack.callback(os.close, wake)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake))
        for number in (signal.SIGWINCH, signal.SIGTSTP):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        for number in _ENDINGS:
            before = signal.signal(number, lambda received, _: sys.exit(128 + received))
            stack.callback(signal.signal, number, before)
        terminal = Screen(console, woken)
        stack.callback(terminal.restore)
        terminal.enter()
        yield terminal
