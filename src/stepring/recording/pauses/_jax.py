"""Records each stage of a JAX compile: tracing, lowering, and the back end's own."""

import functools
import re
import threading
from importlib import import_module

from stepring.recording._barrier import guarded
from stepring.recording._writer import Pauses

_STAGES = {
    "/jax/core/compile/jaxpr_trace_duration": "trace",
    "/jax/core/compile/jaxpr_to_mlir_module_duration": "lower",
    "/jax/core/compile/backend_compile_duration": "backend",
}
_MOST_FUNCTIONS = 4096


@functools.cache
def attach(pauses: Pauses) -> None:
    monitoring = import_module("jax.monitoring")
    if hasattr(monitoring, "register_scalar_listener"):  # else it does not tell of a start
        compiles = _Compiles(pauses, set())
        monitoring.register_scalar_listener(guarded(compiles.begin))
        monitoring.register_event_time_span_listener(guarded(compiles.end))


class _Compiles(threading.local):
    """Only a thread's outermost is recorded: a trace holds one of each function that it calls."""

    def __init__(self, pauses: Pauses, seen: set[tuple[str, str]]) -> None:
        self._pauses = pauses
        self._seen = seen  # shared by all threads
        self._outermost: tuple[str, float] | None = None
        self._recorded = False

    def begin(self, event: str, start: float, /, **about: object) -> None:
        if event not in _STAGES or self._outermost is not None:
            return
        function = re.sub(r"^jit\((.*)\)$", r"\1", str(about.get("fun_name", "")))
        again = (event, function) in self._seen
        if len(self._seen) < _MOST_FUNCTIONS and function not in ("", "<lambda>"):
            self._seen.add((event, function))
        attributes = {"function": function, "stage": _STAGES[event], "recompile": again}
        self._recorded = self._pauses.begin("COMPILE", attributes)
        self._outermost = event, start

    def end(self, event: str, start: float, end: float, /, **about: object) -> None:
        if self._outermost == (event, start):
            self._outermost = None
            if self._recorded:
                self._pauses.end("COMPILE")
