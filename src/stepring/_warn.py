"""Warnings that can never raise into training."""

import sys

_given: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    """Write `message` to standard error, unless this process has already warned of `topic`.

    This avoids `warnings`, which `-W error` turns into exceptions, and `logging`, which a
    training script often silences.
    """
    if topic in _given:
        return
    _given.add(topic)
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
    try:
        sys.stderr.write(f"stepring: {text}\n")
        sys.stderr.flush()
    except Exception:  # closed, replaced, or entered again from a signal handler
        return
