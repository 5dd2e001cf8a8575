"""Records a Lightning fit. One callback serves both `lightning` and `pytorch_lightning`."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters._fit import gpu_index
from stepring.adapters.lightning._fit import LightningFit
from stepring.config import GivenOptions
from stepring.recording import Attachment, export_token, guarded, guarded_and_retried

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
        self._fit = LightningFit()

    @property
    def path(self) -> str | None:
        """The run directory of the latest fit, or None before there is one."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        # Lightning lends a callback the model's `log` methods, which would bring the model along.
        return {key: vars(self)[key] for key in vars(self).keys() - {"log", "log_dict", "_fit"}}

    def __setstate__(self, state: dict[str, object]) -> None:
        _adopt_bases(required=True)
        self.__dict__.update(state, _fit=LightningFit())

    @guarded_and_retried
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        others = [
            each
            for each in trainer.callbacks
            if isinstance(each, StepringCallback) and each is not self
        ]
        if stage != "fit" or (self._automatic and not all(each._automatic for each in others)):
            return
        fit = self._fit = self._fit.renewed()
        if fit.steps.open(
            self._attachment,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            nodes=trainer.num_nodes,
            started_ranks=bool(getattr(trainer.strategy.launcher, "procs", None)),
            device=gpu_index(trainer.strategy.root_device),
        ) and not any(each._fit.steps.recording for each in others):
            fit.set_up(self, trainer)
        else:
            fit.close()

    @guarded_and_retried
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._fit.close()

    @guarded_and_retried
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._fit.fail(exception)

    @guarded
    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.steps.begin("SANITY_CHECK")

    @guarded
    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end("SANITY_CHECK")

    @guarded_and_retried
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.begin_training()

    @guarded_and_retried
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end("TRAINING")

    @guarded
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.steps.begin_epoch(trainer.current_epoch)

    @guarded
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end("EPOCH")

    @guarded
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._fit.steps.begin("VALIDATION")

    @guarded
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end("VALIDATION")

    @guarded
    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.begin_batch()

    @guarded
    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.end_batch(trainer, outputs, batch)
        if self._fit.feed is not None:
            self._fit.feed.after_batch()

    @guarded
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._fit.begin_backward()

    @guarded
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._fit.end_backward()

    @guarded
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._fit.begin_step()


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
