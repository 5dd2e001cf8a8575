"""Causes and stacks in short, as every view, log record and label gives them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from stepring._words import counted, plain, ranges
from stepring.model.report._frames import is_own, own_frame
from stepring.model.report._report import Finding, StackGroup

_LONGEST_FRAME = 160
_LONGEST_NAME = 60
_CAUSES = {
    "gc": "garbage collection",
    "compile": "compiling",
    "cpu_contention": "CPU contention",
    "cpu_quota": "CPU quota",
    "io": "storage I/O",
}


class StackLine(NamedTuple):
    text: str
    own: bool  # a frame of the program's, and not of a library


def cause_words(cause: str) -> str:
    return _CAUSES.get(cause) or plain(cause[:_LONGEST_NAME]).replace("_", " ")


def stack_place(stack: Sequence[str] | None) -> str | None:
    """The one frame to look at first."""
    return _short(own_frame(stack) or stack[-1]) if stack else None


def stack_lines(stack: Sequence[str], most: int) -> Iterator[StackLine]:
    """At most `most` frames: the innermost, the program's own, and then the inner ones.

    Each stretch that is left out becomes a line that counts it.
    """
    first = own_frame(stack)
    own = [frame == first or is_own(frame) for frame in stack]
    last = len(stack) - 1
    kept = set(sorted(range(len(stack)), key=lambda i: (i != last, not own[i], -i))[:most])
    for shown, places in groupby(range(len(stack)), kept.__contains__):
        if shown:
            yield from (StackLine(_short(stack[i]), own[i]) for i in places)
        else:
            yield StackLine(f"... {counted(len(list(places)), 'frame')}", False)


def stack_groups(finding: Finding) -> Sequence[StackGroup]:
    """The odd ones first."""
    if finding.stacks or not finding.stack:
        return finding.stacks
    return [StackGroup(finding.ranks, False, finding.stack)]


def group_title(group: StackGroup) -> str:
    listed = ranges(group.ranks)
    if len(listed) > _LONGEST_NAME:
        listed = listed[:_LONGEST_NAME].rpartition(", ")[0] + f", ... ({len(group.ranks):,} in all)"
    who = f"rank{'s' * (len(group.ranks) > 1)} {listed}" if listed else "the job"
    return f"Loader workers of {who}" if group.workers else who.capitalize()


def _short(frame: str) -> str:
    """Without its start, since the file's name, the line and the function are at its end."""
    shown = plain(frame[-_LONGEST_FRAME - 1 :])
    return shown if len(shown) <= _LONGEST_FRAME else "..." + shown[3 - _LONGEST_FRAME :]
