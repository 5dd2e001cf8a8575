"""The callbacks that `report_to` gives a Trainer, as a `LoggerFeed` calls them.

They are called alone. `Trainer.log` would also print, and add to the history in each checkpoint.
A subclass's own `on_log` is passed over: it may wait for the other ranks, or steer the training.
"""

from collections.abc import Callable, Mapping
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

_HOME = "transformers.integrations."


def _to_mlflow(callback: Any, text: str, step: int) -> None:
    mlflow = callback._ml_flow
    text_to_mlflow(mlflow.MlflowClient(), mlflow.active_run().info.run_id, text)


_TEXT = {
    "TensorBoardCallback": lambda to, text, step: text_to_tensorboard(to.tb_writer, text, step),
    "WandbCallback": lambda to, text, _: text_to_wandb(to._wandb.run, text),
    "MLflowCallback": _to_mlflow,
}


def feed_loggers(fit: Fit, trainer: Any, end_training: Callable[[], None]) -> None:
    """Their `on_train_end` closes them, and comes before ours."""
    if (recorder := fit.steps.recorder) is None:
        return
    callbacks = [each for each in trainer.callback_handler.callbacks if _on_log(each)]
    loggers = [_logger(trainer, each) for each in callbacks]
    feed = fit.feed = fit.feed or LoggerFeed(recorder, loggers, lambda: trainer.state.global_step)

    def end() -> None:
        end_training()
        feed.end()

    for callback in callbacks:
        fit.patches.wrap(callback, "on_train_end", end)


def _on_log(callback: object) -> Any:
    """The integration's, or None if it is no logger."""
    kinds = [each for each in type(callback).__mro__ if each.__module__.startswith(_HOME)]
    return next((vars(each)["on_log"] for each in kinds if "on_log" in vars(each)), None)


def _logger(trainer: Any, callback: Any) -> Logger:
    def log(numbers: Mapping[str, float], step: int) -> None:
        handler = trainer.callback_handler
        parts = ("model", "processing_class", "optimizer", "lr_scheduler")
        given = {name: getattr(handler, name, None) for name in parts}
        on_log(callback, trainer.args, trainer.state, trainer.control, logs=numbers, **given)

    on_log = _on_log(callback)
    names = [kind.__name__ for kind in type(callback).__mro__]
    text = next((partial(_TEXT[name], callback) for name in names if name in _TEXT), None)
    return Logger(names[0], log, text)
