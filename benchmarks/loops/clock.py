"""A loop's own account of itself. It uses no hook, and nothing of stepring's."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Truth:
    """One thread's counts, and its seconds by kind of work."""

    batches: int = 0
    validations: int = 0
    validation_passes: int = 0  # more, if a validation reads two loaders
    checkpoints: int = 0
    before: Counter = field(default_factory=Counter)  # the first batch
    seconds: Counter = field(default_factory=Counter)


class Clock(threading.local):
    """Each instant goes to the innermost `spent`, so a busy machine does not make it wrong."""

    def __init__(self):
        self.truth, self._kind, self._since = Truth(), "other", time.monotonic()

    def read(self):
        now = time.monotonic()
        account = self.truth.seconds if self.truth.batches else self.truth.before
        account[self._kind] += now - self._since
        self._since = now
        return self.truth

    @contextmanager
    def spent(self, kind):
        self.read()
        outer, self._kind = self._kind, kind
        yield
        self.read()
        self._kind = outer

    def batch(self):
        self.read().batches += 1
        return self.spent("productive")

    def validation(self, passes=1, kind="validation"):
        self.truth.validations += 1
        self.truth.validation_passes += passes
        return self.spent(kind)

    def checkpoint(self):
        self.truth.checkpoints += 1
        return self.spent("checkpoint")

    def fed(self, batches, kind="input"):
        """The same batches, with each wait timed."""
        with self.spent(kind):
            iterator = iter(batches)
        while True:
            with self.spent(kind):
                batch = next(iterator, None)
            if batch is None:
                return
            yield batch


clock = Clock()
