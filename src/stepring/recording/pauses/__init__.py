"""Records what pauses training unasked: collections, compiles and the CUDA allocator's retries."""

import gc
from functools import partial
from importlib import import_module

from stepring.recording._after_import import after_import
from stepring.recording._writer import Pauses, Tracer

__all__ = ["record_pauses", "stop_recording_pauses"]

_pauses = Pauses()
_on_collection = _pauses.gc_callback()


def _attach(name: str) -> None:
    import_module(f"{__name__}.{name}").attach(_pauses)


_AFTER_IMPORT = {
    "torch": partial(_attach, "_allocator"),
    "torch._dynamo": partial(_attach, "_dynamo"),
    "jax": partial(_attach, "_jax"),
}


def record_pauses(tracer: Tracer) -> None:
    _pauses.record_to(tracer)
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)
    for module, attach in _AFTER_IMPORT.items():
        after_import(module, attach)


def stop_recording_pauses() -> None:
    """The frameworks' hooks stay, and do nothing."""
    _pauses.record_to(None)
    if _on_collection in gc.callbacks:
        gc.callbacks.remove(_on_collection)
