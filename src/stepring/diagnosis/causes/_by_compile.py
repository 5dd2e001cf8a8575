"""torch.compile or JAX, compiling after the warm-up."""

import numpy as np

from stepring._words import clause, counted, duration, plain
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._events import Events

_LONGEST_TEXT = 300
_EARLY_STAGES = ("trace", "lower")  # of JAX, which has a span for each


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
        whole = [stage not in _EARLY_STAGES for stage in events.texts("stage")]
        again = int(((events.numbers("recompile") == 1) & whole).sum())
        return Clue(events.explained_s(), {"again": again, "s": seconds.sum()}, details)

    def words(self, clue: Clue) -> str:
        return f"{'re' * bool(clue.totals['again'])}compiling{_quoted(clue, 'function', ' ')}"

    def advice(self, clue: Clue) -> str:
        again, spent = int(clue.totals["again"]), duration(clue.totals["s"])
        if not again and "reason" not in clue.details:
            return (
                f"Compiling took {spent}. If it is new code, run that once before training, and"
                " keep the compiler's cache between jobs. If shapes vary, pad inputs to a few."
            )
        return (
            f"{counted(max(again, 1), 'recompile')} took {spent}{_quoted(clue, 'reason', ': ')}."
            " Keep what the function is given the same from step to step: pad inputs to a few"
            " shapes or mark the dimension as dynamic, and pass changing numbers as arrays."
        )


def _quoted(clue: Clue, key: str, before: str) -> str:
    text = plain(clause(clue.details.get(key, "")))[:_LONGEST_TEXT]
    return before + text if text else ""
