"""Records each compile of torch.compile, with the function and why it was compiled again."""

import functools
import re
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from stepring.recording._barrier import around
from stepring.recording._writer import Pauses

_MOST_FUNCTIONS = 4096
_MOST_CHARACTERS = 300

_PLACE = r"[A-Za-z_]\w*(?:\.\w+|\[(?:\d+|'[\w.\-]*')\])*"
_SHAPE = re.compile(
    rf"tensor '{_PLACE}' (?:(?:size|stride) mismatch at index \d+|(?:rank|dtype) mismatch)"
    r"\. expected \w+, actual \w+"
    rf"|tensor '{_PLACE}' [a-z_ ]+ mismatch|GLOBAL_STATE changed:[\w ]*\w"
)
_LENGTH = re.compile(rf"len\(({_PLACE})\) ==")
_RANGE = re.compile(rf"(?:\d+ <= )?({_PLACE})\.size\(\)\[(\d+)\]")
_GUARDED = re.compile(
    rf"(?:not )?(?:___check_\w+\(({_PLACE}),|({_PLACE})(?: (?:[=!<>]=|is) |$))",
)


def reason_without_values(reason: str) -> str:
    """A failed guard can quote a value of the program's, so only known forms are passed on."""
    guard = re.sub(r"^\S+: ", "", reason.strip().partition("\n")[0], count=1)
    if found := _SHAPE.match(guard):
        return found[0]
    if found := _LENGTH.match(guard):
        return f"the length of '{found[1]}' changed"
    if found := _RANGE.match(guard):
        return f"tensor '{found[1]}' size at index {found[2]} left its compiled range"
    if found := _GUARDED.match(guard):
        return f"'{found[1] or found[2]}' changed"
    return "a guard failed"


@functools.cache
def attach(pauses: Pauses) -> None:
    """It wraps what runs the callbacks, since `torch._dynamo.reset()` removes those."""
    handler: Any = getattr(sys.modules["torch._dynamo"], "callback_handler", None)
    if handler is not None:
        compiles = _Compiles(pauses)
        handler.run_start_callbacks = around(handler.run_start_callbacks, compiles.begin)
        handler.run_end_callbacks = around(handler.run_end_callbacks, compiles.end)


class _Compiles:
    """PyTorch tells only of the outermost compile in the process."""

    def __init__(self, pauses: Pauses) -> None:
        self._pauses = pauses
        self._open = False
        self._functions: dict[str, str] = {}  # by the number of the frame

    def begin(self, about: object = None) -> None:
        self.end()  # a callback of the program's may have raised
        trigger = getattr(getattr(about, "callback_trigger", None), "name", "DYNAMO")
        frame, _, version = str(getattr(about, "compile_id", "")).rpartition("/")
        found = _compile_variables() if trigger == "DYNAMO" else {}
        function = _function_name(found) or self._functions.get(frame, "")
        if len(self._functions) < _MOST_FUNCTIONS:
            self._functions[frame] = function
        attributes = {"function": function[:_MOST_CHARACTERS], "stage": trigger.lower()}
        reason = found.get("recompile_reason")
        if isinstance(reason, str):
            attributes["reason"] = reason_without_values(reason)[:_MOST_CHARACTERS]
        again = "reason" in attributes or version.partition("_")[0] not in ("", "0", "None")
        self._open = self._pauses.begin("COMPILE", {**attributes, "recompile": again})

    def end(self) -> None:
        if self._open:
            self._open = False
            self._pauses.end("COMPILE")


def _function_name(found: Mapping[str, Any]) -> str:
    name: str = getattr(found.get("code"), "co_qualname", "")
    if name != "wrap_inline.<locals>.inner":  # in which PyTorch compiles its own modules
        return name
    wrapped = found.get("locals", {}).get("fn")
    return "" if wrapped is None else str(getattr(wrapped, "__qualname__", type(wrapped).__name__))


def _compile_variables() -> Mapping[str, object]:
    """PyTorch publishes them only after the compile, and one that never ends matters most."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        in_dynamo = frame.f_globals.get("__name__") == "torch._dynamo.convert_frame"
        if in_dynamo and frame.f_code.co_name == "_compile":
            return frame.f_locals
        frame = frame.f_back
    return {}
