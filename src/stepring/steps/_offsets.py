"""Brings the hosts' clocks together to the precision that a transfer needs, from the transfers."""

from collections import defaultdict

import numpy as np

from stepring.steps._table import Mask, Numbers, Records


def clock_offsets(rows: Records, first: Numbers, clocks: Numbers) -> Numbers:
    """By how many nanoseconds each place is ahead.

    `first` has, for each operation, the first member of its transfer, or -1. Calls that block end
    together. For others, the quickest transfer is taken to be as quick in one way as in the other.
    """
    count, clock = int(clocks.max()) + 1, clocks[rows["place"]]
    at = np.flatnonzero((first >= 0) & (clock != clock[first]))
    own, other = rows[at], rows[first[at]]
    pair = clock[at] * count + clock[first[at]]
    blocked, other_blocked = (e["wait_ns"] >= e["end_ns"] - e["start_ns"] for e in (own, other))
    ended = (own["end_ns"] > 0) & (other["end_ns"] > 0)
    together = _quantiles(
        pair, own["end_ns"] - other["end_ns"], ended & blocked & other_blocked, 0.5
    )
    to = _quantiles(pair, own["end_ns"] - other["start_ns"], own["wait_ns"] > 0, 0.02)
    back = _quantiles(pair, other["end_ns"] - own["start_ns"], other["wait_ns"] > 0, 0.02)
    gaps = {key: (to[key] - back[key]) // 2 for key in to.keys() & back.keys()} | together

    neighbours: dict[int, list[tuple[bool, int, int]]] = defaultdict(list)
    for key, gap_ns in gaps.items():
        one, two = divmod(key, count)
        neighbours[two].append((key in together, one, gap_ns))
        neighbours[one].append((key in together, two, -gap_ns))
    offsets, placed = np.zeros(count, np.int64), set()
    for root in range(count):
        reached = [(root, 0)]
        while reached:
            one, offset_ns = reached.pop()
            if one not in placed:
                placed.add(one)
                offsets[one] = offset_ns
                reached += [(two, offset_ns + ns) for _, two, ns in sorted(neighbours[one])]
    return offsets[clocks]


def _quantiles(keys: Numbers, values: Numbers, where: Mask, quantile: float) -> dict[int, int]:
    keys, values = keys[where], values[where]
    order = np.lexsort((values, keys))
    found, firsts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    chosen = values[order[firsts + (counts * quantile).astype(int)]]
    return dict(zip(found.tolist(), chosen.tolist(), strict=True))
