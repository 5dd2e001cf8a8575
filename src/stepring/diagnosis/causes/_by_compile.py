"""torch.compile or JAX, compiling after the warm-up."""

import numpy as np

from stepring._words import clause, counted, duration, plain
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._events import Events

_LONGEST_TEXT = 300
# Spans that go with another, by which the recompile is counted: JAX's, and PyTorch's.
_PARTS = ("trace", "lower", "lazy_backward", "triton_autotuning", "cudagraph_recording")


class Compilation(Cause):
    name, order = "compile", 10
    events = ("COMPILE",)
    ends_by_itself = True

    def in_events(self, events: Events) -> Clue | None:
        if not len(seconds := events.seconds()):
            return None
        details: dict[str, float | str] = {}
        texts = {key: events.texts(key) for key in ("function", "reason")}
        for at in np.argsort(seconds).tolist():  # so that the longest has the last word
            details |= {key: each[at] for key, each in texts.items() if each[at]}
        whole = [stage not in _PARTS for stage in events.texts("stage")]
        again = events.numbers("recompile") == 1
        totals = {"again": again.sum(), "whole": (again & whole).sum(), "s": seconds.sum()}
        return Clue(events.explained_s(), totals, details)

    def words(self, clue: Clue) -> str:
        return f"{'re' * bool(clue.totals['again'])}compiling{_quoted(clue, 'function', ' ')}"

    def advice(self, clue: Clue) -> str:
        count, spent = max(int(clue.totals["whole"]), 1), duration(clue.totals["s"])
        if not clue.totals["again"] and "reason" not in clue.details:
            return (
                f"Compiling took {spent}. If it is new code, run that once before training, and"
                " keep the compiler's cache between jobs. If shapes vary, pad inputs to a few."
            )
        return (
            f"{counted(count, 'recompile')} took {spent}{_quoted(clue, 'reason', ': ')}."
            " Keep what the function is given the same from step to step: pad inputs to a few"
            " shapes or mark the dimension as dynamic, and pass changing numbers as arrays."
        )


def _quoted(clue: Clue, key: str, before: str) -> str:
    text = plain(clause(clue.details.get(key, "")))[:_LONGEST_TEXT]
    return before + text if text else ""
