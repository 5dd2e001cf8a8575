"""What the page's sections are made from."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepring.model import SECOND
from stepring.model.report import Report
from stepring.report import Charts, Table
from stepring.run import Process, Samples

_CODES_TO_DOUBLE = 1536


class PageData(NamedTuple):
    report: Report
    charts: Charts
    samples: Samples | None = None
    processes: Sequence[Process] = ()  # whose timeline the samples are put on

    def elapsed(self, time_ns: int) -> float:
        """Seconds into the run."""
        return round((int(time_ns) - self.report.timeline[0].start_ns) / SECOND, 6)


def packed(values: Table) -> str:
    """Two bytes each, within 0.023% from a microsecond to a month. view.js unpacks them."""
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.nan_to_num(np.log2(values) * _CODES_TO_DOUBLE + (1 << 15))
    return encoded(codes.round().clip(0, (1 << 16) - 1).astype("<u2"))


def encoded(values: Table) -> str:
    return base64.b64encode(values.tobytes()).decode()
