"""Raises an exception, then an interrupt, at each line that an adapter's hooks run, in turn.

A job is a function that prepares a tiny training and returns a function that runs it. That gives
the training's result, such as its weights. It is told whether it is being recorded.
"""

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
from collections import Counter

import stepring
from stepring import _warn
from support.journal import spans
from support.processes import warnings_in

_PACKAGE = os.path.dirname(stepring.__file__)
_OURS = tuple(
    os.path.join(_PACKAGE, part)
    for part in (
        "adapters/",
        "_auto",
        "recording/_steps",
        "recording/_barrier",
        "recording/_checkpoint",
        "recording/loggers/",
    )
)
_EACH_BATCH = ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER", "RAY_REPORT")
_runs = itertools.count()
_tried = set()  # adapters share many lines, and each is tried once in a process


class Injected(Exception):
    pass


class ProgramError(Exception):
    """What a job raises of its own accord."""


class Tracer:
    """Notes each line of ours, and raises `error` the first time that `target` is reached."""

    def __init__(self, target=None, error=None):
        self.target, self.error = target, error
        self.lines, self.fired = {}, False

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if self.fired or not code.co_filename.startswith(_OURS):
            return None
        if event == "line":
            line = (code.co_filename.removeprefix(_PACKAGE), code.co_qualname, frame.f_lineno)
            self.lines.setdefault(line, threading.current_thread().name)
            if line == self.target:
                self.fired = True
                del frame  # or the barrier would take it for a debugger's, and let it pass
                raise self.error
        return self


def _outcome(train, tracer=None):
    handler = signal.getsignal(signal.SIGINT)
    threading.settrace(tracer)
    sys.settrace(tracer)
    try:
        return train()
    except BaseException as error:
        # Lightning answers an interrupt with sys.exit(1), or fails in its clean-up.
        cause = error
        while cause is not None and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__context__
        return type(cause or error).__name__
    finally:
        sys.settrace(None)
        threading.settrace(None)
        signal.signal(signal.SIGINT, handler)


def _record(job, *tracers):
    """Runs the job once for each tracer, into one run: its outcomes, spans and warnings."""
    _warn._given.clear()
    options = {"flusher": "inline", "ring_mb": 1, "sample_interval": 0, "auto_instrument": True}
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        recorder = stepring.start(run=f"injected-{next(_runs)}", **options)
        try:
            outcomes = [_outcome(job(True), tracer) for tracer in tracers]
        finally:
            recorder._release(None, everyone=True)
    found = [(name, status) for name, _, status in spans(recorder.path)]
    return outcomes, found, warnings_in(stderr.getvalue())


def _after_exception(job, line, plain, whole):
    tracer = Tracer(line, Injected)
    (outcome,), found, warnings = _record(job, tracer)
    lost, extra = Counter(whole) - Counter(found), Counter(found) - Counter(whole)
    if not tracer.fired:
        yield "was not reached again"
    if outcome != plain:
        yield f"changed the outcome to {outcome}"
    if len(warnings) > 1 or not (warnings or "absorb" in line[1]):
        yield f"gave the warnings {warnings}"
    if any(lost[name, "ok"] > 1 for name in _EACH_BATCH):
        yield f"lost more than one batch: {dict(lost)}"
    if any(extra[name, "ok"] for name in ("BATCH", "VALIDATION", "CHECKPOINT")):
        yield f"invented spans: {dict(extra)}"


def _after_interrupt(job, line, plain, whole, *, goes_on):
    tracers = (Tracer(line, KeyboardInterrupt), *([None] if goes_on else []))
    (outcome, *again), found, _ = _record(job, *tracers)
    if outcome != "KeyboardInterrupt":
        yield f"swallowed the interrupt: {outcome}"
    # The reader pairs a background write by its step, which the second training uses again.
    found, whole = ([s for s in each if s[0] != "CHECKPOINT_ASYNC"] for each in (found, whole))
    if goes_on and (again != [plain] or found[-len(whole) :] != whole):
        yield f"spoiled the training after the interrupt: {found}"


def survey(*jobs, only="", goes_on=True):
    """The functions whose lines were tried, and what went wrong.

    `only` is part of their names or paths. With `goes_on`, the program catches each interrupt and
    trains again.
    """
    names, problems = set(), []
    for job in jobs:
        plain, tracer = _outcome(job(False)), Tracer()
        _record(job, None)  # what is done once in a process would not be reached again
        (outcome,), whole, _ = _record(job, tracer)
        assert outcome == plain, (outcome, plain)
        assert whole
        for line, thread in tracer.lines.items():
            if only not in line[0] + line[1]:
                continue
            names.add(line[1])
            if line in _tried:
                continue
            _tried.add(line)
            found = list(_after_exception(job, line, plain, whole))
            if not thread.startswith("ThreadPool"):  # where no interrupt is ever delivered
                found += _after_interrupt(job, line, plain, whole, goes_on=goes_on)
            problems += [f"{line[0]}:{line[2]} {line[1]} {problem}" for problem in found]
    print(f"injected at {len(_tried)} lines so far")
    return sorted(names), problems
