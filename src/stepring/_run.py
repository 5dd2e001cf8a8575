"""A run directory, opened for reading."""

import os
import threading
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from stepring.live import Follower, follow
from stepring.model.report import to_json
from stepring.report import table_of
from stepring.run import RunError, span_columns

if TYPE_CHECKING:
    import pandas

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

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from stepring.views.html.notebook import render_summary

        with self._lock:
            return render_summary(self._follower.report())

    def report(self) -> dict[str, Any]:
        """The dict that `stepring report --json` prints."""
        with self._lock:
            return dict(to_json(self._follower.report()))

    def spans(self) -> dict[str, npt.NDArray[Any]]:
        """Every finished span, in order of start, as columns of equal length.

        They are `rank`, `name`, `step` (-1 for none), `start_ns`, `duration_ns` and `status`.
        """
        return span_columns(self.path, self._follower.read().use.processes)

    def table(self, name: str) -> dict[str, npt.NDArray[Any]]:
        """One of the run's tables, as columns of equal length. See docs/loggers.md.

        They are `spans`, `steps`, `span_totals`, `findings`, `faults`, `fixes`, `ranks`, `losses`
        and `readings`.
        """
        if name == "spans":
            return self.spans()
        with self._lock:
            return table_of(self._follower.report, name)

    def to_pandas(self, name: str = "spans") -> "pandas.DataFrame":
        """`table(name)` as a DataFrame."""
        try:
            import pandas
        except ModuleNotFoundError as error:
            said = "to_pandas() needs pandas: pip install pandas. table() gives NumPy's columns."
            raise ModuleNotFoundError(said, name=error.name) from error
        return pandas.DataFrame(self.table(name))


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
