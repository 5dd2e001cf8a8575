"""A change in a running job's findings, and who saw it."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from stepring.model.report._report import HANG, Finding


class Origin(NamedTuple):
    resource: Mapping[str, str]
    observer: str  # "serve", or the lowest rank of the flusher
    partial: bool  # whether the job has ranks that the observer cannot see

    @property
    def run(self) -> str:
        return self.resource["stepring.run"]


class FindingChange(NamedTuple):
    change: Literal["new", "grown", "explained", "ended"]
    finding: Finding

    def headline(self, origin: Origin) -> str:
        words = self.finding.summary
        if self.change == "ended":
            return f"{'The hang' if self.finding.type == HANG else 'This'} is over. {words}"
        if origin.partial and self.finding.type == HANG:
            words += " Only part of the job was seen, so the cause may be a rank elsewhere."
        return words
