"""The metrics of every run in a directory."""

import threading

from stepring.diagnosis import RuleSet
from stepring.live import Follower, RunSeries, exposition
from stepring.serve._streams import list_runs


class Scrape:
    def __init__(self, directory: str, rules: RuleSet | None) -> None:
        self._rules = rules
        self._directory = directory
        self._runs: dict[str, RunSeries] = {}
        self._lock = threading.Lock()

    def text(self) -> bytes:
        return exposition(self.runs().values())

    def runs(self) -> dict[str, RunSeries]:
        """Those that are there now, by path."""
        with self._lock:
            paths = list_runs(self._directory)
            self._runs = {
                path: self._runs.get(path) or RunSeries(Follower(path, self._rules, live=True))
                for path in paths
            }
            return self._runs
