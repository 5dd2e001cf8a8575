"""Wraps a function in a span, and an iterable in DATA spans."""

import functools
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

from stepring.recording._writer import TimedIterator, Tracer

_T = TypeVar("_T")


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
        with span:
            return (yield from function(*args, **kwargs))

    async def generate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with span:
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
    return functools.wraps(function)(wrapper)


class TimedIterable(Generic[_T]):
    """Stands in for an iterable, whose other attributes (`sampler`, `dataset`) show through."""

    def __init__(self, tracer: Tracer, iterable: Iterable[_T]) -> None:
        self._tracer = tracer
        self._iterable = iterable

    def __iter__(self) -> Iterator[_T]:
        return TimedIterator(self._tracer, self._iterable)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)


class _SizedTimedIterable(TimedIterable[_T]):
    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]


class _TimedIterableIterator(TimedIterable[_T]):
    def __next__(self) -> _T:
        return next(iter(self))


def timed(tracer: Tracer, iterable: Iterable[_T]) -> TimedIterable[_T]:
    """Whatever of `len()` and `next()` works on `iterable` works on the result."""
    if hasattr(type(iterable), "__len__"):
        return _SizedTimedIterable(tracer, iterable)
    if hasattr(type(iterable), "__next__"):
        return _TimedIterableIterator(tracer, iterable)
    return TimedIterable(tracer, iterable)
