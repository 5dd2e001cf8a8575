"""What an exception means for a span and for a run, and how it is described."""

import signal
from collections.abc import Callable
from functools import partial
from types import FrameType, TracebackType

VARARGS = 0x04  # a flag of code objects; `inspect` is slow to import
_MAX_TRACE_BYTES = 8000
_MAX_MESSAGE_BYTES = 2000
_SIGNAL_EXITS = (128 + signal.SIGINT, 128 + signal.SIGTERM)

# Here, since the barrier that calls them is loaded only with an adapter.
hook_failure_listeners: list[Callable[[BaseException], None]] = []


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


def is_asynchronous(error: BaseException) -> bool:
    """Whether a signal handler or another thread raised it, wherever the program happened to be.

    Such an exception is the program's, so whatever catches our own must let it pass.
    """
    installed = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code in installed or _was_given_its_caller(trace.tb_frame):
            return True
        if trace.tb_next is None:
            return _came_from_outside(error, trace)
        trace = trace.tb_next
    return False


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else getattr(handler, "__call__", None)  # noqa: B004
    return getattr(function, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """As a handler is, or a debugger. It may have been uninstalled since."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return frame.f_back is not None and any(each is frame.f_back for each in arguments)


def _came_from_outside(error: BaseException, innermost: TracebackType) -> bool:
    """A handler in C leaves no frame, and neither does PyThreadState_SetAsyncExc."""
    from opcode import opname

    code = innermost.tb_frame.f_code
    if code.co_filename.endswith((".pyx", ".pxi", ".c")):  # a made-up frame, with no instructions
        return False
    instruction = opname[code.co_code[innermost.tb_lasti]]
    if instruction in ("RESUME", "JUMP_BACKWARD"):  # which cannot fail
        return True
    # A thread can send only a class. A failed call says what went wrong, but for these two.
    bare = not error.args and not isinstance(error, StopIteration | MemoryError)
    return bare and "RAISE" not in instruction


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
