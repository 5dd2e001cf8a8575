"""Settings of the whole process, which a command may choose and the library may not."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MALLOC_OPTIONS = {_M_ARENA_MAX: 1, _M_MMAP_THRESHOLD: 256 << 10, _M_TRIM_THRESHOLD: 4 << 20}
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


def keep_heap_small() -> None:
    """Before threads start. Otherwise glibc gives each thread a heap that is no use to the others,
    and puts a window's large arrays where small things then pin them."""
    with contextlib.suppress(AttributeError):  # another C library
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def give_back_memory() -> None:
    """Of itself, glibc returns only what is free at the top of its heap."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
