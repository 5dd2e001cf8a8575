"""The SDK's ways to a framework's callback."""

from typing import TYPE_CHECKING, Self

from stepring.hyperpod._config import Config
from stepring.hyperpod._setup import HyperPodAttachment, Setup, resolve

if TYPE_CHECKING:
    from stepring.adapters import keras, lightning


class EventProcessor:
    """Carries a configuration to an adapter, whose callback opens the recorder for each fit."""

    def __init__(self, config: Config | None = None) -> None:
        self._setup = resolve(config)

    @classmethod
    def create(cls, config: Config | None = None) -> Self:
        """A bad configuration raises ValueError."""
        return cls(config)


class KerasAdapter:
    """Makes Keras callbacks. Get one from `create`."""

    def __init__(self, event_processor: EventProcessor) -> None:
        if not isinstance(event_processor, EventProcessor):
            raise ValueError(
                "KerasAdapter takes what EventProcessor.create(config) returns, not"
                f" {type(event_processor).__name__}"
            )
        self._setup = event_processor._setup

    @classmethod
    def create(cls, event_processor: EventProcessor) -> Self:
        """An adapter with the processor's configuration."""
        return cls(event_processor)

    def get_callback(self) -> "keras.StepringCallback":
        """A callback for `model.fit(callbacks=[...])`."""
        from stepring.adapters.keras import StepringCallback

        callback = StepringCallback(**self._setup.options)
        callback._attachment = HyperPodAttachment(self._setup)
        return callback


class LightningAdapter:
    """Makes Lightning callbacks. Get one from `AutoInstrumentor.get_adapter`."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def get_callback(self) -> "lightning.StepringCallback":
        """A callback for `Trainer(callbacks=[...])`."""
        from stepring.adapters.lightning import StepringCallback

        callback = StepringCallback(**self._setup.options)
        callback._attachment = HyperPodAttachment(self._setup)
        return callback
