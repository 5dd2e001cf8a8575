"""Attaches the adapter of each framework that the program imports."""

import functools
import sys
from importlib import import_module
from typing import Any

from stepring._warn import warn_once
from stepring.adapters import Patches
from stepring.adapters.torch import Hooks
from stepring.recording import (
    Around,
    Method,
    Recorder,
    after_import,
    current_options,
    current_recorder,
    start_until_exit,
)

_CALLBACKS_POSITION = 6  # among the arguments of Keras's fit, after the model


@functools.cache
def attach() -> None:
    """Hook each framework, now or once it is imported. Hooks act only while the option is on."""
    _hooks.attach()
    for module, method, hook in (
        ("keras", "Model.fit", _add_to_keras),
        ("transformers.trainer", "Trainer.train", _add_to_transformers),
        # The entry point brings the callback. A spawned worker runs `_run`, but not `fit`.
        ("lightning.pytorch", "Trainer._run", None),
        ("pytorch_lightning", "Trainer._run", None),
    ):
        after_import(module, functools.partial(_wrap_fit, module, method, hook))


def lightning_callbacks(*, asked: bool, hyperpod: bool) -> list[object]:
    """What the entry point gives a new Trainer. The arguments say which variables are true."""
    callback: Any = None
    try:
        if hyperpod:
            from stepring.hyperpod import lightning_callback

            callback = lightning_callback()
        if callback is None and _is_on(quietly=not asked):
            callback = import_module("stepring.adapters.lightning").StepringCallback()
    except (ValueError, ImportError) as error:
        _warn(error)
    if callback is None:
        return []
    callback._automatic = True
    return [callback]


def _is_on(*, quietly: bool = False) -> bool:
    try:
        options = current_options()
    except ValueError as error:
        if not quietly:
            _warn(error)
        return False
    return options.auto_instrument and not options.disabled


def _warn(error: Exception) -> None:
    warn_once("start", f"nothing is recorded, and training goes on: {error}")


def _recorder_for_loop() -> Recorder | None:
    try:
        return (current_recorder() or start_until_exit()) if _is_on() else None
    except (ValueError, ImportError) as error:
        _warn(error)
        return None


def _new_callback(framework: str, present: list[Any]) -> object | None:
    """Our callback for a fit, unless the program has given its own."""
    try:
        if not _is_on():
            return None
        kind = import_module(f"stepring.adapters.{framework}").StepringCallback
        return None if any(kind in type(each).__mro__ for each in present) else kind()
    except (ValueError, ImportError) as error:
        _warn(error)
        return None


def _wrap_fit(module: str, method: str, add_callback: Method | None) -> None:
    """A framework's adapter records its fit, so the hooks for plain PyTorch rest meanwhile."""
    patches = Patches()
    for hook in (add_callback, _hooks.loop.resting, _hooks.loop.rest):
        if hook is not None and not patches.wrap(sys.modules[module], method, hook, tries=2):
            raise LookupError(f"it has no {method}")


def _add_to_keras(*args: Any, **kwargs: Any) -> Around:
    positional = len(args) > _CALLBACKS_POSITION
    given = args[_CALLBACKS_POSITION] if positional else kwargs.get("callbacks")
    if hasattr(given, "callbacks"):
        warn_once("keras", "a fit that is given a CallbackList is not instrumented")
        return
    given = [*given] if isinstance(given, list | tuple) else [] if given is None else [given]
    if (callback := _new_callback("keras", given)) is None:
        return
    given.append(callback)
    if positional:
        yield (*args[:_CALLBACKS_POSITION], given, *args[_CALLBACKS_POSITION + 1 :]), kwargs
    else:
        yield args, kwargs | {"callbacks": given}


def _add_to_transformers(trainer: Any, /, *args: object, **kwargs: object) -> Around:
    callback = _new_callback("transformers", trainer.callback_handler.callbacks)
    if callback is not None:
        trainer.add_callback(callback)
        yield None
        trainer.remove_callback(callback)


_hooks = Hooks(_recorder_for_loop)
