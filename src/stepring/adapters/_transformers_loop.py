"""Turns the calls of a Hugging Face Trainer's loop into nested spans.

Its hooks mark optimizer steps and not batches, and none marks the start of a fetch, an evaluation
or a save. So most spans come from wrapping the Trainer's own methods.
"""

import os
from collections.abc import Iterator
from typing import Any, Self

from stepring.adapters._patches import Method, Patches
from stepring.recording._recorder import Recorder
from stepring.recording._status import OK, SKIPPED
from stepring.recording._warn import warn_once

__all__ = ["Loop"]


class Loop:
    """The open spans of one training. Per-batch methods have microseconds in all."""

    def __init__(self, recorder: Recorder, trainer: Any, loader: Any, patches: Patches) -> None:
        self.recorder = recorder
        self.trainer = trainer
        self.recording = True
        self.in_epoch_call = False
        self._emit = recorder.emit
        self._state = trainer.state
        self._forward_span = recorder.span("FORWARD")
        self._backward_span = recorder.span("BACKWARD")
        self._input = _Input(recorder)
        self._in_epoch = self._in_batch = self._in_step = False
        self._in_optimizer = self._in_validation = False
        # Counted here too, as the program's own BATCH spans would move the recorder's count.
        self._next_epoch, self._next_step = _position(trainer, loader)
        recorder.step = self._next_step
        patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "training_step", self._training_step)
        patches.wrap(trainer, "compute_loss", self._forward)
        patches.wrap(trainer, "accelerator.backward", self._backward)
        patches.wrap(trainer, "_clip_grad_norm", self._clip)
        patches.wrap(trainer, "evaluate", self._evaluate)
        patches.wrap(trainer, "_save_checkpoint", self._save)
        self._emit("TRAINING_START")

    # Spans around batches.

    def end_training(self) -> None:
        self.unwind(OK)

    def unwind(self, status: int) -> None:
        """End all that is open. Nothing more is recorded."""
        if self.recording:
            self.recording = False
            self._end_epoch(status)
            self.recorder._record("TRAINING_END", status=status)

    def begin_epoch(self) -> None:
        self._end_epoch(OK)
        self._in_epoch = True
        self._input.exhausted = False
        self._emit("EPOCH_START", epoch=self._next_epoch)
        self._next_epoch += 1

    def _run_epoch(self, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        """The epoch's evaluation comes after `on_epoch_end`, and belongs inside it."""
        self.in_epoch_call = True
        result = run(*args, **kwargs)
        self.in_epoch_call = False
        self._end_epoch(OK)
        return result

    def _end_epoch(self, status: int) -> None:
        for name, is_open in (
            ("OPTIMIZER_END", self._in_optimizer),
            ("BATCH_END", self._in_batch),
            ("EPOCH_END", self._in_epoch),
        ):
            if is_open:
                self.recorder._record(name, status=status)
        self._in_optimizer = self._in_batch = self._in_epoch = False

    def _evaluate(self, evaluate: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_validation or not self.recording:  # it calls itself for each data set
            return evaluate(*args, **kwargs)
        self._end_finished_batch()
        self._in_validation = True
        try:
            with self.recorder.span("VALIDATION"):
                return evaluate(*args, **kwargs)
        finally:
            self._in_validation = False

    def _save(self, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self.recording:
            return save(*args, **kwargs)
        self._end_finished_batch()
        with self.recorder.checkpoint():
            result = save(*args, **kwargs)
        try:
            if self.trainer.args.process_index == 0:
                parent = self.trainer._get_output_dir(args[1] if args[1:] else kwargs.get("trial"))
                path = os.path.join(parent, f"checkpoint-{self._state.global_step}")
                self._emit("CHECKPOINT_SAVED", path=path)
        except Exception as error:
            warn_once("transformers", f"cannot tell where this Trainer saves: {error!r}")
        return result

    def _end_finished_batch(self) -> None:
        """A callback ahead of ours may evaluate or save from its `on_step_end`."""
        if not self._in_step and not self._in_optimizer:
            self.end_batch()

    # A batch and its phases.

    def _fetch(self, fetch: Method, /, *args: Any, **kwargs: Any) -> Any:
        """This call also counts tokens across ranks, which is no wait for input."""
        if not (self.recording and args):
            return fetch(*args, **kwargs)
        timed = self._input
        timed.source, timed.step = args[0], self._next_step
        timed.global_step = self._state.global_step
        return fetch(timed, *args[1:], **kwargs)

    def _training_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self.recording or self._in_step:
            return step(*args, **kwargs)
        if self._in_batch:
            self.end_batch()
        self._in_batch = self._in_step = True
        self._emit("BATCH_START", self._next_step, global_step=self._state.global_step)
        self._next_step += 1
        try:
            return step(*args, **kwargs)
        finally:
            self._in_step = False

    def _forward(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step or self._in_validation:
            return forward(*args, **kwargs)
        with self._forward_span:
            return forward(*args, **kwargs)

    def _backward(self, backward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_step:
            return backward(*args, **kwargs)
        with self._backward_span:
            return backward(*args, **kwargs)

    def _clip(self, clip: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Clipping comes before `on_pre_optimizer_step`."""
        if not self._in_step:
            self.begin_optimizer()
        return clip(*args, **kwargs)

    def begin_optimizer(self) -> None:
        if self._in_batch and not self._in_optimizer:
            self._in_optimizer = True
            self._emit("OPTIMIZER_START")

    def end_optimizer(self) -> None:
        if self._in_optimizer:
            self._in_optimizer = False
            self._emit("OPTIMIZER_END")

    def end_batch(self) -> None:
        if self._in_optimizer:
            self.end_optimizer()
        if self._in_batch:
            self._in_batch = False
            self._emit("BATCH_END")


class _Input:
    """Times each wait. All the batches of an optimizer step are fetched before the first runs."""

    def __init__(self, recorder: Recorder) -> None:
        self.source: Iterator[Any] = iter(())
        self.step = self.global_step = 0
        self.exhausted = False
        self._recorder = recorder
        self._emit = recorder.emit

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.exhausted:  # a loader of unknown length is asked again for each step that is left
            return next(self.source)
        self._emit("DATA_START", self.step, global_step=self.global_step)
        try:
            batch = next(self.source)
        except StopIteration:
            self.exhausted = True
            self._recorder._record("DATA_END", status=SKIPPED)
            raise
        except BaseException as error:
            self._recorder._record("DATA_END", status=self._recorder._status_after(error))
            raise
        self._emit("DATA_END")
        self.step += 1
        return batch


def _position(trainer: Any, loader: Any) -> tuple[int, int]:
    """The epoch and the batch that come next. A checkpoint counts only optimizer steps."""
    done, accumulation = trainer.state.global_step, trainer.args.gradient_accumulation_steps
    try:
        length = max(len(loader), 1)
    except TypeError:
        return 0, done * accumulation
    # An epoch's last optimizer step may have fewer batches than the others.
    epochs, rest = divmod(done, -(-length // accumulation))
    return epochs, epochs * length + rest * accumulation
