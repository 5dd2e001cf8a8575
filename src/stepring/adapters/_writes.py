"""Futures for the checkpoints that a framework writes in the background, where it keeps none."""

from concurrent.futures import Future
from typing import Any

from stepring.recording import Around


class Writes:
    def __init__(self) -> None:
        self.expected: dict[Future[Any], object] = {}  # and not yet begun, each with its key

    def expect(self, key: object) -> Future[Any]:
        future: Future[Any] = Future()
        self.expected[future] = key
        return future

    def follow(self, key: object) -> Around:
        """Around a write: it completes the oldest future that is expected for `key`."""
        future = next((each for each, its in self.expected.copy().items() if its == key), None)
        if future is not None:
            self.expected.pop(future, None)
            result, error = yield None
            future.set_result(result) if error is None else future.set_exception(error)
