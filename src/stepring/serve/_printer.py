"""Prints findings on the server's terminal, as plain text."""

import contextlib
import os
import select
import time

from stepring._words import counted, plain
from stepring.model.report import FindingChange, Origin, group_title, stack_groups, stack_lines

_WRITE_TIMEOUT_S = 0.2
_MOST_GROUPS = 3
_MOST_FRAMES = 4


class FindingPrinter:
    """A reader that has stopped reading misses lines, and never holds up the diagnosis."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._missed = 0

    def show(self, origin: Origin, changes: list[FindingChange]) -> None:
        for each in changes:
            finding = each.finding
            label = ", ".join(filter(None, (finding.type, finding.cause, each.change)))
            lines = [f"{time.strftime('%F %T')} {origin.run} [{label}] {each.headline(origin)}"]
            if each.change in ("new", "explained"):
                lines += [f"    {finding.advice}"] * bool(finding.advice)
                for group in stack_groups(finding)[:_MOST_GROUPS]:
                    lines.append(f"    {group_title(group)}:")
                    lines += [f"      {text}" for text, _ in stack_lines(group.stack, _MOST_FRAMES)]
            if self._missed:
                lines.insert(0, f"({counted(self._missed, 'finding')} could not be printed.)")
            self._missed = 0 if self._write(lines) else self._missed + 1

    def _write(self, lines: list[str]) -> bool:
        # A pipe that has any room has this much.
        text = "\n".join(map(plain, lines)).encode()[: select.PIPE_BUF - 1].decode(errors="ignore")
        with contextlib.suppress(OSError):
            if select.select([], [self._descriptor], [], 0 if self._missed else _WRITE_TIMEOUT_S)[
                1
            ]:
                os.write(self._descriptor, f"{text}\n".encode())
                return True
        return False
