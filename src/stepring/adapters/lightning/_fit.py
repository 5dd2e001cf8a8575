"""Follows one Lightning fit, from set-up to its true end, through the methods that have no hook."""

from concurrent.futures import Future
from time import monotonic_ns
from types import SimpleNamespace
from typing import Any

from stepring.adapters._fit import Fit
from stepring.adapters._loaders import loader_rows
from stepring.adapters._writes import Writes
from stepring.model import SKIPPED
from stepring.recording import Around, Flag, LightningBase


class LightningFit(Fit, LightningBase):
    def __init__(self) -> None:
        super().__init__()
        self._rows, self._starting_loader = 0, Flag()
        self._batches = SimpleNamespace(processed=None)
        self._writes = Writes()
        self._handed_over: Future[None] | None = None
        self._error: BaseException | None = None
        self._awaits_teardown = False

    def _hook(self, *parts: Any) -> None:
        self._callback, self._trainer = _, trainer = parts
        self._module, patches = trainer.lightning_module, self.patches
        try:
            # On resume, `ready` is ahead if saved in mid-batch, and `completed` behind if after.
            batches = trainer.fit_loop.epoch_loop.batch_progress.total
            self.steps.resume(batches.processed)
            self._batches = batches
        except AttributeError:
            patches.missing.append("fit_loop.epoch_loop.batch_progress")
        patches.wrap(trainer, "strategy.training_step", self._training_step)
        patches.wrap(trainer, "strategy.optimizer_step", self._optimizer_step)
        patches.wrap(trainer, "fit_loop.epoch_loop.val_loop.run", self._validate)
        patches.wrap(trainer, "fit_loop.epoch_loop.on_run_start", self._start_loader, tries=2)
        if patches.wrap(trainer, "fit_loop.epoch_loop._on_after_fetch", self._after_fetch):
            patches.wrap(trainer, "fit_loop.epoch_loop._on_before_fetch", self._before_fetch)
        patches.wrap(trainer, "save_checkpoint", self._save)  # its hook fires before the write
        if (plugin := _background_plugin(trainer.strategy.checkpoint_io)) is not None:
            patches.wrap(plugin, "save_checkpoint", self._hand_over)
            patches.wrap(plugin, "checkpoint_io.save_checkpoint", self._write)
        if hasattr(trainer.strategy.launcher, "_wrapping_function"):
            # In a spawned worker Lightning handles no exception: it calls the launcher's hooks.
            patches.watch(trainer, "_run_stage", self.fail)
        else:
            self._awaits_teardown = patches.wrap(trainer, "_teardown", self._tear_down)
        if self.steps.to_logger and trainer.is_global_zero:
            from stepring.adapters.lightning._loggers import feed_loggers

            feed_loggers(self, trainer)
        patches.warn_of_missing("lightning", "Lightning", "some of each step is not recorded")

    # The ways in which a fit ends.

    def fail(self, error: BaseException) -> None:
        self._error = error
        if type(error).__name__ == "SIGTERMException":  # a SystemExit with code 0
            self.steps.mark_stopped()
        self.steps.finish(self.steps.status_after(error))
        if not self._awaits_teardown:
            self.close()

    def _tear_down(self) -> Around:
        """After `on_exception`, a last checkpoint is saved and background writes finish."""
        yield None
        if self._error is not None:
            self.close()

    def close(self, error: BaseException | None = None) -> None:
        self._timing_input = self._awaits_teardown = False
        super().close(self._error)
        self._error = self._trainer = self._module = self._callback = None

    # Spans around batches.

    def begin_training(self) -> None:
        if self._batches.processed is not None:
            self.steps.resume(self._batches.processed)
        self.steps.begin("TRAINING")
        loader = self._trainer.train_dataloader if self.steps.recording else None
        self._rows = None if isinstance(loader, dict | list | tuple) else loader_rows(loader)

    def end(self, name: str) -> None:
        if name in self.steps:
            self.steps.end("BATCH", SKIPPED)  # on_train_batch_start returned -1
            self.steps.end(name)

    def _is_ours(self) -> bool:
        """The Tuner runs the same loop for its trials, with the callbacks taken away."""
        return self.steps.recording and any(
            each is self._callback for each in self._trainer.callbacks
        )

    def _validate(self) -> Around:
        """The loader's workers start before `on_validation_start`."""
        if self._is_ours() and not self._trainer.sanity_checking:
            self.steps.begin("VALIDATION")
            _, error = yield None
            if error is None:
                self.end("VALIDATION")

    # The wait for input.

    def _start_loader(self, *args: Any, **kwargs: Any) -> Around:
        self._timing_input = self._is_ours()
        if self._timing_input:
            self.steps.begin_epoch(self._trainer.current_epoch)  # a resume in mid-epoch has no hook
            began = monotonic_ns()
            yield self._starting_loader
            # Ranks wait for each other before they fetch, so a span opened here would cover that.
            self._loader_start_ns = monotonic_ns() - began
            self._prefetched = bool(args and getattr(args[0], "batches", None))

    # Checkpoints.

    def _save(self, *args: Any, **kwargs: Any) -> Around:
        if self.steps.begin_checkpoint():
            self._handed_over, is_writer = None, self._trainer.is_global_zero
            _, error = yield None
            path, writing = args[0] if args else kwargs.get("filepath"), self._handed_over
            # The other ranks cannot tell whether a write is still under way.
            saved = (lambda: path) if is_writer or writing is not None else None
            self.steps.end_checkpoint(
                self.steps.status_after(error), background=writing, path=saved
            )

    def _hand_over(self, *args: Any, **kwargs: Any) -> None:
        self._handed_over = self._writes.expect(_destination(args, kwargs))

    def _write(self, *args: Any, **kwargs: Any) -> Around:
        return self._writes.follow(_destination(args, kwargs))


def _destination(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return str(args[1] if len(args) > 1 else kwargs.get("path"))


def _background_plugin(plugin: object) -> object | None:
    """The `AsyncCheckpointIO`, of either package, in a chain of wrapping plug-ins."""
    while plugin is not None:
        if any(base.__name__ == "AsyncCheckpointIO" for base in type(plugin).__mro__):
            return plugin
        plugin = getattr(plugin, "checkpoint_io", None)
    return None
