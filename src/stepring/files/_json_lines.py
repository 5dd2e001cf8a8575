"""Reads a JSON object from each line, as people and programs really save them."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stepring.files._values import Fields

MAX_LINE = 1 << 20


class BadLine(NamedTuple):
    cause: str
    was_event: bool  # and not just something else that the program printed


# An object, with its keys in lower case and no nulls; or "[", "]" or "".
Line = Fields | str | BadLine

_TOO_LONG = BadLine("the line is over 1 MiB", True)


def read_lines(raw: io.BufferedReader, advance: Callable[[], None]) -> Iterator[tuple[int, Line]]:
    """Each line, with its number. `advance` is called now and then."""
    number = 0
    try:
        text = _as_text(raw)
        while line := text.readline(MAX_LINE):
            number += 1
            if number % 4096 == 0:
                advance()
            if len(line) == MAX_LINE and not line.endswith("\n"):
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_LINE)
                yield number, _TOO_LONG
            else:
                yield number, "" if (parsed := parse_line(line)) is None else parsed
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        yield number + 1, BadLine(f"the rest of the file is cut off or damaged ({error})", True)


def parse_line(line: str) -> Line | None:
    if len(line) > MAX_LINE:
        return _TOO_LONG
    line = line.strip("\ufeff \t\r\n").removesuffix(",")
    if line in ("", "[", "]"):
        return line or None
    try:
        line.encode()
        given = json.loads(line)
    except UnicodeEncodeError:
        cause = "it is not UTF-8; save the file as that"
    except json.JSONDecodeError as error:
        cause = f"it is not one JSON object ({error.msg}, column {error.colno})"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    else:
        if isinstance(given, dict):
            return Fields({k.strip().lower(): v for k, v in given.items() if v is not None})
        cause = "it is not a JSON object"
    return BadLine(cause, "{" in line or "}" in line)


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    """Plain or gzipped; UTF-8, or UTF-16 with its mark."""
    data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(data, "utf-16" if wide else "utf-8", errors="surrogateescape")
