"""Windows of any size, without a run behind them."""

import numpy as np

from stepring.steps import BACKWARD, DATA, FORWARD, Memory, Operations, Phase, StepTable, measure

_ROW = [(name, "i8") for name in ("start_ns", "end_ns", "wait_ns", "place", "step", "name")]
_ATTRIBUTE = [("operation", "u4"), ("key", "u2"), ("is_text", "u2"), ("value", "f8")]


def window(first, forward_s, attempt=1, ranks=None, own=()):
    """`forward_s` is by step and rank. DATA and each of the `own` phases take 10 ms before it, and
    BACKWARD ends 0.5 s after the last rank has begun it."""
    steps, width = forward_s.shape
    phases = [Phase(DATA, DATA, "DATA", False)]
    phases += [Phase(DATA, 100 + index, name, False) for index, name in enumerate(own)]
    phases += [
        Phase(FORWARD, FORWARD, "FORWARD", False),
        Phase(BACKWARD, BACKWARD, "BACKWARD", False),
    ]
    seconds = np.full((len(phases), steps, width), 0.01, np.float32)
    seconds[-2], seconds[-1] = forward_s, forward_s.max(axis=1, keepdims=True) - forward_s + 0.5
    numbers = first + np.arange(steps)
    table = StepTable(
        attempt=attempt,
        index=0,
        epoch=None,
        steps=numbers,
        start_ns=first * 10**9,
        end_ns=(numbers + 1) * 10**9,
        ranks=np.arange(width) if ranks is None else np.array(ranks),
        all_ranks=True,
        whole=True,
        clocks=np.zeros(width, int),
        warmup=0,
        axes={},
        phases=tuple(phases),
        seconds=seconds,
        step_before=first - 1,
        before=seconds[:, 0],
        columns={},
        sizes=np.zeros(steps, np.float32),
        operations=Operations(np.empty(0, _ROW), np.empty(0, _ATTRIBUTE), [""]),
    )
    return measure(table, Memory())
