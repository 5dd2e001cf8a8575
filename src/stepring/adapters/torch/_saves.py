"""Records the checkpoints of a plain PyTorch loop, and of Accelerate and Fabric."""

import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

from stepring.adapters._patches import Patches
from stepring.adapters._writes import leaves_saving_to_others
from stepring.adapters.torch._resume import Resume
from stepring.adapters.torch._saved import Holds, holds, path_of
from stepring.adapters.torch.loop import Loop
from stepring.model import OK, SKIPPED
from stepring.recording import Around, Flag, StepMachine, after_import, guarded

_DCP = "torch.distributed.checkpoint"
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_PICKLING = {"__reduce__", "__reduce_ex__", "__getstate__", "__deepcopy__", "__copy__"}


class Saves:
    def __init__(self, loop: Loop, installed: Callable[[], bool]) -> None:
        self._loop, self._installed = loop, installed
        self._undo = ExitStack()
        self._resume = Resume()
        self._open: dict[int, tuple[StepMachine, int, Flag]] = {}  # by thread; the next step
        self._just_saved: weakref.WeakSet[StepMachine] = weakref.WeakSet()
        self._upload: _Upload | None = None

    def attach(self) -> None:
        torch = {"save": self._torch_save, "load": self._torch_load}
        hooks: dict[str, dict[str, Any]] = {
            "torch": torch | {"optim.Optimizer.load_state_dict": self._resume.restore_optimizer},
            "safetensors.torch": {
                "save_file": self._save_file,
                "save": self._save_bytes,
                "load_file": self._load_file,
                "load": self._load_file,
            },
            _DCP: {"save": self._save_shards, "async_save": self._save_shards}
            | {"load": self._load_shards},
            "accelerate.accelerator": {
                "Accelerator.save_state": self._save_state,
                "Accelerator.save_model": self._save_state,
            },
            **{module: {"Fabric.save": self._fabric_save} for module in _FABRICS},
        }
        for module, its in hooks.items():
            after_import(module, partial(self._hook, module, its))

    def undo(self) -> None:
        self._undo.close()

    def _hook(self, module: str, hooks: dict[str, Any]) -> None:
        if not self._installed():
            return
        owner, patches = sys.modules[module], Patches()
        for name, hook in hooks.items():
            original = getattr(owner, name, None)
            patches.wrap(owner, name, hook)
            home = sys.modules.get(getattr(original, "__module__", ""))
            if home not in (None, owner) and getattr(home, name, None) is original:
                patches.put(home, name, getattr(owner, name))  # or it could no longer be pickled
        patches.warn_of_missing(module, module, "its checkpoints are not all recorded")
        self._undo.callback(patches.undo)
        if module == "torch":
            StepMachine.join_listeners.append(self._join)
            self._undo.callback(StepMachine.join_listeners.remove, self._join)

    def _join(self, steps: StepMachine) -> Callable[[BaseException | None], None]:
        self._resume.follow(steps)
        return guarded(partial(self._close, steps))

    def _close(self, steps: StepMachine, error: BaseException | None) -> None:
        status = steps.status_after(error)
        if self._upload is not None:
            self._upload.end(status)
        self._resume.close(finished=status == OK)

    # Each takes the arguments of what it wraps, and leaves a wrong call for that to refuse.

    def _torch_save(self, obj: object = None, f: object = None, *_: Any, **__: Any) -> Any:
        if self._in_save():
            return self._part(f)
        if path_of(f) is None and _is_pickling(sys._getframe(1)):
            return None
        if isinstance(f, io.BytesIO):
            return self._save(f, uploads=True) if holds(obj) else None
        return self._save(f)

    def _save_file(
        self, tensors: object = None, filename: object = None, *_: Any, **__: Any
    ) -> Any:
        return self._part(filename) if self._in_save() else self._save(filename)

    def _save_bytes(self, tensors: object = None, *_: Any, **__: Any) -> Around | None:
        left_out = self._in_save() or _is_pickling(sys._getframe(1))
        return None if left_out or not holds(tensors) else self._save(None, uploads=True)

    def _save_shards(self, *_: Any, **kwargs: Any) -> Around:
        folder = _folder_of(kwargs, "storage_writer")
        return self._part(folder) if self._in_save() else self._save(folder)

    def _save_state(self, accelerator: Any, /, *args: Any, **kwargs: Any) -> Around:
        folder = args[0] if args else kwargs.get("output_dir", kwargs.get("save_directory"))
        return self._save(folder, minor=leaves_saving_to_others(accelerator))

    def _fabric_save(self, fabric: object, /, path: object = None, *_: Any, **__: Any) -> Around:
        return self._save(path)

    def _torch_load(self, f: object = None, *_: Any, **__: Any) -> Around | None:
        if self._upload is not None and self._upload.is_of(f):
            self._upload.end(SKIPPED)  # it was a way to copy
        return self._load(f) if self._resume.awaited and not self._loop.resting else None

    def _load_file(self, *args: Any, **kwargs: Any) -> Around | None:
        return self._torch_load(args[0] if args else kwargs.get("filename", kwargs.get("data")))

    def _load_shards(self, *_: Any, **kwargs: Any) -> Around:
        _result, error = yield None
        if error is None:
            self._resume.loaded(_folder_of(kwargs, "storage_reader"), Holds.OPTIMIZER)

    # What they come to.

    def _in_save(self) -> bool:
        return get_ident() in self._open and bool(self._open[get_ident()][2])

    def _load(self, source: object) -> Around:
        result, error = yield None
        if error is None:
            self._resume.loaded(source, holds(result))

    def _part(self, target: object) -> Around:
        """One file of a framework's checkpoint, which may be all that is loaded of it."""
        steps, step, _busy = self._open[get_ident()]
        _, error = yield None
        if error is None:
            self._resume.saved(steps, step, target)

    def _save(self, target: object, *, uploads: bool = False, minor: bool = False) -> Around:
        if (found := self._loop.before_save()) is None:
            return
        steps, busy = found
        if self._upload is not None:
            self._upload.end()
        if not steps.begin_checkpoint(continues=steps in self._just_saved, minor=minor):
            return
        self._just_saved.discard(steps)
        steps.saves_to(path_of(target))
        step = steps.next_step - steps.in_batch  # that batch is not in it
        self._open[get_ident()] = steps, step, busy
        result, error = yield busy
        self._open.pop(get_ident(), None)
        if error is not None:
            steps.end_checkpoint(steps.status_after(error))
            return
        self._just_saved.add(steps)
        steps.before_next_span(lambda *_: self._just_saved.discard(steps))
        if target is None:  # bytes, or a folder of Accelerate's choosing
            target = result
        future = getattr(result, "upload_completion", result)
        note = partial(self._resume.saved, steps, step, target)
        if hasattr(future, "add_done_callback"):
            steps.end_checkpoint(OK, background=future, path=lambda: path_of(target), then=note)
        elif uploads and not steps.in_batch and steps.records_alone:
            note()
            self._upload = _Upload(steps, target)
        else:
            note()
            steps.end_checkpoint(OK, path=lambda: path_of(target))


