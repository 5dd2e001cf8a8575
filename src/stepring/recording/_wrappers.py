"""Wraps a function in a span, and an iterable in DATA spans."""

import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any, Generic, TypeVar

from stepring.recording._writer import TimedIterator, Tracer

_T = TypeVar("_T")


class _Apart:
    def __init__(self, span: AbstractContextManager[object]) -> None:
        self._span = span
        self._context = Context()  # spans nest within a context

    def __enter__(self) -> None:
        self._context.run(self._span.__enter__)

    def __exit__(self, *exception: Any) -> None:
        self._context.run(self._span.__exit__, *exception)


def apart(span: AbstractContextManager[object]) -> AbstractContextManager[object]:
    """`span`, outside the nesting of the others: a generator is resumed from inside any of them."""
    return _Apart(span)


def decorate(
    span: AbstractContextManager[object], function: Callable[..., Any]
) -> Callable[..., Any]:
    """The span covers the work: for a coroutine or generator, from its start to its end."""
    import inspect

    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(span, function.__func__))

    def call(*args: Any, **kwargs: Any) -> Any:
        with span:
            return function(*args, **kwargs)

    async def await_(*args: Any, **kwargs: Any) -> Any:
        with span:
            return await function(*args, **kwargs)

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with apart(span):
            return (yield from function(*args, **kwargs))

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with apart(span):
            inner = function(*args, **kwargs)
            resumed = inner.asend(None)
            while True:
                try:
                    item = await resumed
                except StopAsyncIteration:
                    return
                try:
                    resumed = inner.asend((yield item))
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as error:
                    resumed = inner.athrow(error)

    wrapper: Callable[..., Any] = call
    if inspect.iscoroutinefunction(function):
        wrapper = await_
    elif inspect.isgeneratorfunction(function):
        wrapper = generate
    elif inspect.isasyncgenfunction(function):
        wrapper = generate_async
    # Profilers and torch.compile tell functions apart by their code objects.
    wrapper.__code__ = wrapper.__code__.replace()
    return functools.wraps(function)(wrapper)


class TimedIterable(Generic[_T]):
    """Stands in for an iterable, whose other attributes (`sampler`, `dataset`) show through."""

    __slots__ = ("__weakref__", "_iterable", "_tracer")

    def __init__(self, tracer: Tracer, iterable: Iterable[_T]) -> None:
        self._tracer = tracer
        self._iterable: Any = iterable

    def __iter__(self) -> Iterator[_T]:
        return TimedIterator(self._tracer, self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name in TimedIterable.__slots__ or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._iterable, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in TimedIterable.__slots__:
            super().__setattr__(name, value)
        else:
            setattr(self._iterable, name, value)


class _Sized(TimedIterable[_T]):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._iterable)


class _Iterator(TimedIterable[_T]):
    __slots__ = ()

    def __next__(self) -> _T:
        item: _T = self._tracer._next(self._iterable)
        return item


class _SizedIterator(_Sized[_T], _Iterator[_T]):
    __slots__ = ()


def timed(tracer: Tracer, iterable: Iterable[_T]) -> TimedIterable[_T]:
    """Whatever of `len()` and `next()` works on `iterable` works on the result."""
    sized = hasattr(type(iterable), "__len__")
    if hasattr(type(iterable), "__next__"):
        return _SizedIterator(tracer, iterable) if sized else _Iterator(tracer, iterable)
    return _Sized(tracer, iterable) if sized else TimedIterable(tracer, iterable)
