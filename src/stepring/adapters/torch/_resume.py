"""Learns the step at which a plain loop resumes, from the checkpoint that it loaded.

Each rank notes its saves in `checkpoints/<rank>` of the run directory, as lines of a fingerprint
and the number of the next batch. All of a file's lines count from the same first batch.
"""

import contextlib
import os
from functools import partial

from stepring.adapters.torch._saved import Fingerprint, Holds, fingerprint
from stepring.config import distributed_rank
from stepring.recording import StepMachine

_MOST_LOADS = 4096
_MOST_BYTES = 1 << 20  # that are read, from the end of the notes
_FINISHED = "finished"


class Resume:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self.awaited = True  # no batch has begun
        self._loads: list[tuple[Holds, Fingerprint]] = []
        self._early: list[tuple[int, Fingerprint]] = []  # saves, and the loads before each
        self._optimizer_restored = False
        self._notes = ""

    def follow(self, steps: StepMachine) -> None:
        if self.awaited:
            steps.before_next_span(partial(self._before_span, steps))

    def close(self, *, finished: bool) -> None:
        if finished and os.path.exists(self._notes):
            self._write(_FINISHED)
        self._forget()

    def restore_optimizer(self) -> None:
        self._optimizer_restored = True

    def loaded(self, source: object, what: Holds) -> None:
        if what and self.awaited and (found := fingerprint(source)):
            self._loads.append((what, found))
            del self._loads[:-_MOST_LOADS]

    def saved(self, steps: StepMachine, step: int, target: object) -> None:
        if (found := fingerprint(target)) is None:
            return
        if self.awaited:  # its step is not yet known
            self._early = [*self._early[-_MOST_LOADS:], (len(self._loads), found)]
        else:
            self._write(f"{found.content} {found.written_ns} {step}")

    def _before_span(self, steps: StepMachine, name: str, since_ns: int) -> None:
        if name not in ("DATA", "BATCH"):
            self.follow(steps)
        elif self.awaited:
            self.awaited, self._notes = False, _notes_of(steps, distributed_rank() or 0)
            step = None if steps.next_step else self._find_step(steps)  # the program knows best
            if step is not None:
                steps.resume(step)
                steps.mark("STEP_INFERRED", since_ns, step)  # other ranks may not know it
            else:
                with contextlib.suppress(OSError):
                    os.unlink(self._notes)
            for loads, found in self._early:
                if step is None or loads == len(self._loads):
                    self._write(f"{found.content} {found.written_ns} {steps.next_step}")

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a later resume is then unknown
            os.makedirs(os.path.dirname(self._notes), exist_ok=True)
            with open(self._notes, "a", encoding="ascii") as file:
                file.write(f"{line};\n")

    def _find_step(self, steps: StepMachine) -> int | None:
        """An optimizer's state outranks mere weights, which may be a teacher's."""
        if not self._loads:
            return None
        saves: dict[str, list[tuple[int, int]]] = {}
        for rank in {0, distributed_rank() or 0}:
            lines = _read(_notes_of(steps, rank))
            if not self._optimizer_restored and [_FINISHED] in lines:  # those are pretrained
                lines = lines[len(lines) - lines[::-1].index([_FINISHED]) :]
            for content, *numbers in lines:
                if len(numbers) == 2 and all(map(str.isdecimal, numbers)):
                    saves.setdefault(content, []).append((int(numbers[0]), int(numbers[1])))
        for wanted in (Holds.OPTIMIZER, Holds.WEIGHTS):
            loads = [each for what, each in self._loads if what == wanted]
            seen = [_steps_of(each, saves[each.content]) for each in loads if each.content in saves]
            if loads and not seen:
                return None
            if seen and len(common := set.intersection(*seen)) < 2:
                return min(common, default=None)
        return None


def _steps_of(loaded: Fingerprint, saves: list[tuple[int, int]]) -> set[int]:
    same_time = {step for written_ns, step in saves if written_ns == loaded.written_ns}
    return same_time or {step for _, step in saves}


def _notes_of(steps: StepMachine, rank: int) -> str:
    return os.path.join(steps.recorder.path, "checkpoints", str(rank)) if steps.recorder else ""


def _read(path: str) -> list[list[str]]:
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _MOST_BYTES, 0))
            lines = file.read().decode("ascii", "replace").splitlines()
    except OSError:
        return []
    return [line[:-1].split(" ") for line in lines if line.endswith(";")]  # or it was cut short
