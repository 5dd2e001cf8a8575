"""Counts the times that PyTorch's CUDA allocator ran out, freed its cache and tried again."""

import sys
import time

from stepring.recording._barrier import guarded
from stepring.recording._writer import Pauses

_INTERVAL_S = 0.1  # a reading builds a hundred figures
_MOST_BATCHES = 1000


def attach(pauses: Pauses) -> None:
    pauses.poll_with(guarded(_Retries(pauses).poll, default=_MOST_BATCHES))


class _Retries:
    def __init__(self, pauses: Pauses) -> None:
        self._pauses = pauses
        self._batches = 1
        self._polled_at = time.monotonic()
        self._seen: dict[int, int] = {}  # by device

    def poll(self) -> int:
        """Called as a batch ends. Returns after how many more it is to be called again."""
        now = time.monotonic()
        fitting = int(self._batches * _INTERVAL_S / max(now - self._polled_at, 1e-9))
        self._batches = max(min(fitting, 2 * self._batches, _MOST_BATCHES), 1)
        self._polled_at = now
        if (count := self._new_retries()) > 0:
            self._pauses.emit("ALLOCATOR_RETRY", {"count": count})
        return self._batches

    def _new_retries(self) -> int:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        # Only PyTorch's own allocator keeps its figures on the host; others ask CUDA, or raise.
        if cuda is None or not cuda.is_initialized() or cuda.get_allocator_backend() != "native":
            return 0
        device = cuda.current_device()
        total: int = cuda.memory_stats_as_nested_dict(device).get("num_alloc_retries", 0)
        before, self._seen[device] = self._seen.get(device, total), total
        return total - before if total >= before else total  # the program can reset the figures
