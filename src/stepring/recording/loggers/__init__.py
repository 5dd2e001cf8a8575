"""Sends a run's figures and verdict to a framework's loggers. Only `to_logger` loads it."""

from stepring.recording.loggers._feed import (
    Logger,
    LoggerFeed,
    text_to_mlflow,
    text_to_tensorboard,
    text_to_wandb,
)

__all__ = ["Logger", "LoggerFeed", "text_to_mlflow", "text_to_tensorboard", "text_to_wandb"]
