"""A plain PyTorch loop's share of the recorder: whatever the program does not record itself."""

import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial

from stepring.recording._current import current_recorder
from stepring.recording._recorder import Recorder
from stepring.recording._status import OK, SKIPPED

__all__ = ["Share"]

_BATCH_SPANS = frozenset(("BATCH", "FORWARD", "BACKWARD", "OPTIMIZER"))
_OTHER_SPANS = ("DATA", "VALIDATION", "CHECKPOINT")


def _ignore(*args: object) -> None:
    pass


class Share:
    def __init__(
        self,
        find_recorder: Callable[[], Recorder | None],
        before_close: Callable[[BaseException | None], None],
    ) -> None:
        self._find_recorder, self._before_close = find_recorder, before_close
        self._had_own_spans = False
        self.forget()

    def forget(self) -> None:
        self.recorder: Recorder | None = None
        self.record: Callable[..., None] = _ignore
        self.programs_names: dict[str, object] = {}  # of spans; the recorder keeps it up to date
        self._latest_step: int | None = None  # of our latest batch

    def connect(self) -> bool:
        if self.recorder is None:
            if (recorder := self._find_recorder()) is None:
                return False
            self.recorder, self.programs_names = recorder, recorder._names_used()
            self.record = recorder._record
            recorder._before_close = self._before_close
            if recorder._programs_holds:
                # The program's own spans would cut across ours, so ours nest apart.
                run: Callable[..., None] = Context().run
                self.record = partial(run, recorder._record)
        return True

    def connect_early(self) -> None:
        """Unless the program may be about to open the recorder with options of its own."""
        if not _program_imports_stepring():
            self.connect()

    def program_records_batches(self) -> bool:
        return self.recorder is not None and (
            self.recorder._step_or_latest(None) != self._latest_step
            or not self.programs_names.keys().isdisjoint(_BATCH_SPANS)
        )

    def begin_batch(self, since: int) -> None:
        if self.recorder is not None:
            self.record("BATCH_START", None, None, OK, since)
            self._latest_step = self.recorder._step_or_latest(None)

    def status_of(self, error: BaseException | None) -> int:
        if error is None or self.recorder is None:
            return OK
        return SKIPPED if isinstance(error, StopIteration) else self.recorder._status_after(error)

    # An adapter's steps and names must not be taken for the program's own.

    def before_adapter(self) -> None:
        recorder = current_recorder()
        self._had_own_spans = recorder is not None and any(
            name in recorder._names_used() for name in (*_BATCH_SPANS, *_OTHER_SPANS)
        )

    def after_adapter(self, *, outermost: bool) -> None:
        if (recorder := current_recorder()) is None:
            return
        self._latest_step = recorder._step_or_latest(None)
        if outermost and not self._had_own_spans:
            recorder._forget_names()
            self.programs_names = recorder._names_used()


def _program_imports_stepring() -> bool:
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), type(sys) | type | type(_ignore)):
            home = vars(value).get("__name__") or getattr(value, "__module__", None)
            if isinstance(home, str) and home.partition(".")[0] == "stepring":
                return True
    return False
