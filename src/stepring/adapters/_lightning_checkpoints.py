"""Times Lightning's checkpoints where they are written: `on_save_checkpoint` fires before that."""

from concurrent.futures import Future
from typing import Any

from stepring.adapters._patches import Method, Patches
from stepring.recording._recorder import Recorder

__all__ = ["Checkpoints"]


class Checkpoints:
    def __init__(self, recorder: Recorder, trainer: Any, patches: Patches) -> None:
        self.recording = True
        self._recorder = recorder
        self._is_writer = bool(trainer.is_global_zero)
        self._queued: list[tuple[str, Future[None]]] = []  # handed over, and not yet begun
        self._handed_over: Future[None] | None = None
        patches.wrap(trainer, "save_checkpoint", self._save)
        plugin = _background_plugin(trainer.strategy.checkpoint_io)
        if plugin is not None:
            patches.wrap(plugin, "save_checkpoint", self._hand_over)
            patches.wrap(plugin, "checkpoint_io.save_checkpoint", self._write)

    def _save(self, save: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not self.recording:
            return save(*args, **kwargs)
        recorder = self._recorder
        path = str(args[0] if args else kwargs.get("filepath"))
        step = recorder._step_or_latest(None)
        self._handed_over = None
        with recorder.checkpoint(step) as saving:
            result = save(*args, **kwargs)
            writing: Future[None] | None = self._handed_over
            if writing is not None:
                saving.until(writing)

        def announce(written: Future[None] | None) -> None:
            if written is None or written.exception() is None:
                recorder.emit("CHECKPOINT_SAVED", step, path=path)

        if writing is not None:
            writing.add_done_callback(announce)
        elif self._is_writer:  # the other ranks cannot tell whether a write is still under way
            announce(None)
        return result

    def _hand_over(self, hand_over: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`AsyncCheckpointIO` keeps no future, so this makes one for `_write` to complete."""
        self._handed_over = Future()
        self._queued.append((_destination(args, kwargs), self._handed_over))
        return hand_over(*args, **kwargs)

    def _write(self, write: Method, /, *args: Any, **kwargs: Any) -> Any:
        path = _destination(args, kwargs)
        entry = next((each for each in self._queued if each[0] == path), None)
        if entry is None:
            return write(*args, **kwargs)
        self._queued.remove(entry)
        try:
            result = write(*args, **kwargs)
        except BaseException as error:
            entry[1].set_exception(error)
            raise
        entry[1].set_result(None)
        return result


def _destination(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return str(args[1] if len(args) > 1 else kwargs.get("path"))


def _background_plugin(plugin: object) -> object | None:
    """The `AsyncCheckpointIO`, of either package, in a chain of wrapping plug-ins."""
    while plugin is not None:
        if any(base.__name__ == "AsyncCheckpointIO" for base in type(plugin).__mro__):
            return plugin
        plugin = getattr(plugin, "checkpoint_io", None)
    return None
