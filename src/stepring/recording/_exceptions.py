"""What an exception means for a span and for a run, and how it is described."""

import signal

_MAX_TRACE_BYTES = 8000
_MAX_MESSAGE_BYTES = 2000
_SIGNAL_EXITS = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (0, None)
    return not isinstance(error, GeneratorExit)


def cause_of(error: BaseException) -> BaseException:
    """What a `sys.exit(1)` in an exception handler stands for."""
    if isinstance(error, SystemExit) and is_failure(error) and error.__context__ is not None:
        return error.__context__
    return error


def outcome_of(error: BaseException | None) -> str:
    """How a run ends when `error` leaves it."""
    if error is None or not is_failure(error):
        return "finished"
    if isinstance(error, KeyboardInterrupt):
        return "stopped"
    if isinstance(error, SystemExit) and error.code in _SIGNAL_EXITS:
        return "stopped"
    return "failed"


def raised_by_a_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the program happens to be, and what it raises is the program's."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(each, "func", each), "__code__", None) for each in handlers}
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code not in codes:
        trace = trace.tb_next
    return trace is not None


def describe_exception(error: BaseException) -> dict[str, object]:
    """The attributes of OpenTelemetry's convention, each within the size limit."""
    import traceback

    kind = type(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    try:
        message = str(error)
    except Exception:
        message = "<unprintable>"
    head = _encode(message[:_MAX_MESSAGE_BYTES])[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    trace = "".join(traceback.format_exception(error))
    if len(head) < len(message):  # or a long message would crowd out the frames
        trace = trace.replace(message, head + "...")
    return {
        "exception.type": module + kind.__qualname__,
        "exception.message": head,
        "exception.stacktrace": _encode(trace)[-_MAX_TRACE_BYTES:].decode(errors="ignore"),
    }


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
