"""Follows one call of Keras's `fit` to its end, which no hook marks if it is an exception."""

import sys
import threading
from collections.abc import Iterator
from functools import partial
from types import FrameType
from typing import Any

from stepring._warn import warn_once
from stepring.adapters._fit import Fit
from stepring.adapters.keras._batches import Batches, batches_for
from stepring.config import distributed_rank, distributed_size
from stepring.recording import Around, Attachment

# What else `fit` calls on the model. The error of a batch that was only queued comes out of these.
_BETWEEN_BATCHES = ("reset_metrics", "_get_metrics_result_or_logs", "state_sync", "jax_state_sync")


def record_fit(callback: object, attachment: Attachment) -> None:
    """Record the fit that is calling `callback.on_train_begin`."""
    earlier = _thread.fit
    if not earlier.is_new and earlier.frame is not None:
        if any(frame is earlier.frame for frame in _stack()):
            # A second callback of ours, or a fit inside a callback, whose batches are no steps.
            if attachment is not earlier.attachment:
                attachment.open()
                attachment.close()
            return
        earlier.steps.mark_stopped(if_alone=True)  # Ctrl-C can leave it from Keras's own lines
    fit = _thread.fit = earlier.renewed()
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
    if fit.steps.open(attachment, rank=rank, ranks=ranks):
        fit.attachment, fit.frame = attachment, frame
        fit.set_up(callback, backend)


class _KerasFit(Fit):
    """The hooks on one model and its list of callbacks, and the spans around the batches."""

    attachment: Attachment | None = None
    frame: FrameType | None = None  # None once the fit is over
    _batches: Batches | None = None

    def _hook(self, *parts: Any) -> None:
        callback, backend = parts
        assert self.frame is not None
        # Keras hands a callback neither the list that it is in nor the source of the batches.
        names, patches = self.frame.f_locals, self.patches
        model, callbacks = names["self"], names["callbacks"]
        self._batches = batches_for(backend)(self, model, names.get("epoch_iterator"), self._fail)
        self._batches.hook(callbacks)
        patches.wrap(callbacks, "on_epoch_begin", self._begin_epoch, tries=2)
        patches.wrap(callbacks, "on_epoch_end", self._end_epoch)
        patches.wrap(callbacks, "on_train_end", self._end_training)
        patches.wrap(model, "evaluate", self._validate)
        patches.wrap(model, "save", partial(self._save, None))
        patches.wrap(model, "save_weights", partial(self._save, None))
        for name in _BETWEEN_BATCHES:
            if hasattr(model, name):
                patches.watch(model, name, self._fail_if_uncaught)
        for other in callbacks.callbacks:
            if other is not callback:
                patches.watch(other, "on_train_begin", self._fail)
            if isinstance(other, sys.modules["keras"].callbacks.BackupAndRestore):
                # It copies the previous backup and writes a second file, besides the weights.
                patches.wrap(other, "_save_model", partial(self._save, other.backup_dir))
        patches.warn_of_missing("keras", "Keras", "some of each step is not recorded")
        self.steps.begin("TRAINING")

    # The ways in which a fit ends.

    def close(self, error: BaseException | None = None) -> None:
        super().close(error)
        self.frame = self._batches = None

    def _fail(self, error: BaseException) -> None:
        self.steps.finish(self.steps.status_after(error))
        self.close(error)

    def _fail_if_uncaught(self, error: BaseException) -> None:
        """For a method that callbacks call too, and whose exception they may catch."""
        if sys._getframe(1) is self.frame:
            self._fail(error)

    def _end_training(self) -> Around:
        _, error = yield None
        self.steps.finish(self.steps.status_after(error))
        self.close(error)

    # Spans around batches.

    def _begin_epoch(self, epoch: int, /, *args: object, **kwargs: object) -> Around:
        if self._batches is not None:
            # Not sooner: `BackupAndRestore` may come after us, and it chooses the first epoch.
            self._batches.begin_epoch(epoch)
            self.steps.begin_epoch(epoch)
            _, error = yield None
            if error is not None:
                self._fail(error)

    def _end_epoch(self) -> Around:
        _, error = yield None
        self.steps.end("EPOCH") if error is None else self._fail(error)

    def _validate(self) -> Around:
        if _thread.fit is self and self.steps.begin("VALIDATION"):
            _, error = yield None
            self.steps.end("VALIDATION", self.steps.status_after(error))
            if error is not None and sys._getframe(1) is self.frame:
                self._fail(error)

    def _save(self, path: object, /, *args: Any, **kwargs: Any) -> Around:
        if self.steps.begin_checkpoint():
            _, error = yield None
            path = path or (args[0] if args else kwargs.get("filepath"))
            saved = None if error else lambda: path
            self.steps.end_checkpoint(self.steps.status_after(error), path=saved)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.fit = _KerasFit()


_thread = _ThisThread()


def _stack() -> Iterator[FrameType]:
    # Not the caller: the barrier takes a function that holds its caller for a signal handler.
    frame: FrameType | None = sys._getframe(2)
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
