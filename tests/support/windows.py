"""Windows of any size, without a run behind them."""

from types import SimpleNamespace

import numpy as np


def window(first, step_s, late_s, attempt=1, phases=("DATA",), ranks=None):
    """The parts of a `Window` that charts read. Each phase takes a hundredth of the step."""
    steps = first + np.arange(len(step_s))
    ranks = np.arange(late_s.shape[1]) if ranks is None else np.array(ranks)
    return SimpleNamespace(
        table=SimpleNamespace(attempt=attempt, steps=steps, end_ns=steps, ranks=ranks),
        phases=[SimpleNamespace(name=name) for name in phases],
        usual_s=np.tile(step_s / 100, (len(phases), 1)),
        step_s=step_s,
        late_s=late_s,
    )
