"""Records a Lightning fit. One callback serves both `lightning` and `pytorch_lightning`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters._lightning_checkpoints import Checkpoints
from stepring.adapters._lightning_loop import Loop
from stepring.adapters._patches import Method, Patches
from stepring.recording._attachment import Attachment, export_token
from stepring.recording._options import GivenOptions
from stepring.recording._recorder import Recorder
from stepring.recording._status import ABORTED
from stepring.recording._warn import warn_once

__all__ = ["StepringCallback"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

if TYPE_CHECKING:
    _Callback = Any  # so that either package's Trainer takes it
else:

    class _Callback:
        """Holds the place of Lightning's class, which `_adopt_bases` adds."""


class StepringCallback(_Callback):  # type: ignore[misc]
    """Records each `Trainer.fit`. The options are those of `stepring.start()`."""

    _automatic = False  # the entry point's, which yields to one that the program gives

    def __init__(self, **options: Unpack[GivenOptions]) -> None:
        _adopt_bases(required=True)
        self._attachment = Attachment(options)
        self._fit: _Fit | None = None
        self._loop: Loop | None = None

    @property
    def path(self) -> str | None:
        """The run directory of the latest fit, or None before there is one."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        # Lightning lends a callback the model's `log` methods, which would bring the model along.
        state = {key: value for key, value in vars(self).items() if key not in ("log", "log_dict")}
        return state | {"_fit": None, "_loop": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        _adopt_bases(required=True)
        self.__dict__.update(state)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit" or (self._automatic and any(map(_is_explicit, trainer.callbacks))):
            return
        self._let_go()  # of a fit that ended with neither a teardown nor an exception hook
        try:
            recorder = self._attachment.open(
                rank=trainer.global_rank,
                ranks=trainer.world_size,
                nodes=trainer.num_nodes,
                started_ranks=bool(getattr(trainer.strategy.launcher, "procs", None)),
            )
            if recorder is None or any(map(_is_recording, trainer.callbacks)):
                self._attachment.close()
                return
            self._fit = _Fit(self, recorder, trainer)
            self._loop = self._fit.hook()
        except Exception as error:
            warn_once("lightning", f"cannot record this Lightning fit, which goes on: {error!r}")
            self._let_go()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._let_go()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit is not None:
            self._fit.fail(exception)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.begin("SANITY_CHECK")

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end("SANITY_CHECK")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.begin_training()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end("TRAINING")

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.begin_epoch()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end("EPOCH")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.begin_validation()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end("VALIDATION")

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._loop is not None:
            self._loop.begin_batch()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._loop is not None:
            self._loop.end_batch()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._loop is not None:
            self._loop.begin_backward()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._loop is not None:
            self._loop.end_backward()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._loop is not None:
            self._loop.begin_optimizer()

    def _let_go(self) -> None:
        fit, self._fit, self._loop = self._fit, None, None
        self._attachment.close(None if fit is None else fit.unhook())


class _Fit:
    """The hooks on one Trainer, from set-up to the fit's true end."""

    def __init__(self, callback: StepringCallback, recorder: Recorder, trainer: Any) -> None:
        self._callback = callback
        self._recorder = recorder
        self._trainer = trainer
        self._patches = Patches()
        self._loop: Loop | None = None
        self._checkpoints: Checkpoints | None = None
        self._error: BaseException | None = None
        self._awaits_teardown = False

    def hook(self) -> Loop:
        trainer, patches = self._trainer, self._patches
        self._loop = Loop(self._recorder, trainer, self._callback, patches)
        self._checkpoints = Checkpoints(self._recorder, trainer, patches)
        if hasattr(trainer.strategy.launcher, "_wrapping_function"):
            # In a spawned worker Lightning handles no exception: it calls the launcher's hooks.
            patches.wrap(trainer, "_run_stage", self._run_in_worker)
        else:
            self._awaits_teardown = patches.wrap(trainer, "_teardown", self._tear_down)
        patches.warn_of_missing("lightning", "Lightning", "some of each step is not recorded")
        return self._loop

    def unhook(self) -> BaseException | None:
        """Returns the exception that ended the fit."""
        self._patches.undo()
        if self._loop is not None:
            self._loop.unwind(ABORTED)
        if self._checkpoints is not None:
            self._checkpoints.recording = False
        error, self._error = self._error, None
        return error

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._callback._loop = None
        if type(error).__name__ == "SIGTERMException":  # a SystemExit with code 0
            self._recorder._mark_stopped()
        status = self._recorder._status_after(error)
        if self._loop is not None:
            self._loop.unwind(status)
        if not self._awaits_teardown:
            self._callback._let_go()

    def _run_in_worker(self, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except BaseException as error:
            self.fail(error)
            raise

    def _tear_down(self, tear_down: Method, /, *args: Any, **kwargs: Any) -> Any:
        """After `on_exception`, a last checkpoint is saved and background writes finish."""
        try:
            return tear_down(*args, **kwargs)
        finally:
            if self._error is not None:
                self._callback._let_go()


def _is_explicit(callback: object) -> bool:
    return isinstance(callback, StepringCallback) and not callback._automatic


def _is_recording(callback: object) -> bool:
    return isinstance(callback, StepringCallback) and callback._fit is not None


def _adopt_bases(*, required: bool) -> None:
    """Derive from the `Callback` of each package in use. Importing a spare one takes seconds."""
    if required and not any(name in sys.modules for name in _PACKAGES):
        installed = [name for name in _PACKAGES if find_spec(name.partition(".")[0])]
        if not installed:
            raise ModuleNotFoundError(
                "StepringCallback needs the `lightning` extra: pip install lightning"
            )
        import_module(installed[0])
    for name in _PACKAGES:
        base = getattr(sys.modules.get(name), "Callback", None)
        if base is not None and base not in StepringCallback.__mro__:
            StepringCallback.__bases__ += (base,)


_adopt_bases(required=False)
# A callback from `configure_callbacks` is made only after the other ranks have been started.
export_token()
