"""What a callback has while it records one fit: a step machine, and patches on the framework."""

from typing import TYPE_CHECKING, Any, Self

from stepring.adapters._patches import Patches
from stepring.recording import StepMachine, after_import

if TYPE_CHECKING:
    from stepring.recording.loggers import LoggerFeed


class Fit:
    def __init__(self) -> None:
        self.steps = StepMachine()
        self.patches = Patches()
        self.feed: LoggerFeed | None = None  # on the first rank, with `to_logger`
        self.is_new = True  # or its set-up failed half way, and will be tried again
        self._tries = 0

    def renewed(self) -> Self:
        """The one to set up. It lets go of an earlier fit whose end was not seen."""
        if self.is_new:
            return self
        self.close()
        return type(self)()

    def set_up(self, *parts: Any) -> None:
        """Once the step machine is open. A second try keeps the recorder of the first."""
        self._tries += 1
        self.patches.undo()
        after_import("torch", _record_collectives)
        try:
            self._hook(*parts)
        except Exception:
            if self._tries > 1:
                self.close()
            raise
        self.is_new = False

    def _hook(self, *parts: Any) -> None:
        raise NotImplementedError

    def close(self, error: BaseException | None = None) -> None:
        """Let go, with the exception that ends the fit. A second call does nothing."""
        self.is_new = False
        self.patches.undo()
        self.steps.close(error)
        if self.feed is not None:
            feed, self.feed = self.feed, None
            feed.end(error)


def _record_collectives() -> None:
    from stepring.adapters.torch import record_collectives

    record_collectives()


def gpu_index(device: Any) -> int | None:
    """A `torch.device`'s place among the visible GPUs."""
    return device.index if device.type == "cuda" else None
