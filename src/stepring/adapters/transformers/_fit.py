"""Follows one training of a Hugging Face Trainer.

Its hooks mark optimizer steps and not batches, and none marks the start of a fetch, an evaluation
or a save. So most spans come from wrapping the Trainer's own methods.
"""

import os
import sys
from itertools import repeat
from typing import Any

from stepring.adapters._fit import Fit
from stepring.adapters._loaders import loader_rows
from stepring.adapters._writes import leaves_saving_to_others
from stepring.model import OK
from stepring.recording import Around, Flag, around, log_batch, size_of_batch

# Trainer has no exception hook, and is already in `train` when it first calls us. These are the
# calls in which it spends the rest of it. Before version 5.3, the loop is all one method.
_STAGES = ("_evaluate", "callback_handler.on_epoch_begin", "_run_epoch", "_finalize_training")
_OLDER_STAGES = (
    *("_evaluate", "callback_handler.call_event", "get_batch_samples", "training_step"),
    *("optimizer.step", "_maybe_log_save_evaluate", "_load_best_model"),
)


class TrainerFit(Fit):
    """Per-batch methods have microseconds in all."""

    def __init__(self) -> None:
        super().__init__()
        self._in_stage, self._in_loop, self._in_step = Flag(), Flag(), Flag()
        self._timed_next = around(next, self._next)
        self._next_epoch = self._next_step = self._next_fetch = 0
        self._exhausted = False
        self._source: object = None
        self._timed: object = None
        self._size: tuple[int, int] | None = None  # of the open batch, until it is logged

    def _hook(self, *parts: Any) -> None:
        trainer, loader, other_callbacks = parts
        self._trainer, self._state, patches = trainer, trainer.state, self.patches
        self._rows = loader_rows(loader)
        self._loss: Any = None  # of the optimizer step's batches so far
        # Counted here too, as the program's own BATCH spans would move the recorder's count.
        self._next_epoch, self._next_step = _position(trainer, loader)
        self.steps.resume(self._next_step)
        older = not hasattr(trainer, "_run_epoch")
        if not older:
            patches.wrap(trainer, "_run_epoch", self._run_epoch)
        patches.wrap(trainer, "_evaluate", self._in_loop)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "training_step", self._training_step)
        patches.wrap(trainer, "compute_loss", self._forward)
        patches.wrap(trainer, "accelerator.backward", self._backward)
        clip = "accelerator.clip_grad_norm_" if older else "_clip_grad_norm"
        patches.wrap(trainer, clip, self._clip)
        patches.wrap(trainer, "evaluate", self._evaluate)
        patches.wrap(trainer, "_save_checkpoint", self._save)
        for stage in _OLDER_STAGES if older else _STAGES:
            patches.wrap(trainer, stage, self._run_stage)
        for callback in other_callbacks:  # those after us have yet to begin
            patches.wrap(callback, "on_train_begin", self._run_stage)
        if self.steps.to_logger and trainer.args.process_index == 0:
            from stepring.adapters.transformers._loggers import feed_loggers

            feed_loggers(self, trainer, self.end_training)
        patches.warn_of_missing("transformers", "Transformers", "some of training is not recorded")
        self.steps.begin("TRAINING")

    # The ways in which a training ends.

    def end_training(self) -> None:
        self.steps.finish(OK)
        if self._in_loop or not self._in_stage:  # a search ends its trial from inside the loop
            self.close()

    def _run_stage(self) -> Around:
        if self._in_stage or not self.steps.recording:
            return
        _, error = yield self._in_stage
        if error is not None and self.steps.recorder is not None:
            self.steps.finish(self.steps.status_after(error))
            if self._will_retry(error):
                self.patches.undo()
                self.is_new = True
            else:
                self.close(error)
        elif not self.steps.recording:  # only now, as another callback's `on_train_end` may raise
            self.close()

    def _will_retry(self, error: BaseException) -> bool:
        """`auto_find_batch_size` begins again with smaller batches when memory runs out."""
        return bool(
            self._trainer.args.auto_find_batch_size
            and self._trainer._train_batch_size > 1
            and sys.modules["accelerate.utils.memory"].should_reduce_batch_size(error)
        )

    def close(self, error: BaseException | None = None) -> None:
        super().close(error)
        self._trainer = self._source = self._timed = self._loss = None

    # Spans around batches.

    def begin_epoch(self) -> None:
        self._exhausted = False
        self.steps.end_batch()
        self.steps.begin_epoch(self._next_epoch, earlier=OK)
        self._next_epoch += 1

    def _run_epoch(self) -> Around:
        """The epoch's evaluation comes after `on_epoch_end`, and belongs inside it."""
        _, error = yield self._in_loop
        if error is None:
            self.steps.end_batch()
            self.steps.end("EPOCH")

    def _evaluate(self) -> Around:
        self._end_finished_batch()
        if self.steps.begin("VALIDATION"):  # it calls itself for each data set
            _, error = yield None
            self.steps.end("VALIDATION", self.steps.status_after(error))

    def _save(self, *args: Any, **kwargs: Any) -> Around:
        def path() -> str:
            parent = trainer._get_output_dir(args[1] if args[1:] else kwargs.get("trial"))
            return os.path.join(parent, f"checkpoint-{self._state.global_step}")

        self._end_finished_batch()
        if not self.steps.recording:
            return
        trainer = self._trainer
        minor = not trainer.args.should_save and leaves_saving_to_others(trainer.accelerator)
        if self.steps.begin_checkpoint(minor=minor):
            _, error = yield None
            saved = path if trainer.args.process_index == 0 else None
            self.steps.end_checkpoint(self.steps.status_after(error), path=saved)

    def _end_finished_batch(self) -> None:
        """A callback ahead of ours may evaluate or save from its `on_step_end`."""
        if not self._in_step and self.steps.phase is None and "VALIDATION" not in self.steps:
            self.steps.end_batch()

    # The wait for input. All the batches of an optimizer step are fetched before the first runs.

    def _fetch(self, /, *args: Any, **kwargs: Any) -> object:
        """This call also counts tokens across ranks, which is no wait for input."""
        if not args:
            return None
        self._next_fetch = self._next_step
        if args[0] is not self._source:
            self._source, self._timed = args[0], map(self._timed_next, repeat(args[0]))
        return (self._timed, *args[1:]), kwargs

    def _next(self) -> Around:
        if not self._exhausted:  # a loader of unknown length is asked for each step that is left
            self.steps.begin_fetch(self._next_fetch, self._state.global_step)
            _, error = yield None
            if error is None:
                self.steps.end("DATA")
                self._next_fetch += 1
            else:
                self._exhausted = isinstance(error, StopIteration)
                self.steps.end_fetch(error)

    # A batch and its phases.

    def _training_step(self, /, *args: Any, **kwargs: Any) -> Flag:
        if not self._in_step:
            self.steps.end_batch()
            self.steps.begin_batch(self._next_step, self._state.global_step)
            self._next_step += 1
            self._size = size_of_batch(args[1] if args[1:] else kwargs.get("inputs"), self._rows)
        return self._in_step

    def _forward(self) -> Around:
        if self._in_step and "VALIDATION" not in self.steps and self.steps.begin("FORWARD"):
            _, error = yield None
            self.steps.end("FORWARD", OK if error is None else self.steps.status_after(error))

    def _backward(self, /, *args: Any, **kwargs: Any) -> Around:
        if self._in_step and self.steps.begin("BACKWARD"):
            size, self._size = self._size, None
            log_batch(self.steps, size, self._step_loss(args[0]) if args else None)
            _, error = yield None
            self.steps.end("BACKWARD", OK if error is None else self.steps.status_after(error))

    def _step_loss(self, share: Any) -> object:
        """At an optimizer step's last batch. A share may be weighted by tokens, so is no loss."""
        earlier, self._loss = self._loss, None
        total = share if earlier is None else earlier + share.detach()
        if self._trainer.accelerator.sync_gradients:
            return total
        self._loss = total.detach()
        return None

    def _clip(self) -> None:
        """Clipping comes before `on_pre_optimizer_step`."""
        if not self._in_step:
            self.begin_optimizer()

    def begin_optimizer(self) -> None:
        if self.steps.phase is None:
            self.steps.begin_phase("OPTIMIZER")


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
