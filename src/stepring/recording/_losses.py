"""The one warning for each kind of thing that could not be recorded as given."""

from stepring._warn import warn_once


def _named(value: object) -> str:
    """Never the value's own repr: that of a tensor would wait for its device."""
    if type(value) is str:
        return repr(value[:40]) + ("..." if len(value) > 40 else "")
    if value is None or (type(value) in (int, float, bool) and abs(value) < 1e30):  # type: ignore[arg-type]
        return repr(value)
    return f"of type {type(value).__name__}"


def warn_of_loss(loss: str, culprit: object) -> None:
    if loss == "dropped":
        message = (
            "the ring is full, so events are being dropped. Raise ring_mb, or set"
            ' on_full="wait" to have training wait for the flusher'
        )
    elif loss == "bad_names":
        message = (
            f"the name {_named(culprit)} was cut or its event left out. A name is a string of 1 to"
            " 200 bytes, other than PROCESS and its _START, _END and _LOST"
        )
    elif loss == "bad_steps":
        message = (
            f"the step {_named(culprit)} was left out. A step is an int or NumPy integer from 0"
            " to 2**40 - 2"
        )
    elif loss == "excess_names":
        message = (
            f"too many distinct names: {_named(culprit)} and later new ones are recorded as"
            " TOO_MANY_NAMES, with the name as an attribute. Put what varies in attributes"
        )
    else:
        key, value = culprit if isinstance(culprit, tuple) else (None, None)
        message = (
            f"the attribute {_named(key)}, {_named(value)}, was cut or left out. Attributes are"
            " given by keyword, up to 64 an event, and are bool, int, float, NumPy scalars or up"
            " to 8 KiB of text; a tensor is never read, so call .item() yourself"
        )
    warn_once(loss, f"{message}. The report counts each such case.")
