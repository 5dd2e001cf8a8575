"""Reads a file of text a block of lines at a time, however it was saved."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from isal import igzip, isal_zlib

DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError)

_LARGE = 512 << 10
_SMALL = 8 << 10


def read_blocks(raw: io.BufferedReader, longest: int) -> Iterator[bytes]:
    """Whole lines of UTF-8, each with its "\\n". Raises one of DAMAGE where it can go no further.

    The file is plain or gzipped; UTF-8, or UTF-16 with its mark. A line of over `longest`
    characters may have lost some of those after that.
    """
    pieces = _unzipped(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else _pieces(raw, _LARGE)
    first = next(pieces, b"")
    pieces = itertools.chain([first], pieces)
    if first[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        pieces = _narrowed(pieces)
    unended = b""
    for piece in _with_line_feeds(pieces):
        if end := piece.rfind(b"\n") + 1:
            yield unended + memoryview(piece)[:end]
            unended = piece[end:]
        elif len(unended) < 4 * longest:
            unended += piece
    if unended:
        yield unended + b"\n"


def _with_line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    after_return = False
    for piece in pieces:
        rest = piece.removeprefix(b"\n") if after_return else piece
        after_return = piece.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def _narrowed(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """From UTF-16. Damage costs the whole piece that it is in."""
    small = (each[at : at + _SMALL] for each in pieces for at in range(0, len(each), _SMALL))
    for text in codecs.iterdecode(small, "utf-16", "surrogateescape"):
        yield text.encode(errors="surrogateescape")


def _pieces(file: io.BufferedIOBase, size: int) -> Iterator[bytes]:
    return iter(lambda: file.read1(size), b"")


def _ahead(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each is made on a thread while the one before is in use."""
    piece = next(pieces, b"")
    with ThreadPoolExecutor(1) as thread:
        while piece:
            coming = thread.submit(next, pieces, b"")
            yield piece
            piece = coming.result()


def _unzipped(raw: io.BufferedReader) -> Iterator[bytes]:
    """ISA-L is four times as fast as zlib, but keeps back what lies just before any damage."""
    given = 0
    if raw.seekable():
        try:
            for piece in _ahead(_pieces(igzip.IGzipFile(fileobj=raw), _LARGE)):
                given += len(piece)
                yield piece
            return
        except (*DAMAGE, isal_zlib.error):  # type: ignore[misc]  # its stub has an instance
            raw.seek(0)
    for piece in _pieces(gzip.GzipFile(fileobj=raw), _SMALL):
        if given < len(piece):
            yield piece[given:]
        given = max(given - len(piece), 0)
