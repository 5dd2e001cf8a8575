"""Has torch.compile trace recording calls as if they were not there.

It cannot trace native code, so it would otherwise break the graph at each one, or fail under
`fullgraph=True`. Only its tables change: a call that is not compiled costs what it did.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stepring.recording._after_import import after_import
from stepring.recording._wrappers import apart, timed
from stepring.recording._writer import Span


@functools.cache
def hide_from_torch_compile(recorder_class: Any) -> None:
    after_import("torch._dynamo", functools.partial(_register, recorder_class))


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
        (recorder_class._record, _no_event),  # these two are all that checkpoint() needs
        (recorder_class._step_or_latest, _no_event),
        (timed, _untimed),
        (apart, _no_span),
    ]
    for original, stand_in in stand_ins:
        substitute_in_graph(original, skip_signature_check=True)(stand_in)

    # A kept span is an object, for which there is no public way.
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.ctx_manager import NullContextVariable

    def as_null_context(builder: VariableBuilder, span: Span) -> NullContextVariable:
        builder.install_guards(GuardBuilder.TYPE_MATCH)
        return NullContextVariable(source=builder.source)

    for trace_numpy in (False, True):
        VariableBuilder._type_dispatch_impl(trace_numpy)[Span] = as_null_context
