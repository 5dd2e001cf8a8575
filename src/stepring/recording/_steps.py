"""The step machine: an adapter says what its framework is doing, and this records it as spans."""

from collections.abc import Callable
from threading import get_ident
from typing import Any, ClassVar

from stepring.config import placed
from stepring.model import ABORTED, OK, SKIPPED
from stepring.recording._attachment import Attachment
from stepring.recording._barrier import machines
from stepring.recording._checkpoint import await_background
from stepring.recording._checkpoint_disk import CheckpointDisk
from stepring.recording._recorder import Recorder
from stepring.recording._writer import SpanStack, with_fast_spans

_Closer = Callable[[BaseException | None], None]


class _Save(SpanStack):
    """A checkpoint nests by itself, as any thread may write one."""

    step: int | None = None
    marks: dict[str, object]


@with_fast_spans
class StepMachine(SpanStack):
    """The open spans and the steps of one training. Until it is opened, its calls do nothing.

    `SpanStack` has the calls for spans. Times are `time.monotonic_ns()`, with 0 for now.
    """

    # Each is told of a machine that joins a recorder, and returns what to call before it closes.
    join_listeners: ClassVar[list[Callable[["StepMachine"], _Closer]]] = []

    def __init__(self, on_recovery: Callable[[], None] | None = None) -> None:
        """`on_recovery` is called after a hook has failed on the thread that this follows."""
        self.recorder: Recorder | None = None
        self._on_recovery = on_recovery
        self._attachment: Attachment | None = None
        self._disk = CheckpointDisk()
        self._saves: dict[int, _Save] = {}  # by thread
        self._epoch: int | None = None
        machines.add(self)

    @staticmethod
    def any_in_phase() -> bool:
        return any(each.phase for each in list(machines))

    # Opening and closing.

    def open(
        self,
        attachment: Attachment,
        *,
        local_rank: int | None = None,
        world_size: int | None = None,
        device: int | None = None,
        **known: Any,
    ) -> bool:
        """Hold a recorder for a fit, or carry on with the one held. False if there is none.

        The arguments are those of `placed` and `Attachment.open`.
        """
        if self.recorder is None or attachment is not self._attachment:
            self.close()
            self._attachment = attachment
            with placed(local_rank=local_rank, world_size=world_size, device=device):
                self.recorder = attachment.open(**known)
        self.finish(ABORTED)
        self.record_to(self.recorder)
        return self.recorder is not None

    def join(
        self, recorder: Recorder, before_close: Callable[[BaseException | None], None]
    ) -> None:
        """Record beside the program, with no hold on its recorder."""

        def close(error: BaseException | None) -> None:
            before_close(error)
            for each in closers:
                each(error)

        closers: list[_Closer] = []
        recorder._before_close = close
        self.recorder = recorder
        # The program's own spans would cut across ours.
        self.record_to(recorder, apart=not self.records_alone)
        closers += [listener(self) for listener in self.join_listeners]

    @property
    def to_logger(self) -> bool:
        return self._attachment is not None and self._attachment.to_logger

    @property
    def records_alone(self) -> bool:
        """Whether the program has no hold on the recorder, and so no spans of its own."""
        return self.recorder is not None and self.recorder._programs_holds == 0

    def finish(self, status: int) -> None:
        """End all that is open. From now on, only checkpoints are recorded."""
        self.end_all(status)
        self.record_to(None)

    def close(self, error: BaseException | None = None, *, everyone: bool = False) -> None:
        """Let go, with the exception that ends the fit. `everyone` closes for all holders."""
        self.finish(ABORTED)
        if everyone and self.recorder is not None:
            self.recorder._release(error, everyone=True)
        if self._attachment is not None:
            self._attachment.close(error)
        self.recorder = self._attachment = None

    # Failure.

    def status_after(self, error: BaseException | None) -> int:
        """The status of a span that `error` leaves. Records the exception, the first time."""
        return OK if self.recorder is None else self.recorder._status_after(error)

    def end_fetch(self, error: BaseException | None) -> None:
        """The wait that finds the end of the input is `skipped`."""
        self.end("DATA", SKIPPED if isinstance(error, StopIteration) else self.status_after(error))

    def mark_stopped(self, *, if_alone: bool = False) -> None:
        """The run ends `stopped`, not `finished`. `if_alone`: unless the program holds it too."""
        if self.recorder is not None and not (if_alone and self.recorder._programs_holds > 1):
            self.recorder._stopped = True

    def recover(self, passing: BaseException | None) -> None:
        """A hook was cut short, by an error of ours or else by `passing`.

        Any span of this thread's step may miss its end, so it ends now. An open batch keeps its
        step number, but cannot end `ok`.
        """
        if (save := self._saves.pop(get_ident(), None)) is not None:
            save.end_all(self.status_after(passing) or ABORTED)
        if self.thread in (0, get_ident()):
            self.end_unsure(self.status_after(passing) or ABORTED)
            if self._on_recovery is not None:
                self._on_recovery()

    # Steps and epochs.

    def resume(self, step: int) -> None:
        """Give the next batch this number, which holds across restarts."""
        if self.recorder is not None:
            self.recorder.step = step

    def mark(self, event: str, since_ns: int = 0, step: int | None = None) -> None:
        """A single event, which tells the reader what was inferred."""
        if self.recorder is not None:
            self.recorder._record(event, step, since_ns=since_ns)

    def begin_epoch(self, epoch: int, *, earlier: int = ABORTED) -> None:
        """Unless it is open already. Another that is open ends with the status `earlier`."""
        if epoch != self._epoch:
            self.end("EPOCH", earlier)
        self._epoch = epoch
        self.begin("EPOCH", attributes={"epoch": epoch})

    # Checkpoints.

    def begin_checkpoint(self, *, continues: bool = False, minor: bool = False) -> bool:
        """False if there is nothing to end: this is part of a save that is already open.

        `continues`: it is another file of the last one. `minor`: other ranks write nearly all.
        """
        if self.recorder is None or get_ident() in self._saves:
            return False
        save = self._saves[get_ident()] = _Save()
        save.marks = {"stepring.continues": True} if continues else {}
        save.record_to(self.recorder)
        save.step = self.recorder._step_or_latest(None)
        marks = save.marks | {"stepring.minor": 1} if minor else save.marks
        return save.begin("CHECKPOINT", step=save.step, attributes=marks or None)

    def saves_to(self, path: object) -> None:
        if self.recorder is not None:
            self._disk.watch(str(self.recorder.path), path)

    def end_checkpoint(
        self,
        status: int,
        *,
        background: Any = None,
        path: Callable[[], object] | None = None,
        then: Callable[[], None] = lambda: None,
        at_ns: int = 0,
    ) -> None:
        """Training is free to go on. `background` is a future for the rest of the write.

        With `path`, `CHECKPOINT_SAVED` follows once all is written, just after a call of `then`.
        """
        save, recorder = self._saves.get(get_ident()), self.recorder
        if save is not None:
            waits = status == OK and background is not None
            save.end("CHECKPOINT", status, at_ns, {"stepring.background": True} if waits else None)
            del self._saves[get_ident()]
        if save is None or recorder is None or status != OK:
            return

        def announce() -> None:
            then()
            if path is not None:
                named = {} if (where := path()) is None else {"path": str(where)}
                recorder._record("CHECKPOINT_SAVED", save.step, save.marks | named, OK, at_ns)
                self.saves_to(where)

        if background is None:
            announce()
        else:
            await_background(recorder, save.step, [background], announce)
