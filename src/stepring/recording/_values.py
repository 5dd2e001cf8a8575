"""Makes numbers of what is logged. One on a device is copied in the background, and read later."""

import math
import numbers
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stepring._warn import warn_once
from stepring.recording._barrier import guarded
from stepring.recording._exceptions import is_asynchronous
from stepring.recording._writer import Tracer

_MOST_WAITING = 1024
_WORK = ("samples", "tokens", "flops")
_SEVERAL = "it is not one number"
_WOULD_WAIT = "it cannot be read without waiting for its device or for other ranks"


class _UnreadableError(Exception):
    pass


class _Copy(NamedTuple):
    is_ready: Callable[[], bool]
    array: Any


class _Waiting(NamedTuple):
    step: int | None
    key: str
    scale: float
    copy: _Copy


class ValueReader:
    """A `scale` multiplies an adapter's value, and is 0 for the program's own."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._readings: deque[_Waiting] = deque()
        self._work: deque[_Waiting] = deque()  # which would not count if recorded in a VALIDATION
        self.read = guarded(self._read, default=({}, 0, False))

    def _read(
        self, step: int | None, values: dict[str, object] | None, scale: float, validating: bool
    ) -> tuple[dict[str, float], int, bool]:
        """The numbers that are known now, how many values were lost, and whether any still wait."""
        known, lost = {}, self._collect(self._readings)
        lost += 0 if validating else self._collect(self._work)
        for key, value in (values or {}).items():
            waiting = self._work if key in _WORK else self._readings
            try:
                number = _number_or_copy(value)
                if not isinstance(number, _Copy):
                    known[key] = number
                elif len(waiting) < _MOST_WAITING:
                    waiting.append(_Waiting(step, key, scale, number))
                else:
                    raise _UnreadableError(f"{_MOST_WAITING:,} values are waiting for the device")
            except Exception as error:
                lost += _give_up(key, scale, error)
        return known, lost, bool(self._readings or self._work)

    def _collect(self, waiting: deque[_Waiting]) -> int:
        """Records those that have arrived, in order. Returns how many could not be read."""
        lost = 0
        while waiting and not _is_capturing():
            try:
                step, key, scale, copy = first = waiting.popleft()
            except IndexError:  # another thread took it
                break
            try:
                if not copy.is_ready():
                    waiting.appendleft(first)
                    break
                number = _plain(copy.array.item())
            except Exception as error:
                lost += _give_up(key, scale, error)
                continue
            values = {"inferred": True, key: number * scale} if scale else {key: number}
            self._tracer._record("METRICS", step, dict(values))
        return lost

    def finish(self) -> None:
        """Record those that have arrived. The rest are not waited for."""
        self.read(None, None, 0, False)
        if left := sum(not each.scale for each in (*self._readings, *self._work)):
            warn_once(
                "log unread",
                f"{left:,} of the values given to log() were still being computed on a device when"
                " the recorder closed, and are not recorded",
            )
        self._readings.clear()
        self._work.clear()

    def abandon(self) -> None:
        """CUDA does not survive a fork, and freeing a copy calls it: they are kept for good."""
        if self._readings or self._work:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _give_up(key: str, scale: float, error: Exception) -> bool:
    """Whether the value was the program's, which is then told."""
    if is_asynchronous(error):
        raise error
    error.__traceback__ = None  # its frames now hold it, and the cycle would keep the value's graph
    if not scale:
        ours = isinstance(error, _UnreadableError)
        why = error if ours else f"reading it raised {type(error).__name__}"
        warn_once(
            "log",
            f"the value of {key[:40]!r} given to log() was left out, as {why}. Give a number, or an"
            " array or tensor of one element. The report counts each such case.",
        )
    return not scale


def _number_or_copy(value: Any) -> float | _Copy:
    if _is_a(value, "torch", "Tensor"):
        return _of_tensor(value)
    if _is_a(value, "jax", "Array"):
        _require(value.size == 1, _SEVERAL)
        _require(hasattr(value, "is_ready") and value.is_fully_replicated, _WOULD_WAIT)
        value.copy_to_host_async()
        return _Copy(partial(_is_computed, value), value)
    if _is_a(value, "tensorflow", "Tensor"):
        _require("CPU" in getattr(value, "backing_device", ""), _WOULD_WAIT)
        value = value.numpy()
    if _is_a(value, "numpy", "ndarray") or _is_a(value, "numpy", "generic"):
        _require(value.size == 1, _SEVERAL)
        value = value.item()
    return _plain(value)


def _is_computed(array: Any) -> bool:
    """JAX's `is_ready` crashes the process if the array has been deleted."""
    _require(not array.is_deleted(), "it was deleted or donated before it could be read")
    return bool(array.is_ready())


def _of_tensor(tensor: Any) -> float | _Copy:
    torch = sys.modules["torch"]
    _require(tensor.numel() == 1, _SEVERAL)
    if _is_a(tensor, "torch.distributed.tensor", "DTensor"):
        _require(all(each.is_replicate() for each in tensor.placements), _WOULD_WAIT)
        tensor = tensor._local_tensor
    # A subclass that runs its own operations may wait in them, as a collective's result does.
    _require(type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__, _WOULD_WAIT)
    if tensor.is_cpu:
        return _plain(tensor.item())
    _require(tensor.is_cuda, _WOULD_WAIT)
    _require(not _is_capturing(), "a CUDA graph was being captured")
    copy = tensor.detach().to("cpu", non_blocking=True)  # into pinned memory
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))
    return _Copy(event.query, copy)


def _plain(value: Any) -> float:
    kind = type(value)
    real = issubclass(kind, numbers.Real) or _is_a(value, "decimal", "Decimal")
    _require(real, f"it is of type {kind.__name__}")
    if kind in (int, bool) and abs(value) < 1 << 63:
        return int(value)
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def _is_capturing() -> bool:
    """A copy would become part of the graph, and a query would spoil it."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _UnreadableError(otherwise)
