"""Instruments a framework, with a few lines of code or with none."""

import json
import os
from typing import TYPE_CHECKING, Literal, Self, overload

from stepring.hyperpod._adapters import EventProcessor, KerasAdapter, LightningAdapter
from stepring.hyperpod._config import Config, FrameworkType, member
from stepring.hyperpod._setup import AUTO_VARIABLE, Setup, resolve

if TYPE_CHECKING:
    from stepring.adapters.lightning import StepringCallback

# In the environment, like the switch itself, so that whoever inherits one has the other.
_SETUP_VARIABLE = "_STEPRING_HYPERPOD"


class AutoInstrumentor:
    """Hands out the adapters of the configured frameworks. Get one from `create`."""

    def __init__(self, config: Config | None = None) -> None:
        self._processor = EventProcessor(config)

    @classmethod
    def create(cls, config: Config | None = None) -> Self:
        """A bad configuration raises ValueError."""
        return cls(config)

    def start(self) -> None:
        """With `auto_instrument`, record each Lightning `Trainer` made from now on."""
        setup = self._processor._setup
        if setup.auto_instrument:
            os.environ[AUTO_VARIABLE] = "true"
            os.environ[_SETUP_VARIABLE] = json.dumps(setup)
        else:
            os.environ.pop(AUTO_VARIABLE, None)
            os.environ.pop(_SETUP_VARIABLE, None)

    @overload
    def get_adapter(
        self, framework: Literal[FrameworkType.PYTORCH_LIGHTNING]
    ) -> LightningAdapter: ...
    @overload
    def get_adapter(self, framework: Literal[FrameworkType.KERAS]) -> KerasAdapter: ...
    @overload
    def get_adapter(self, framework: str) -> LightningAdapter | KerasAdapter: ...
    def get_adapter(self, framework: str) -> LightningAdapter | KerasAdapter:
        """The adapter whose `get_callback()` records `framework`."""
        chosen = member(FrameworkType, framework, "get_adapter")
        if chosen not in self._processor._setup.frameworks:
            raise ValueError(
                f"the configuration's frameworks leave out {chosen.value!r}; add it to them"
            )
        if chosen is FrameworkType.KERAS:
            return KerasAdapter(self._processor)
        return LightningAdapter(self._processor._setup)


def lightning_callback() -> "StepringCallback | None":
    """For Lightning's entry point. None if Lightning is left out; ValueError for a bad config."""
    started = os.environ.get(_SETUP_VARIABLE)
    setup = Setup(*json.loads(started)) if started else resolve(None)
    if FrameworkType.PYTORCH_LIGHTNING not in setup.frameworks:
        return None
    return LightningAdapter(setup).get_callback()
