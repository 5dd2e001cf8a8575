"""Compiles encode.cpp with the journal's sources, and calls it."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

# The numbers of csrc/base/event.h.
INSTANT, START, END = range(3)
BATCH, DATA, FORWARD, BACKWARD, OPTIMIZER = range(3, 8)
PROCESS_START, PROCESS_END, PROCESS_LOST = range(14, 17)

ROW = np.dtype([("time_ns", "i8"), ("step", "i8"), ("name", "i8"), ("kind", "i8")])

_HERE = Path(__file__).parent
_CSRC = _HERE.parents[1] / "csrc"
_SOURCES = ("base/crc32c", "base/posix", "journal/chunk", "journal/segment", "journal/writer")


def write_stream(
    path: Path, about: dict[str, str], rank: int, rows: np.ndarray, flush_ns: int
) -> None:
    """A chunk for each `flush_ns` in which there are events or, with 0, full chunks."""
    texts = [text.encode() for pair in about.items() for text in pair]
    written = _library().encode(
        os.fsencode(path),
        (ctypes.c_char_p * (len(texts) + 1))(*texts),
        ctypes.c_uint32(rank),
        ctypes.c_void_p(rows.ctypes.data),
        ctypes.c_size_t(len(rows)),
        ctypes.c_int64(flush_ns),
    )
    if not written:
        raise OSError(f"cannot write {path}")


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        built = f"{directory}/encode.so"
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{_CSRC}", "-o", built]
        # As one unit, so that the standard headers are parsed once.
        included = [f"-include{_CSRC / source}.cpp" for source in _SOURCES]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, *included, _HERE / "encode.cpp"], check=True)
        library = ctypes.CDLL(built)
    library.encode.restype = ctypes.c_bool
    return library
