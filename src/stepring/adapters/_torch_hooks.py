"""Hooks PyTorch's loaders, modules, autograd, optimizers and saves, and tells `Loop` of each call.

No model is changed, so each copies and pickles as before. Every hook stands aside while
torch.compile traces, and is itself never compiled.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from time import monotonic_ns
from types import FunctionType
from typing import Any

from stepring.adapters._patches import Method
from stepring.adapters._torch_loop import Loop
from stepring.recording._after_import import after_import
from stepring.recording._recorder import Recorder

__all__ = ["Hooks"]

_KEY = -0x57E9  # in PyTorch's tables of hooks, whose own keys count up from 0

# Module, function, and the position and name of the argument that says where it writes.
_SAVES = (
    ("torch", "save", 1, "f"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("torch.distributed.checkpoint", "save", None, "checkpoint_id"),
    ("torch.distributed.checkpoint", "async_save", None, "checkpoint_id"),
)


class Hooks:
    def __init__(self, find_recorder: Callable[[], Recorder | None]) -> None:
        self._find_recorder = find_recorder
        self._loop: Loop | None = None
        self._wrappers: list[Any] = []

    @contextmanager
    def resting(self) -> Iterator[None]:
        loop = self._loop
        if loop is None:
            yield
            return
        loop.rest()
        try:
            yield
        finally:
            loop.resume()

    def install(self) -> None:
        torch: Any = sys.modules["torch"]
        compiling = self._compiling = torch.compiler.is_compiling
        pre_hooks = torch.nn.modules.module._global_forward_pre_hooks
        optimizers: Any = sys.modules["torch.optim.optimizer"]

        def before_module(module: object, args: object) -> None:
            if not compiling() and not loop.busy and get_ident() == loop.thread:
                loop.forward(module)

        def before_step(optimizer: object, args: object, kwargs: object) -> None:
            if not compiling():
                loop.begin_step(optimizer)

        def after_step(optimizer: object, args: object, kwargs: object) -> None:
            if not compiling():
                loop.end_step(optimizer)

        # Any global hook slows every module's call, so ours is there only until a pass begins.
        loop = Loop(
            self._find_recorder,
            torch.is_grad_enabled,
            watch=functools.partial(pre_hooks.__setitem__, _KEY, before_module),
            unwatch=functools.partial(pre_hooks.pop, _KEY, None),
        )
        self._loop = loop
        self._wrappers += [before_module, before_step, after_step]
        os.register_at_fork(after_in_child=loop.forget)
        optimizers.register_optimizer_step_pre_hook(before_step)
        optimizers.register_optimizer_step_post_hook(after_step)
        self._hook_loaders(torch.utils.data.dataloader, loop)
        self._hook_training(torch, loop)
        for module, *rest in _SAVES:
            after_import(module, functools.partial(self._hook_save, loop, module, *rest))
        after_import("torch._dynamo", functools.partial(self._hook_compiler, loop))

    def _replace(self, owner: object, name: str, wrapper: Method) -> None:
        setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))
        self._wrappers.append(wrapper)

    def _hook_loaders(self, loaders: Any, loop: Loop) -> None:
        compiling = self._compiling
        start, fetch = loaders.DataLoader.__iter__, loaders._BaseDataLoaderIter.__next__

        def __iter__(loader: object) -> Any:
            if compiling() or loop.busy or get_ident() != loop.thread:
                return start(loader)
            began = monotonic_ns()
            iterator = start(loader)
            loop.start_pass(iterator, began)
            return iterator

        def __next__(iterator: object) -> Any:
            if compiling() or get_ident() != loop.thread or not loop.begin_fetch(iterator):
                return fetch(iterator)
            try:
                item = fetch(iterator)
            except BaseException as error:
                loop.end_fetch(error)
                raise
            loop.end_fetch(None)
            return item

        self._replace(loaders.DataLoader, "__iter__", __iter__)
        self._replace(loaders._BaseDataLoaderIter, "__next__", __next__)

    def _hook_training(self, torch: Any, loop: Loop) -> None:
        compiling = self._compiling
        construct, differentiate = torch.optim.Optimizer.__init__, torch.autograd.backward

        def __init__(optimizer: object, /, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            if not compiling():
                loop.add_optimizer(optimizer)

        def backward(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not loop.begin_backward():
                return differentiate(*args, **kwargs)
            try:
                result = differentiate(*args, **kwargs)
            except BaseException as error:
                loop.end_backward(error)
                raise
            loop.end_backward(None)
            return result

        self._replace(torch.optim.Optimizer, "__init__", __init__)
        self._replace(torch.autograd, "backward", backward)
        # TorchScript knows its built-ins by identity, and would try to compile the wrapper.
        torch.jit._builtins._register_builtin(backward, "aten::backward")

    def _hook_save(self, loop: Loop, module: str, name: str, position: Any, keyword: Any) -> None:
        original = getattr(sys.modules[module], name)

        def save(*args: Any, **kwargs: Any) -> Any:
            target = args[position] if position and len(args) > position else kwargs.get(keyword)
            path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", "")
            # Pickling a tensor, as a collective does, is a `torch.save` to a buffer.
            if (position and not path) or loop.busy or get_ident() != loop.thread:
                return original(*args, **kwargs)
            return loop.save(functools.partial(original, *args, **kwargs), str(path))

        self._replace(sys.modules[module], name, save)
        if getattr(home := sys.modules.get(original.__module__), name, None) is original:
            setattr(home, name, save)  # or the function could no longer be pickled

    def _hook_compiler(self, loop: Loop) -> None:
        frames: Any = sys.modules["torch._dynamo.eval_frame"]
        compiling, call = self._compiling, frames.OptimizedModule.__call__

        def __call__(module: object, /, *args: Any, **kwargs: Any) -> Any:
            """It warns if it finds a global hook, and would compile ours into its graph."""
            if compiling() or not loop.enter_compiled(module):
                return call(module, *args, **kwargs)
            try:
                return call(module, *args, **kwargs)
            finally:
                loop.leave_compiled()

        self._replace(frames.OptimizedModule, "__call__", __call__)
        for wrapper in self._wrappers:
            frames.skip_code(wrapper.__code__)
        skip = frames.FrameAction.SKIP
        for method in vars(Loop).values():
            if isinstance(method, FunctionType):  # and all that it calls
                frames.set_code_exec_strategy(method.__code__, frames.FrameExecStrategy(skip, skip))
