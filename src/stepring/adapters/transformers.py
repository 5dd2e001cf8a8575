"""Records the training of a Hugging Face `Trainer`."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters._patches import Method, Patches
from stepring.adapters._transformers_loop import Loop
from stepring.recording._attachment import Attachment
from stepring.recording._options import GivenOptions
from stepring.recording._recorder import Recorder
from stepring.recording._status import ABORTED
from stepring.recording._warn import warn_once

__all__ = ["StepringCallback"]

if TYPE_CHECKING:
    TrainerCallback = Any
else:
    try:
        from transformers.trainer_callback import TrainerCallback
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "StepringCallback needs the `transformers` extra: pip install transformers accelerate",
            name=error.name,
        ) from error

# Trainer has no exception hook, and is already in `train` when it first calls us. These are the
# calls in which it spends the rest of it.
_STAGES = ("_evaluate", "callback_handler.on_epoch_begin", "_run_epoch", "_finalize_training")


class StepringCallback(TrainerCallback):  # type: ignore[misc]
    """Records each `Trainer.train`. The options are those of `stepring.start()`."""

    def __init__(self, **options: Unpack[GivenOptions]) -> None:
        self._attachment = Attachment(options)
        self._patches = Patches()
        self._loop: Loop | None = None
        self._kept_for_retry: Recorder | None = None
        self._in_stage = False

    @property
    def path(self) -> str | None:
        """The run directory of the latest training, or None before there is one."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        idle = {"_patches": Patches(), "_loop": None, "_kept_for_retry": None, "_in_stage": False}
        return vars(self) | idle

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._unhook(ABORTED)  # from a training whose end was not seen
        recorder, self._kept_for_retry = self._kept_for_retry, None
        try:
            trainer = _calling_trainer(state)
            recorder = recorder or self._attachment.open(
                rank=args.process_index,
                ranks=args.world_size,
            )
            if recorder is None or any(map(_is_recording, trainer.callback_handler.callbacks)):
                self._attachment.close()
            else:
                self._hook(recorder, trainer, kwargs.get("train_dataloader"))
        except Exception as error:
            warn_once("transformers", f"cannot record this Trainer, which goes on: {error!r}")
            self._let_go()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is None:
            return
        pruned = self._loop.in_epoch_call  # a search ends its trial from inside the loop
        self._loop.end_training()
        if pruned or not self._in_stage:
            self._let_go()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is not None:
            self._loop.begin_epoch()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is not None:
            self._loop.begin_optimizer()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is not None:
            self._loop.end_optimizer()

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._loop is not None:
            self._loop.end_batch()

    on_step_end = on_substep_end

    def _hook(self, recorder: Recorder, trainer: Any, loader: Any) -> None:
        patches = self._patches = Patches()
        self._loop = Loop(recorder, trainer, loader, patches)
        for stage in _STAGES:
            patches.wrap(trainer, stage, self._run_stage)
        for callback in trainer.callback_handler.callbacks:  # those after us have yet to begin
            if not isinstance(callback, StepringCallback):
                patches.wrap(callback, "on_train_begin", self._run_stage)
        patches.warn_of_missing("transformers", "Transformers", "some of training is not recorded")

    def _run_stage(self, stage: Method, /, *args: Any, **kwargs: Any) -> Any:
        loop = self._loop
        if loop is None or self._in_stage:
            return stage(*args, **kwargs)
        self._in_stage = True
        try:
            result = stage(*args, **kwargs)
        except BaseException as error:
            if self._loop is loop:
                self._fail(loop, error)
            raise
        finally:
            self._in_stage = False
        if not loop.recording:  # only now, as another callback's `on_train_end` may raise
            self._let_go()
        return result

    def _fail(self, loop: Loop, error: BaseException) -> None:
        self._unhook(loop.recorder._status_after(error))
        if _will_retry(loop.trainer, error):
            self._kept_for_retry = loop.recorder
        else:
            self._attachment.close(error)

    def _unhook(self, status: int) -> None:
        loop, self._loop = self._loop, None
        self._patches.undo()
        if loop is not None:
            loop.unwind(status)

    def _let_go(self) -> None:
        self._unhook(ABORTED)
        self._attachment.close()


def _calling_trainer(state: object) -> Any:
    """Hooks are given the Trainer's parts, but never the Trainer."""
    kind = sys.modules["transformers.trainer"].Trainer
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            caller = frame.f_locals.get("self")
            if isinstance(caller, kind) and caller.state is state:
                return caller
        frame = frame.f_back
    raise LookupError("on_train_begin was not called by a transformers.Trainer")


def _is_recording(callback: object) -> bool:
    return isinstance(callback, StepringCallback) and callback._loop is not None


def _will_retry(trainer: Any, error: BaseException) -> bool:
    """`auto_find_batch_size` begins again, with smaller batches, after running out of memory."""
    try:
        return bool(
            trainer.args.auto_find_batch_size
            and trainer._train_batch_size > 1
            and sys.modules["accelerate.utils.memory"].should_reduce_batch_size(error)
        )
    except Exception:
        return False
