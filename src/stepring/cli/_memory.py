"""Settings of the whole process, which a command may choose and the library may not."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_M_ARENA_MAX = -8
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextlib.contextmanager
def few_collections() -> Iterator[None]:
    """A large run is millions of objects with no cycles, which Python would search repeatedly."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def share_one_heap() -> None:
    """Before threads start. glibc gives each its own, and what one frees is no use to another."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
