"""Has torch.compile trace recording calls as if they were not there.

It cannot trace native code, so it would otherwise break the graph at each one, or fail under
`fullgraph=True`. Only its tables change: a call that is not compiled costs what it did.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stepring.recording._after_import import after_import
from stepring.recording._wrappers import apart, timed
from stepring.recording._writer import Hook, Span, pause_compiler_with, show_binding


@functools.cache
def hide_from_torch_compile(recorder_class: Any) -> None:
    after_import("torch._dynamo", functools.partial(_register, recorder_class))


def hide_hook(hook: Hook, traced: object) -> None:
    """Have `traced` traced in place of `hook`, and nothing that `hook` runs compiled."""
    vars(hook)["_traced"] = traced
    _hide_hooks_after_import()


@functools.cache
def _hide_hooks_after_import() -> None:
    after_import("torch._dynamo", hide_hooks)


def hide_hooks() -> None:
    """It raises if this version of PyTorch lacks a way, and needs torch._dynamo imported."""
    from torch._C._dynamo.eval_frame import set_eval_frame
    from torch._dynamo.source import AttrSource

    def as_traced(builder: Any, hook: Hook) -> object:
        return type(builder)(builder.tx, AttrSource(builder.source, "_traced"))(hook._traced)

    _trace_as(Hook, as_traced)
    show_binding(_bind)
    pause_compiler_with(set_eval_frame)


def _bind(hook: Callable[..., Any], instance: object, owner: object = None) -> object:
    """It takes no native object for a method, and would call a hook on a class with no `self`."""
    return hook if instance is None else functools.partial(hook, instance)


def _no_span(*args: object, **kwargs: object) -> AbstractContextManager[None]:
    return nullcontext()


def _no_event(*args: object, **kwargs: object) -> None:
    return None


def _untimed(recorder: object, iterable: object) -> object:
    return iterable


def _register(recorder_class: Any) -> None:
    from torch._dynamo.decorators import substitute_in_graph

    stand_ins: list[tuple[Any, Any]] = [
        (recorder_class.span, _no_span),
        (recorder_class.emit, _no_event),
        (recorder_class.log, _no_event),
        (recorder_class._record, _no_event),  # these two are all that checkpoint() needs
        (recorder_class._step_or_latest, _no_event),
        (timed, _untimed),
        (apart, _no_span),
    ]
    for original, stand_in in stand_ins:
        substitute_in_graph(original, skip_signature_check=True)(stand_in)
    _trace_as(Span, _as_null_context)


def _as_null_context(builder: Any, span: Span) -> object:
    from torch._dynamo.variables.ctx_manager import NullContextVariable

    return NullContextVariable(source=builder.source)


def _trace_as(kind: type, build: Callable[[Any, Any], object]) -> None:
    """For an object, as opposed to a function, there is no public way."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder

    def guard_and_build(builder: Any, value: object) -> object:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return build(builder, value)

    VariableBuilder._type_dispatch()[kind] = guard_and_build
    if hasattr(VariableBuilder, "_type_dispatch_impl"):  # from 2.6, a table for each setting
        for trace_numpy in (False, True):
            VariableBuilder._type_dispatch_impl(trace_numpy)[kind] = guard_and_build
