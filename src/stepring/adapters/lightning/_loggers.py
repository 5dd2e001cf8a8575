"""A Trainer's loggers, as a `LoggerFeed` calls them."""

from functools import partial
from typing import Any

from stepring.adapters._fit import Fit
from stepring.recording.loggers import (
    Logger,
    LoggerFeed,
    text_to_mlflow,
    text_to_tensorboard,
    text_to_wandb,
)

_TEXT = {
    "TensorBoardLogger": lambda to, text, step: text_to_tensorboard(to.experiment, text, step),
    "WandbLogger": lambda to, text, _: text_to_wandb(to.experiment, text),
    "MLFlowLogger": lambda to, text, _: text_to_mlflow(to.experiment, to.run_id, text),
}


def feed_loggers(fit: Fit, trainer: Any) -> None:
    """A fit that succeeds is closed before its loggers. One that fails is closed after them."""
    if (recorder := fit.steps.recorder) is not None:
        loggers = [_logger(each) for each in trainer.loggers]
        feed = fit.feed = fit.feed or LoggerFeed(recorder, loggers, partial(_step, trainer))
        # This comes after the callbacks, which may have a checkpoint to save first.
        fit.patches.wrap(trainer, "strategy.on_exception", feed.end)


def _step(trainer: Any) -> int:
    """What Lightning logs at. `global_step` runs ahead of it with several optimizers."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _logger(logger: Any) -> Logger:
    names = [kind.__name__ for kind in type(logger).__mro__]
    text = next((partial(_TEXT[name], logger) for name in names if name in _TEXT), None)
    return Logger(names[0], lambda numbers, step: logger.log_metrics(numbers, step=step), text)
