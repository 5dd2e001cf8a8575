"""What the page's sections are made from."""

from typing import Any, NamedTuple

from stepring.analysis._charts import Charts
from stepring.analysis._ledger import Entry
from stepring.analysis._processes import SECOND
from stepring.analysis._samples import Samples


class Sources(NamedTuple):
    report: dict[str, Any]
    entries: list[Entry]
    charts: Charts
    samples: Samples | None = None

    def elapsed(self, time_ns: int) -> float:
        """Seconds into the run."""
        return round((int(time_ns) - self.entries[0].start_ns) / SECOND, 6)
