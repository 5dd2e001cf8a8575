"""A run directory, opened for reading."""

import os
import threading
from typing import Any

import numpy.typing as npt

from stepring.live import Follower, follow
from stepring.model.report import to_json
from stepring.run import RunError, span_columns

__all__ = ["Run", "RunError", "open_run"]


class Run:
    """A run directory, finished or still being written. Get it from `open_run()`.

    Each call reads what has been added since the last.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._lock = threading.Lock()

    @property
    def path(self) -> str:
        return self._follower.path

    def __repr__(self) -> str:
        return f"<stepring.Run {self.path!r}>"

    def report(self) -> dict[str, Any]:
        """The dict that `stepring report --json` prints."""
        with self._lock:
            return dict(to_json(self._follower.report()))

    def spans(self) -> dict[str, npt.NDArray[Any]]:
        """Every finished span, in order of start, as columns of equal length.

        They are `rank`, `name`, `step` (-1 for none), `start_ns`, `duration_ns` and `status`.
        """
        return span_columns(self.path, self._follower.read().use.processes)


def open_run(
    path: str | os.PathLike[str] | None = None,
    *,
    use: int | None = None,
    rules: str | os.PathLike[str] | None = None,
    window: int | str | None = None,
) -> Run:
    """Open the run directory `path`; by default, the latest under the `dir` option.

    If the run's name was used for several jobs, `use` picks one, from 1; the default is the last.
    `rules` is a YAML file that adds to the built-in rules, and `window` is how much is analysed at
    a time: "auto", "epoch" or a number of steps. See docs/rules.md.
    """
    return Run(follow(path, use=use, rules=rules, window=window))
