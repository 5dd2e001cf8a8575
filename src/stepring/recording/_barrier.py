"""The exception barrier, through which a framework makes every call to an adapter.

An `Exception` in our code is one warning, and training goes on as it would have. All else passes
through: whatever the wrapped call raises, an interrupt, and an asynchronous exception.
"""

import functools
from collections.abc import Callable, Generator
from types import CodeType
from typing import Any, Protocol, TypeVar, cast
from weakref import WeakSet

from stepring._warn import warn_once
from stepring.recording._exceptions import VARARGS, hook_failure_listeners, is_asynchronous
from stepring.recording._torch_compile import hide_hook
from stepring.recording._writer import Flag, Hook

Method = Callable[..., Any]
Around = Generator[
    Flag | tuple[tuple[Any, ...], dict[str, Any]] | None, tuple[Any, BaseException | None], Any
]
_Function = TypeVar("_Function", bound=Method)


class _Machine(Protocol):
    @property
    def phase(self) -> str | None: ...
    def recover(self, passing: BaseException | None) -> None: ...


machines: "WeakSet[_Machine]" = WeakSet()  # to be told when a hook fails


def guarded(function: _Function, *, default: object = None, tries: int = 1) -> _Function:
    """`function`, which returns `default` if it fails."""
    hook = Hook(function, absorb, default=default, tries=tries)
    return cast(_Function, _dress(hook, function, _do_nothing))


def guarded_and_retried(function: _Function) -> _Function:
    """For a hook that begins or ends a whole fit, and that can safely run twice."""
    return guarded(function, tries=2)


def around(original: Method, hook: Method, *, tries: int = 1) -> Method:
    """`original`, called exactly once whatever happens to `hook`, which is called first.

    `hook` gets the call's arguments if it takes any. It may be a generator, whose one `yield` is
    the call and gives `(result, error)`. It may yield a `Flag` to raise for the length of the call,
    or `(args, kwargs)` to call with instead, and may return a result to give instead. `tries`
    is for the part before the call. A native `hook` returns a `Sequel` in place of a generator.
    """
    code: CodeType | None = getattr(hook, "__code__", None)
    takes_arguments = (
        code is None
        or code.co_argcount > hasattr(hook, "__self__")
        or bool(code.co_flags & VARARGS)
    )
    wrapper = Hook(hook, absorb, original=original, tries=tries, takes_arguments=takes_arguments)
    return _dress(wrapper, original, original)


def on_error(original: Method, hook: Callable[[BaseException], object]) -> Method:
    """`original`. What it raises is shown to `hook` on its way out."""
    return _dress(Hook(hook, absorb, original=original, errors_only=True), original, original)


def _dress(wrapper: Hook, model: Method, traced: Method) -> Method:
    hide_hook(wrapper, traced)
    return functools.update_wrapper(wrapper, model, updated=())


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def absorb(error: BaseException) -> bool:
    """Whether `error`, which a hook raised, is ours. Either way the hook left its work undone."""
    ours = isinstance(error, Exception) and not is_asynchronous(error)
    if ours:
        warn_once(
            "hook",
            f"one of stepring's hooks failed, so the record has a gap. Training goes on: {error!r}",
        )
        for listener in hook_failure_listeners:
            listener(error)
    for machine in list(machines):
        machine.recover(None if ours else error)
    return ours
