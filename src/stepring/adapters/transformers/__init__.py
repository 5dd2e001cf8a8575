"""Records the training of a Hugging Face `Trainer`."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters._fit import gpu_index
from stepring.adapters.transformers._fit import TrainerFit
from stepring.config import GivenOptions
from stepring.recording import Attachment, guarded, guarded_and_retried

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


class StepringCallback(TrainerCallback):  # type: ignore[misc]
    """Records each `Trainer.train`. The options are those of `stepring.start()`."""

    def __init__(self, **options: Unpack[GivenOptions]) -> None:
        self._attachment = Attachment(options)
        self._fit = TrainerFit()

    @property
    def path(self) -> str | None:
        """The run directory of the latest training, or None before there is one."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_fit": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _fit=TrainerFit())

    @guarded_and_retried
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        fit = self._fit = self._fit.renewed()
        trainer = _calling_trainer(state)
        callbacks = trainer.callback_handler.callbacks
        ours = [each for each in callbacks if isinstance(each, StepringCallback)]
        if fit.steps.open(
            self._attachment,
            rank=args.process_index,
            ranks=args.world_size,
            device=gpu_index(args.device) if args.n_gpu == 1 else None,  # else it uses them all
        ) and not any(each._fit.steps.recording for each in ours if each is not self):
            others = [each for each in callbacks if not isinstance(each, StepringCallback)]
            fit.set_up(trainer, kwargs.get("train_dataloader"), others)
        else:
            fit.close()

    @guarded_and_retried
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.end_training()

    @guarded
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.begin_epoch()

    @guarded
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.begin_optimizer()

    @guarded
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.steps.end_phase()

    @guarded
    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._fit.steps.end_batch()
        if self._fit.feed is not None:
            self._fit.feed.after_batch()

    on_step_end = on_substep_end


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
