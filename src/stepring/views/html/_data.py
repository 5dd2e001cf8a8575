"""What the page's sections are made from."""

from collections.abc import Sequence
from typing import NamedTuple

from stepring.model import SECOND
from stepring.model.report import Report
from stepring.report import Charts
from stepring.run import Process, Samples


class PageData(NamedTuple):
    report: Report
    charts: Charts
    samples: Samples | None = None
    processes: Sequence[Process] = ()  # whose timeline the samples are put on

    def elapsed(self, time_ns: int) -> float:
        """Seconds into the run."""
        return round((int(time_ns) - self.report.timeline[0].start_ns) / SECOND, 6)
