"""NumPy's median of all the values, to the bit, without checks that cost more than the sort."""

import numpy as np

from stepring.steps._table import Seconds, Values

_FEW = 4096


def median(values: Seconds | Values) -> np.floating:
    if not 0 < values.size <= _FEW:
        return np.median(values)
    ordered = values.flatten()
    ordered.sort()
    found: np.floating = ordered[half := len(ordered) // 2]
    if (last := ordered[-1]) != last:
        found = last
    elif len(ordered) % 2 == 0:
        found = (ordered[half - 1] + found) / ordered.dtype.type(2)
    return found
