"""Times each phase of a step on the GPU, with CUDA events that are read only once they are over."""

import sys
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from threading import get_ident
from typing import Any

from stepring._warn import warn_once
from stepring.model import OK
from stepring.recording._exceptions import is_asynchronous

_KEYS = {
    "BATCH": "batch_ns",
    "DATA": "data_ns",
    "FORWARD": "forward_ns",
    "BACKWARD": "backward_ns",
    "OPTIMIZER": "optimizer_ns",
    "VALIDATION": "validation_ns",
    "CHECKPOINT": "checkpoint_ns",
    "CHECKPOINT_SYNC": "checkpoint_ns",
}
_WHOLE = ("data_ns", "validation_ns", "checkpoint_ns")  # what is inside them is theirs
_MOST_MARKS = 2048  # in a step
_MOST_WAITING = 256  # steps that the device has yet to finish
_PATIENCE = 100  # batches
_CUDA_ERRORS = (RuntimeError, ValueError, AssertionError, AttributeError, TypeError)

# A CUDA event, and the phase that begins there.
Mark = tuple[Any, str]


class DeviceTimer:
    """`record` is given each step, and its nanoseconds in each phase, when the device is done."""

    def __init__(self, record: Callable[[int, dict[str, object]], None]) -> None:
        self.on_boundary = self._on_boundary
        self._record = record
        self._cuda: Any = None  # once it is in use
        self._device: int | None = None
        self._thread: int | None = None
        self._hidden = False
        self._failed = self._forked = False
        self._untimed = 0
        self._open: list[str] = []
        self._marks: list[Mark] = []  # of this step; empty if it is not being timed
        self._waiting: deque[tuple[int, list[Mark]]] = deque()
        self._spare: list[Any] = []

    def finish(self) -> None:
        """Record the steps that are over. The rest are not waited for."""
        self._guarded(self._collect)
        if not self._forked:  # now, or a later fork's garbage collection would free the events
            self._failed, self._marks, self._waiting, self._spare = True, [], deque(), []

    def abandon(self) -> None:
        """CUDA does not survive a fork, and freeing an event calls it: they are kept for good."""
        import ctypes

        self._failed = self._forked = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _on_boundary(self, name: str, starts: bool, status: int, late: bool, step: int) -> None:
        """A span has started or ended; with `late`, some time ago."""
        if name in _KEYS:
            self._guarded(self._follow, _KEYS[name], starts, status, late, step)

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if self._failed:
            return
        try:
            action(*arguments)
        except _CUDA_ERRORS as error:
            if is_asynchronous(error):
                raise
            self._failed = True
            warn_once("device timing", f"device timing has stopped, and training goes on: {error}")

    def _follow(self, key: str, starts: bool, status: int, late: bool, step: int) -> None:
        if key == "batch_ns" and starts and "validation_ns" not in self._open:
            self._thread = get_ident()
            self._open.clear()  # what is still open has lost its END
        if self._thread not in (None, get_ident()):
            return
        before = self._phase()
        if starts:
            self._open.append(key)
        elif key in self._open:
            del self._open[len(self._open) - 1 - self._open[::-1].index(key) :]
        if key == "batch_ns" and not starts and "validation_ns" not in self._open:
            self._end_step(step, status, late)
        elif self._marks and (phase := self._phase()) != before:
            self._mark(phase, late)

    def _phase(self) -> str:
        whole = next((key for key in self._open if key in _WHOLE), None)
        return whole or (self._open[-1] if self._open else "between_ns")

    def _mark(self, phase: str, late: bool) -> None:
        if late and self._marks:  # an event cannot be dated back, so the latest one stands for it
            self._marks[-1] = self._marks[-1][0], phase
        elif len(self._marks) == _MOST_MARKS:
            self._marks = []
            warn_once("device marks", f"a step of over {_MOST_MARKS:,} phases gets no device time")
        elif not self._may_record():
            self._marks = []
        else:
            event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((event, phase))

    def _may_record(self) -> bool:
        """An event would become part of a graph that is being captured."""
        cuda = self._cuda
        return cuda.current_device() == self._device and not cuda.is_current_stream_capturing()

    def _end_step(self, step: int, status: int, late: bool) -> None:
        if not self._find_device():
            return
        timed = bool(self._marks)
        if len(self._waiting) < _MOST_WAITING:
            self._mark("between_ns", late)
        else:
            self._marks = []
        marks, self._marks = self._marks, self._marks[-1:]
        if timed and marks and status == OK:
            self._waiting.append((step, marks))
        self._collect()

    def _find_device(self) -> bool:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if not self._hidden and "torch._dynamo" in sys.modules:
            self._hidden = True  # or it would compile these methods at a break in a graph
            self.on_boundary = sys.modules["torch"].compiler.disable(self._on_boundary)
        device = cuda.current_device() if cuda is not None and cuda.is_initialized() else None
        if device is not None and device == self._device:
            return True
        # An event on a device that the program does not use would open a context there.
        if cuda is not None and device is not None and cuda.memory_reserved(device):
            self._cuda, self._device = cuda, device
            self._marks, self._spare = [], []
            return True
        self._marks = []
        self._untimed += 1
        if self._untimed == _PATIENCE:
            warn_once(
                "device timing",
                "device_timing is on, but PyTorch's current CUDA device is not in use, so times"
                " are the host's. If there is one, call torch.cuda.set_device().",
            )
        return False

    def _collect(self) -> None:
        while self._waiting and self._may_record():
            step, marks = self._waiting[0]
            if not all(event.query() for event, _ in reversed(marks)):
                return
            self._waiting.popleft()
            times: dict[str, int] = {}
            for (start, phase), (end, _) in pairwise(marks):
                times[phase] = times.get(phase, 0) + max(round(start.elapsed_time(end) * 1e6), 0)
            self._record(step, dict(times))
            self._spare += (event for event, _ in marks[:-1] if event.device.index == self._device)
