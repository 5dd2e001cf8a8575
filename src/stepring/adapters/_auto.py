"""Attaches the adapter of each framework that the program imports."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from stepring.adapters._patches import Method
from stepring.adapters._torch_hooks import Hooks
from stepring.recording._after_import import after_import
from stepring.recording._current import current_recorder
from stepring.recording._options import resolve_settings
from stepring.recording._recorder import Recorder
from stepring.recording._start import start_until_exit
from stepring.recording._warn import warn_once

__all__ = ["attach", "lightning_callbacks"]

_CALLBACKS_POSITION = 5  # among the arguments of Keras's fit


@functools.cache
def attach() -> None:
    """Hook each framework, now or once it is imported. Hooks act only while the option is on."""
    after_import("torch", _hooks.install)
    after_import("keras", _hook_keras)
    after_import("transformers.trainer", _hook_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, functools.partial(_hook_lightning, package))


def lightning_callbacks(*, asked: bool, hyperpod: bool) -> list[object]:
    """What the entry point gives a new Trainer. The arguments say which variables are true."""
    callback: Any = None
    try:
        if hyperpod:
            from stepring.hyperpod._auto import lightning_callback

            callback = lightning_callback()
        if callback is None and _is_on(quietly=not asked):
            from stepring.adapters.lightning import StepringCallback

            callback = StepringCallback()
    except (ValueError, ImportError) as error:
        _warn(error)
    if callback is None:
        return []
    callback._automatic = True
    return [callback]


def _is_on(*, quietly: bool = False) -> bool:
    if (recorder := current_recorder()) is not None:
        options = recorder._settings.options
    else:
        try:
            options = resolve_settings({}, os.environ).options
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
    except Exception as error:
        _warn(error)
        return None


def _new_callback(framework: str, present: list[Any]) -> object | None:
    """Our callback for a fit, unless the program has given its own."""
    name = f"stepring.adapters.{framework}"
    try:
        if not _is_on():
            return None
        __import__(name)
        kind: Callable[[], object] = sys.modules[name].StepringCallback
        return None if any(kind in type(each).__mro__ for each in present) else kind()
    except Exception as error:
        _warn(error)
        return None


def _wrap_fit(owner: type, name: str, wrapper: Method) -> None:
    """A framework's adapter records its fit, so the hooks for plain PyTorch rest meanwhile."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def fit(self: object, /, *args: Any, **kwargs: Any) -> Any:
        with _hooks.resting():
            return wrapper(original, self, *args, **kwargs)

    setattr(owner, name, fit)


def _hook_lightning(package: str) -> None:
    # The entry point brings the callback. A spawned worker runs `_run`, but not `fit`.
    def run(original: Method, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    _wrap_fit(sys.modules[package].Trainer, "_run", run)


def _hook_keras() -> None:
    def with_ours(given: Any) -> Any:
        if given is not None and not isinstance(given, list | tuple):
            if hasattr(given, "callbacks"):
                warn_once("keras", "a fit that is given a CallbackList is not instrumented")
                return given
            given = [given]
        callback = _new_callback("keras", list(given or ()))
        return given if callback is None else [*(given or ()), callback]

    def fit(original: Method, model: object, /, *args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        if len(arguments) > _CALLBACKS_POSITION:
            arguments[_CALLBACKS_POSITION] = with_ours(arguments[_CALLBACKS_POSITION])
        else:
            kwargs["callbacks"] = with_ours(kwargs.get("callbacks"))
        return original(model, *arguments, **kwargs)

    _wrap_fit(sys.modules["keras"].Model, "fit", fit)


def _hook_transformers() -> None:
    def train(original: Method, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        callback = _new_callback("transformers", trainer.callback_handler.callbacks)
        if callback is None:
            return original(trainer, *args, **kwargs)
        trainer.add_callback(callback)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.remove_callback(callback)

    _wrap_fit(sys.modules["transformers.trainer"].Trainer, "train", train)


_hooks = Hooks(_recorder_for_loop)
