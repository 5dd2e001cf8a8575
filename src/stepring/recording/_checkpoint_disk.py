"""Tells the sampler which disk checkpoints go to, so that it watches the free space there."""

import contextlib
import os

from stepring.model import checkpoint_note_path


class CheckpointDisk:
    def __init__(self) -> None:
        self._device: int | None = None

    def watch(self, run_path: str, checkpoint: object) -> None:
        """Anything but a local path is ignored."""
        if not isinstance(checkpoint, str | os.PathLike):
            return
        with contextlib.suppress(OSError, ValueError):  # as when nothing is sampled
            name = os.fsencode(checkpoint)
            folder = os.path.dirname(os.path.abspath(name))
            if name and (device := os.stat(folder).st_dev) != self._device:
                with open(checkpoint_note_path(run_path), "wb") as note:
                    note.write(folder)
                self._device = device