class _Upload:
    """A save to memory goes on until the program drops the buffer, or its loop moves on."""

    def __init__(self, steps: StepMachine, buffer: object) -> None:
        self._steps: StepMachine | None = steps
        self._thread, self._since_ns = get_ident(), monotonic_ns()
        self._id = id(buffer)
        if isinstance(buffer, io.BytesIO):
            self._buffer = weakref.ref(buffer, guarded(lambda _: self.end()))
        steps.before_next_span(lambda _, at_ns: self.end(OK, at_ns and max(at_ns, self._since_ns)))

    def is_of(self, buffer: object) -> bool:
        return id(buffer) == self._id

    def end(self, status: int = OK, at_ns: int = 0) -> None:
        if get_ident() == self._thread and self._steps is not None:
            steps, self._steps = self._steps, None
            steps.end_checkpoint(status, at_ns=at_ns, path=lambda: None)


def _folder_of(kwargs: dict[str, Any], storage: str) -> object:
    folder = kwargs.get("checkpoint_id") or getattr(kwargs.get(storage), "path", None)
    return folder if isinstance(folder, str | os.PathLike) else None


def _is_pickling(caller: FrameType) -> bool:
    """PyTorch pickles a tensor by a save to a buffer, as do some classes for themselves."""
    if caller.f_globals.get("__name__", "").startswith("torch."):
        return True
    frame: FrameType | None = caller
    while frame is not None and frame.f_code.co_name not in _PICKLING:
        frame = frame.f_back
    return frame is not None
