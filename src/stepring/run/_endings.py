"""How and when a process came to its end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from stepring.model import SECOND
from stepring.model.report import Raised
from stepring.run._processes import Process, is_unnumbered

if TYPE_CHECKING:
    from stepring._core import Moment

# Where a death was not seen, it came up to this long after the last sign of life.
_UNSEEN_NS = SECOND // 4
_SILENT_NS = SECOND


@dataclass(frozen=True)
class Ending:
    process: Process
    how: Literal["finished", "stopped", "exception", "killed", "aborted", "unknown"]
    moment: Moment  # for an exception, where it was first seen
    order_ns: int  # for telling who went first
    silent: bool = False

    @property
    def time_ns(self) -> int:
        return self.process.time_of(self.moment)

    @property
    def exception(self) -> Raised | None:
        if self.how != "exception":
            return None
        # By the end of the process the traceback has all its frames.
        attributes = self.moment["attributes"] | self.process.facts["last"]["attributes"]
        keys = ("type", "message", "stacktrace")
        return Raised(*(attributes.get(f"exception.{key}") for key in keys))


def ending_of(process: Process) -> Ending:
    last = process.facts["last"]
    outcome = last["attributes"].get("stepring.outcome")
    if process.left_by_exec:
        return Ending(process, "finished", last, process.last_ns)
    # Senders other than a recorder give no outcome: an exception after the last batch says it.
    if last["name"] != "PROCESS_LOST" and outcome is None and process.facts["exceptions"]:
        final = process.facts["exceptions"][-1]
        if final["time_ns"] > (process.facts["latest_batch_ns"] or 0):
            return Ending(process, "exception", final, process.time_of(final))
    if not process.facts["ended"]:
        # HyperPod's format has no PROCESS_END, and the end of training is the nearest thing.
        _, trained = process.facts["spans"].get("TRAINING", (None, None))
        unnumbered = is_unnumbered(process.facts)
        if unnumbered and trained is not None and trained.count and not last["open_spans"]:
            return Ending(process, "finished", last, process.last_ns)
        return Ending(process, "unknown", last, process.alive_ns + _SILENT_NS, silent=True)
    if last["name"] == "PROCESS_LOST":
        if outcome == "aborted":
            return Ending(process, "aborted", last, process.time_of(last))
        if last["attributes"].get("stepring.seen") is False:
            return Ending(process, "unknown", last, process.last_ns + _UNSEEN_NS)
        return Ending(process, "killed", last, process.last_ns)

    if outcome not in ("failed", "stopped"):
        return Ending(process, "finished", last, process.last_ns)
    number = last["attributes"].get("stepring.exception")
    moment = next(
        (
            each
            for each in reversed(process.facts["exceptions"])
            if each["attributes"].get("stepring.exception") == number
        ),
        last,
    )
    how: Literal["exception", "stopped"] = "exception" if outcome == "failed" else "stopped"
    return Ending(process, how, moment, process.time_of(moment))
