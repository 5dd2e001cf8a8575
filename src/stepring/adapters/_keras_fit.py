"""Follows one call of Keras's `fit` to its end, which no hook marks if it is an exception."""

import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from stepring.adapters._keras_batches import Batches, batches_for
from stepring.adapters._patches import Method, Patches
from stepring.recording._attachment import Attachment
from stepring.recording._identity import distributed_rank, distributed_size
from stepring.recording._recorder import Recorder
from stepring.recording._status import ABORTED, OK
from stepring.recording._warn import warn_once

__all__ = ["record_fit"]

# What else `fit` calls on the model. The error of a batch that was only queued comes out of these.
_BETWEEN_BATCHES = ("reset_metrics", "_get_metrics_result_or_logs", "state_sync", "jax_state_sync")


class _ThisThread(threading.local):
    fit: "_Fit | None" = None
    saving = False


_thread = _ThisThread()


def record_fit(callback: object, attachment: Attachment) -> None:
    """Record the fit that is calling `callback.on_train_begin`. It never raises."""
    fit = None
    try:
        if (earlier := _thread.fit) is not None:
            if any(frame is earlier.frame for frame in _stack()):
                # A second callback of ours, or a fit inside a callback, whose batches are no steps.
                if attachment is not earlier.attachment:
                    attachment.open()
                    attachment.close()
                return
            earlier.abandon()
        frame = next(filter(_is_fit, _stack()), None)
        if frame is None:
            warn_once(
                "keras",
                "StepringCallback was not called by the fit() of a version of Keras that it knows,"
                " so nothing is recorded. Training is not affected.",
            )
            return
        backend = sys.modules["keras"].backend.backend()
        rank, ranks = _place(backend)
        if (recorder := attachment.open(rank=rank, ranks=ranks)) is not None:
            _thread.fit = fit = _Fit(attachment, recorder, frame)
            fit.hook(callback, backend)
    except Exception as error:
        warn_once("keras", f"cannot record this Keras fit, which goes on: {error!r}")
        if fit is not None:
            fit.finish(ABORTED)


class _Fit:
    """The hooks on one model and its list of callbacks, and the spans around the batches."""

    def __init__(self, attachment: Attachment, recorder: Recorder, frame: FrameType) -> None:
        self.attachment = attachment
        self.frame: FrameType | None = frame  # None once the fit is over
        self._recorder = recorder
        self._patches = Patches()
        self._batches: Batches | None = None
        self._open: list[str] = []

    def hook(self, callback: object, backend: str) -> None:
        assert self.frame is not None
        # Keras hands a callback neither the list that it is in nor the source of the batches.
        names, patches = self.frame.f_locals, self._patches
        model, callbacks = names["self"], names["callbacks"]
        self._batches = batches_for(backend)(
            self._recorder, model, names.get("epoch_iterator"), patches, self.fail
        )
        self._batches.hook(callbacks)
        patches.wrap(callbacks, "on_epoch_begin", self._begin_epoch)
        patches.wrap(callbacks, "on_epoch_end", self._end_epoch)
        patches.wrap(callbacks, "on_train_end", self._end_training)
        patches.wrap(model, "evaluate", self._validate)
        patches.wrap(model, "save", partial(self._save, None))
        patches.wrap(model, "save_weights", partial(self._save, None))
        for name in _BETWEEN_BATCHES:
            if hasattr(model, name):
                patches.wrap(model, name, self._watch)
        for other in callbacks.callbacks:
            if other is not callback:
                patches.wrap(other, "on_train_begin", self._run)
            if isinstance(other, sys.modules["keras"].callbacks.BackupAndRestore):
                # It copies the previous backup and writes a second file, besides the weights.
                patches.wrap(other, "_save_model", partial(self._save, other.backup_dir))
        patches.warn_of_missing("keras", "Keras", "some of each step is not recorded")
        self._begin("TRAINING")

    # The ways in which a fit ends.

    def finish(self, status: int, error: BaseException | None = None) -> None:
        if self.frame is None:
            return
        self.frame = None
        if _thread.fit is self:
            _thread.fit = None
        self._patches.undo()
        if self._batches is not None:
            self._batches.stop(status)
            self._batches = None
        while self._open:
            self._recorder._record(f"{self._open.pop()}_END", status=status)
        self.attachment.close(error)

    def fail(self, error: BaseException) -> None:
        if self.frame is not None:
            self.finish(self._recorder._status_after(error), error)

    def abandon(self) -> None:
        """An exception left the fit from Keras's own lines, as Ctrl-C can."""
        if self._recorder._programs_holds == 1:
            self._recorder._mark_stopped()
        self.finish(ABORTED)

    def _run(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """For a call whose exception ends the fit."""
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            self.fail(error)
            raise

    def _watch(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """For a method that callbacks call too, and whose exception they may catch."""
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            if sys._getframe(1) is self.frame:
                self.fail(error)
            raise

    def _end_training(self, hooks: Method, /, *args: Any, **kwargs: Any) -> None:
        self._run(hooks, *args, **kwargs)
        self.finish(OK)

    # Spans around batches.

    def _begin(self, name: str, **attributes: object) -> None:
        self._open.append(name)
        self._recorder._record(f"{name}_START", None, attributes)

    def _end(self, name: str, status: int = OK) -> None:
        if self._open[-1:] == [name]:
            self._recorder._record(f"{self._open.pop()}_END", status=status)

    def _begin_epoch(self, hooks: Method, /, epoch: int, *args: Any, **kwargs: Any) -> None:
        if self._batches is not None:
            # Not sooner: `BackupAndRestore` may come after us, and it chooses the first epoch.
            self._batches.begin_epoch(epoch)
            self._begin("EPOCH", epoch=epoch)
        self._run(hooks, epoch, *args, **kwargs)

    def _end_epoch(self, hooks: Method, /, *args: Any, **kwargs: Any) -> None:
        self._run(hooks, *args, **kwargs)
        self._end("EPOCH")

    def _validate(self, evaluate: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.frame is None or _thread.fit is not self or "VALIDATION" in self._open:
            return evaluate(*args, **kwargs)
        self._begin("VALIDATION")
        try:
            result = evaluate(*args, **kwargs)
        except BaseException as error:
            self._end("VALIDATION", self._recorder._status_after(error))
            if sys._getframe(1) is self.frame:
                self.fail(error)
            raise
        self._end("VALIDATION")
        return result

    def _save(self, path: object, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self.frame is None or _thread.saving:
            return save(*args, **kwargs)
        if path is None:
            path = args[0] if args else kwargs.get("filepath")
        step = self._recorder._step_or_latest(None)
        _thread.saving = True
        try:
            with self._recorder.checkpoint(step):
                result = save(*args, **kwargs)
        finally:
            _thread.saving = False
        self._recorder.emit("CHECKPOINT_SAVED", step, path=str(path))
        return result


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_fit(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "fit"
        and frame.f_globals.get("__name__", "").startswith("keras.")
        and hasattr(frame.f_locals.get("callbacks"), "callbacks")
    )


def _place(backend: str) -> tuple[int | None, int]:
    """This process's rank, if the back end knows of others, and the number of ranks."""
    if backend == "jax" and (ranks := sys.modules["jax"].process_count()) > 1:
        return sys.modules["jax"].process_index(), ranks
    if backend == "torch" and (rank := distributed_rank()) is not None:
        return rank, distributed_size() or 1
    return None, 1
