"""Events and spans that a program records by hand."""

from collections.abc import Callable
from typing import Any, Self, SupportsIndex

from stepring.hyperpod._config import Config
from stepring.hyperpod._setup import resolve, start
from stepring.recording import Recorder, Span


class ManualInstrumentor:
    """Records a hand-written training loop. Get one from `create`."""

    training_context_manager: Callable[..., Span]
    """`with training_context_manager("BATCH"):` records a span. It is `Recorder.span`."""

    training_decorator: Callable[..., Span]
    """`@training_decorator("BATCH")` records each call as a span. It is `Recorder.span`."""

    def __init__(self, config: Config | None = None) -> None:
        self._recorder: Recorder = start(resolve(config))
        self._closed = False
        # A method in between would cost as much again as the span.
        self.training_context_manager = self.training_decorator = self._recorder.span

    @classmethod
    def create(cls, config: Config | None = None) -> Self:
        """Open this process's recorder, or join it. A bad configuration raises ValueError."""
        return cls(config)

    def emit_event(
        self, name: str, /, global_step: SupportsIndex | None = None, **attributes: Any
    ) -> None:
        """Record one event, of any name. `X_START` and `X_END` pair into a span `X`."""
        step = attributes.pop("step", global_step)
        if global_step is not None:
            attributes["global_step"] = global_step
        if isinstance(name, str) and name == "CHECKPOINT_SYNC_END":
            # Marked, or the wire would add a CHECKPOINT_ASYNC_END to the program's own.
            attributes["hyperpod.by_hand"] = True
        self._recorder.emit(name, step, **attributes)

    def close(self) -> None:
        """Deliver what is left and let go of the recorder. A second call does nothing."""
        if not self._closed:
            self._closed = True
            self._recorder.close()
