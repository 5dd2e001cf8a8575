"""Records the checkpoints of a plain PyTorch loop."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from stepring.adapters._patches import Patches
from stepring.adapters.torch._loop import Loop
from stepring.recording import Around, after_import

# Module, function, and the position and name of the argument that says where it writes.
_SAVES = (
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("torch.distributed.checkpoint", "save", None, "checkpoint_id"),
    ("torch.distributed.checkpoint", "async_save", None, "checkpoint_id"),
    ("lightning.fabric.fabric", "Fabric.save", 1, "path"),
    ("lightning_fabric.fabric", "Fabric.save", 1, "path"),
)


class Saves:
    def __init__(self, loop: Loop, installed: Callable[[], bool]) -> None:
        self._loop, self._installed = loop, installed
        self._undo = ExitStack()

    def attach(self) -> None:
        for module, *rest in _SAVES:
            after_import(module, partial(self._hook, module, *rest))

    def undo(self) -> None:
        self._undo.close()

    def _hook(self, module: str, name: str, position: int | None, keyword: str) -> None:
        def save(*args: Any, **kwargs: Any) -> Around | None:
            target = args[position] if position and len(args) > position else kwargs.get(keyword)
            path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", "")
            # Pickling a tensor, as a collective does, is a `torch.save` to a buffer.
            return None if position and not path else self._save(path)

        if not self._installed():
            return
        owner, patches = sys.modules[module], Patches()
        original = getattr(owner, name, None)
        patches.wrap(owner, name, save)
        home = sys.modules.get(getattr(original, "__module__", ""))
        if home is not None and getattr(home, name, None) is original:
            patches.put(home, name, getattr(owner, name))  # or it could no longer be pickled
        patches.warn_of_missing(module, module, "its checkpoints are not recorded")
        self._undo.callback(patches.undo)

    def _save(self, path: object) -> Around:
        if (found := self._loop.before_save()) is None:
            return
        steps, busy = found
        if steps.begin_checkpoint():
            steps.saves_to(path)
            result, error = yield busy
            status, future = steps.status_after(error), getattr(result, "upload_completion", result)
            if hasattr(future, "add_done_callback"):
                steps.end_checkpoint(status, background=future)
            else:
                steps.end_checkpoint(status, path=None if error else lambda: path)
