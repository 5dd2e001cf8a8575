"""Many runs at once: a row for each, and the hosts that keep failing or straggling. Private."""

from stepring.fleet._rows import DAMAGED, Fleet, HostRow, RunRow
from stepring.fleet._survey import survey

__all__ = ["DAMAGED", "Fleet", "HostRow", "RunRow", "survey"]
