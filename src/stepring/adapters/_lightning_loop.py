"""Turns the moments of Lightning's fit loop, which do not come in pairs, into nested spans."""

import sys
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

from stepring.adapters._patches import Method, Patches
from stepring.recording._recorder import Recorder
from stepring.recording._status import ABORTED, FAILED, OK, SKIPPED

__all__ = ["Loop"]


class Loop:
    """The open spans of one fit. Per-batch methods emit directly: they have microseconds in all."""

    def __init__(self, recorder: Recorder, trainer: Any, callback: object, patches: Patches):
        self._recorder = recorder
        self._emit = recorder.emit
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._callback = callback
        self._outer: list[str] = []  # the open spans that are not part of a batch
        self._in_batch = False
        self._phase: str | None = None  # the END of the open span within the batch
        self._manual_since = 0  # in a manual training_step, when the last phase ended
        self._timing_input = False
        self._fetching = False
        self._prefetched = False
        self._loader_start_ns = 0
        self._global_step: int | None = None  # from a fetch to its batch: it is slow to read
        self._handling: BaseException | None = None
        self._batches: Any = SimpleNamespace(processed=None)
        try:
            # On resume, `ready` is ahead if saved in mid-batch, and `completed` behind if after.
            batches = trainer.fit_loop.epoch_loop.batch_progress.total
            recorder.step = batches.processed
            self._batches = batches
        except AttributeError:
            patches.missing.append("fit_loop.epoch_loop.batch_progress")
        patches.wrap(trainer, "strategy.training_step", self._training_step)
        patches.wrap(trainer, "strategy.optimizer_step", self._optimizer_step)
        patches.wrap(trainer, "fit_loop.epoch_loop.val_loop.run", self._validate)
        patches.wrap(trainer, "fit_loop.epoch_loop.on_run_start", self._start_loader)
        if patches.wrap(trainer, "fit_loop.epoch_loop._on_after_fetch", self._after_fetch):
            patches.wrap(trainer, "fit_loop.epoch_loop._on_before_fetch", self._before_fetch)

    # Spans around batches.

    def begin(self, name: str, **attributes: object) -> None:
        if name not in self._outer:
            self._outer.append(name)
            self._recorder._record(f"{name}_START", None, attributes)

    def end(self, name: str) -> None:
        if name in self._outer:
            self._unwind_batch(SKIPPED)  # on_train_batch_start returned -1
            while (inner := self._outer.pop()) != name:
                self._recorder._record(f"{inner}_END", status=ABORTED)
            self._emit(f"{name}_END")

    def unwind(self, status: int) -> None:
        """End all that is open. Nothing more is recorded."""
        self._unwind_batch(status)
        while self._outer:
            self._recorder._record(f"{self._outer.pop()}_END", status=status)
        self._timing_input = False
        self._callback = None

    def begin_training(self) -> None:
        if self._batches.processed is not None:
            self._recorder.step = self._batches.processed
        self.begin("TRAINING")

    def begin_epoch(self) -> None:
        self.begin("EPOCH", epoch=self._trainer.current_epoch)

    def begin_validation(self) -> None:
        if not self._trainer.sanity_checking:
            self.begin("VALIDATION")

    def _is_ours(self) -> bool:
        """The Tuner runs the same loop for its trials, with the callbacks taken away."""
        return any(each is self._callback for each in self._trainer.callbacks)

    def _validate(self, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        """The loader's workers start before `on_validation_start`."""
        if not self._is_ours():
            return run(*args, **kwargs)
        self.begin_validation()
        result = run(*args, **kwargs)
        self.end("VALIDATION")
        return result

    # The wait for input.

    def _start_loader(self, start: Method, /, *args: Any, **kwargs: Any) -> Any:
        self._timing_input = False
        if not self._is_ours():
            return start(*args, **kwargs)
        self.begin_epoch()  # a resume in mid-epoch skips the hook
        began = monotonic_ns()
        result = start(*args, **kwargs)
        # Ranks wait for each other before they fetch, so a span opened here would cover that too.
        self._loader_start_ns = monotonic_ns() - began
        self._prefetched = bool(args and getattr(args[0], "batches", None))
        self._timing_input = True
        return result

    def _before_fetch(self, original: Method, /) -> None:
        original()
        if not self._timing_input:
            return
        self._fetching = True
        self._handling = sys.exception()
        step, global_step = self._batches.processed, self._trainer.global_step
        if not self._in_batch:
            self._global_step = global_step
        if self._loader_start_ns:
            since_ns, self._loader_start_ns = monotonic_ns() - self._loader_start_ns, 0
            self._recorder._record("DATA_START", step, {"global_step": global_step}, OK, since_ns)
        else:
            self._emit("DATA_START", step, global_step=global_step)

    def _after_fetch(self, original: Method, /) -> None:
        """Lightning calls this in a `finally`, so a loader's exception is the one in flight."""
        if self._fetching:
            self._fetching = False
            error = sys.exception()
            if error is None or error is self._handling:
                self._emit("DATA_END")
            elif isinstance(error, StopIteration):
                # A loader of unknown length is read one ahead, so a batch follows even this wait.
                self._recorder._record("DATA_END", status=OK if self._prefetched else SKIPPED)
            else:
                self._recorder._record("DATA_END", status=self._recorder._status_after(error))
        original()

    # A batch and its phases.

    def begin_batch(self) -> None:
        if self._in_batch:
            self._unwind_batch(SKIPPED)
        self._in_batch = True
        global_step, self._global_step = self._global_step, None
        if global_step is None:
            global_step = self._trainer.global_step
        self._emit("BATCH_START", self._batches.processed, global_step=global_step)

    def end_batch(self) -> None:
        if self._phase is not None:
            self._leave_phase()
        if self._in_batch:  # a loader that yields None gives an end with no start
            self._in_batch = False
            self._emit("BATCH_END")

    def begin_backward(self) -> None:
        if not self._in_batch:
            return
        if self._phase is not None:
            self._leave_phase()
        elif self._manual_since:
            # In hindsight: only now is it known to be a forward pass, and an open one would cut
            # across any span that the program has around its `manual_backward`.
            self._recorder._record("FORWARD_START", since_ns=self._manual_since)
            self._emit("FORWARD_END")
        self._phase = "BACKWARD_END"
        self._emit("BACKWARD_START")

    def end_backward(self) -> None:
        if self._phase == "BACKWARD_END":
            self._phase = None
            self._emit("BACKWARD_END")
            if self._manual_since:
                self._manual_since = monotonic_ns()

    def begin_optimizer(self) -> None:
        if self._in_batch:
            if self._phase is not None:
                self._leave_phase()
            self._phase = "OPTIMIZER_END"
            self._emit("OPTIMIZER_START")

    def _training_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self._in_batch:
            return step(*args, **kwargs)
        if self._phase is not None:  # L-BFGS runs the step again from inside the optimizer
            self._leave_phase()
        if self._module.automatic_optimization:
            self._phase = "FORWARD_END"
            self._emit("FORWARD_START")
        else:
            self._manual_since = monotonic_ns()
        result = step(*args, **kwargs)
        if self._phase is not None:
            self._leave_phase()
        self._manual_since = 0
        return result

    def _optimizer_step(self, step: Method, /, *args: Any, **kwargs: Any) -> Any:
        """This call holds the forward and backward passes too, so only its end is of use."""
        result = step(*args, **kwargs)
        if self._phase is not None:
            self._leave_phase()
        return result

    def _leave_phase(self) -> None:
        phase, self._phase = self._phase, None
        if phase == "BACKWARD_END":  # its own hook never came: it raised, and the program went on
            self._recorder._record(phase, status=FAILED)
        elif phase is not None:
            self._emit(phase)
        if self._manual_since:
            self._manual_since = monotonic_ns()

    def _unwind_batch(self, status: int) -> None:
        if self._phase is not None:
            self._recorder._record(self._phase, status=status)
        if self._in_batch:
            self._recorder._record("BATCH_END", status=status)
        self._phase, self._in_batch, self._manual_since = None, False, 0
