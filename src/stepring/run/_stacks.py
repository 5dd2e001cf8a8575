"""The Python stacks that a process recorded while it stood still. See csrc/ring/stack_watch.h."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from stepring._words import ranges
from stepring.model.report import is_own
from stepring.run._processes import Process

if TYPE_CHECKING:
    from stepring._core import Moment

_TROUBLES = {
    "unknown_layout": "stepring does not know how their Python lays out its frames",
    "unreadable": "their sandbox allows neither process_vm_readv nor /proc/self/mem",
}


class TakenStack(NamedTuple):
    time_ns: int  # on the process's own clock
    still_ns: int  # for how long, at least, its training thread had recorded nothing
    step: int | None  # that was under way: one begins where the batch before it ends
    moment: Moment

    @property
    def open_spans(self) -> list[str]:
        return self.moment["open_spans"]

    @property
    def frames(self) -> tuple[str, ...]:
        return frames_of(str(self.moment["attributes"]["stepring.stack"]))

    @property
    def workers(self) -> list[tuple[str, ...]]:
        """Each place where a loader worker was."""
        text = str(self.moment["attributes"].get("stepring.workers", ""))
        return [frames_of(each) for each in text.split("\n\n") if each]


def stacks_of(process: Process) -> Iterator[TakenStack]:
    """The latest, and those of the longest standstills, in order."""
    for moment in process.facts["stacks"]:
        attributes, step = moment["attributes"], moment["step"]
        still_ns = attributes.get("stepring.still_ns")
        if isinstance(still_ns, int) and attributes.get("stepring.stack"):
            if step is not None and {"BATCH", "DATA"}.isdisjoint(moment["open_spans"]):
                step += 1
            yield TakenStack(moment["time_ns"], still_ns, step, moment)


def stack_notes(processes: Iterable[Process]) -> Iterator[str]:
    troubles = {(each.facts["about"].get("stepring.no_stacks"), each.rank) for each in processes}
    for trouble, why in _TROUBLES.items():
        if ranks := sorted(rank for found, rank in troubles if found == trouble):
            who = f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)[:200]}"
            yield f"No Python stack can be taken of {who}: {why}. In a hang, try py-spy."


def frames_of(text: str) -> tuple[str, ...]:
    """Paths are made relative to the folder of the outermost file that is the program's own."""
    frames = text.split("\n")
    first = next((each for each in frames if each.startswith("/") and is_own(each)), "")
    root = posixpath.dirname(first.rpartition(":")[0]).rstrip("/") + "/"
    return tuple(each.removeprefix(root) if first and is_own(each) else each for each in frames)
