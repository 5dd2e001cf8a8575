"""Hooks PyTorch's loaders, modules, autograd, optimizers and saves, and tells `Loop` of each call.

No model is changed, so each copies and pickles as before.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from stepring._warn import warn_once
from stepring.adapters._patches import Patches
from stepring.adapters.torch import _pipeline
from stepring.adapters.torch._collectives import record_collectives
from stepring.adapters.torch._saves import Saves
from stepring.adapters.torch.loop import Autograd, Loop
from stepring.recording import Around, Outermost, Recorder, after_import, guarded, hide_hooks

_OLDEST = (2, 3)  # in 2.1, torch.compile takes the hooks off every optimizer
_DIVIDE_LOSSES = {
    "accelerate.accelerator": "Accelerator.backward",
    "deepspeed.runtime.engine": "DeepSpeedEngine.backward",
}


class Hooks:
    """All of them are installed, or none: half would give spans that never were."""

    def __init__(self, find_recorder: Callable[[], Recorder | None]) -> None:
        self.loop = Loop(find_recorder, record_collectives)
        self._patches = Patches()
        self._undo = ExitStack()
        self._installed = False
        self._saves = Saves(self.loop, lambda: self._installed)

    def attach(self) -> None:
        """Hook each module now, or once it is imported."""
        after_import("torch", self._install)
        self._saves.attach()  # not later: one of its modules may be what is importing PyTorch
        for module, method in _DIVIDE_LOSSES.items():
            after_import(module, partial(self._hook_wrapper, module, method))

    def _install(self) -> None:
        torch: Any = sys.modules["torch"]
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
            warn_once(
                "torch._dynamo",  # the topic of what else such a version would warn of
                f"plain PyTorch loops are not recorded with PyTorch {torch.__version__}. Upgrade to"
                f" {_OLDEST[0]}.{_OLDEST[1]} or later, or give the loop spans. Training goes on.",
            )
            return
        with self._all_or_none():
            self._hook_training(torch)
        _pipeline.attach()  # first, so that a batch is around its microbatches
        _pipeline.around_steps(self._pipeline_step)
        os.register_at_fork(after_in_child=guarded(self.loop.forget))
        after_import("torch._dynamo", self._hook_compiler)

    def _uninstall(self) -> None:
        self._installed = False
        self.loop.see_with(Outermost({}, int), Autograd())
        self._patches.undo()
        self._saves.undo()
        self._undo.close()

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
            if self._patches.missing:
                raise LookupError(f"it has no {', '.join(self._patches.missing)}")
        except BaseException:
            self._uninstall()
            raise
        self._installed = True

    def _hook_training(self, torch: Any) -> None:
        loop, wrap = self.loop, self._patches.wrap
        pre_hooks = torch.nn.modules.module._global_forward_pre_hooks
        loop.see_with(Outermost(pre_hooks, guarded(loop.forward)), Autograd(torch))
        optimizers, keep = sys.modules["torch.optim.optimizer"], self._undo.enter_context
        keep(optimizers.register_optimizer_step_pre_hook(guarded(loop.begin_step)))
        keep(optimizers.register_optimizer_step_post_hook(guarded(loop.end_step)))
        wrap(torch, "utils.data.dataloader.DataLoader.__iter__", loop.start_pass)
        wrap(torch, "utils.data.dataloader._BaseDataLoaderIter.__next__", loop.fetch)
        wrap(torch, "optim.Optimizer.__init__", loop.add_optimizer)
        wrap(torch, "export.export", loop.export)
        wrap(torch, "amp.GradScaler.scale", loop.work.scale)
        # TorchScript knows its built-ins by identity, and would try to compile the wrapper.
        built_ins = torch.jit._builtins._get_builtin_table()
        for name, hook in (("backward", loop.backward), ("grad", loop.grad)):
            if wrap(torch, f"autograd.{name}", hook):
                key = id(getattr(torch.autograd, name))
                built_ins[key] = f"aten::{name}"
                self._undo.callback(built_ins.pop, key)

    def _pipeline_step(self, training: bool) -> Around | None:
        return self.loop.pipeline_step(training) if self._installed else None

    def _hook_wrapper(self, module: str, method: str) -> None:
        if self._installed:  # with patches of its own, as the others can do without it
            patches = Patches()
            self._undo.callback(patches.undo)
            patches.wrap(sys.modules[module], method, self.loop.work.wrapped_backward)

    def _hook_compiler(self) -> None:
        if self._installed:
            with self._all_or_none():
                frames = sys.modules["torch._dynamo.eval_frame"]
                self._patches.wrap(frames, "OptimizedModule.__call__", self.loop.call_compiled)
                hide_hooks()
