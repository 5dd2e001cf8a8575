"""A finding with no run behind it."""

from dataclasses import replace

from stepring.model.report._report import Finding

_STRAGGLER = Finding(
    *("a", "straggler", "straggler_fixed", 1, (1,), None, "DATA", "fixed"),
    attempt=1,
    step=None,
    steps=((3, 40), (44, 44)),
    count=1,
    start_ns=0,
    end_ns=100,
    severity=0.4,
    confidence=0.9,
    cost_s=2.0,
    ongoing=False,
    upper_bound=False,
    evidence={"delay_s": 0.03},
    symptoms=(),
    tags=(),
    summary="Rank 1 is slow.",
    advice="",
)


def finding(key="a", **changes):
    return replace(_STRAGGLER, id=key, **changes)
