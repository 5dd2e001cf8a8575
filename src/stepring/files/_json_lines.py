"""Reads a JSON object from each line, as people and programs really save them."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from stepring.files._blocks import DAMAGE, read_blocks
from stepring.files._values import Fields

MAX_LINE = 1 << 20
_MOST_OTHER_KEYS = 64


class BadLine(NamedTuple):
    cause: str
    was_event: bool  # and not just something else that the program printed


# An object, with its keys in lower case and no nulls; or "[", "]" or "".
Line = Fields | str | BadLine

_TOO_LONG = BadLine("the line is over 1 MiB", True)

# Is given a block of lines, an offset in it and the number of the line before that. It deals with
# as many lines as it can, and returns the offset and the number that it came to.
Take = Callable[[bytes, int, int], tuple[int, int]]


class PlainDecoder:
    """Decodes a line that needs no mending straight into a `shape`, and refuses any other.

    A key that the shape lacks may be one of its own in another spelling, so it is refused until
    `learn` has seen it. The keys in `meaningful` are refused for good.
    """

    def __init__(self, shape: type[msgspec.Struct], *meaningful: str) -> None:
        self._shape = shape
        self._meaningful = {*shape.__struct_fields__, *meaningful}
        self._others: list[str] = []
        self.decode = msgspec.json.Decoder(shape).decode

    def learn(self, fields: Fields) -> None:
        new = [
            key
            for key in fields.spellings
            if key.lower() not in self._meaningful
            and key not in self._others
            and re.fullmatch(r"[\w.@/:-]{1,100}", key, re.ASCII)
        ]
        if new and len(self._others) + len(new) <= _MOST_OTHER_KEYS:
            self._others += new
            keys = {f"other_{number}": key for number, key in enumerate(self._others)}
            added = [(name, Any, None) for name in keys]
            wider = msgspec.defstruct("Wider", added, bases=(self._shape,), rename=keys)
            self.decode = msgspec.json.Decoder(wider).decode


def read_lines(
    raw: io.BufferedReader, take: Take, advance: Callable[[], None]
) -> Iterator[tuple[int, Line]]:
    """Each line that `take` leaves, with its number. `advance` is called now and then."""
    number = 0
    try:
        for block in read_blocks(raw, MAX_LINE):
            at, number = take(block, 0, number)
            while at < len(block):
                end = block.index(b"\n", at) + 1
                line = parse_line(block[at:end].decode(errors="surrogateescape"))
                yield number + 1, "" if line is None else line
                at, number = take(block, end, number + 1)
            advance()
    except DAMAGE as error:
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
            fields = Fields({k.strip().lower(): v for k, v in given.items() if v is not None})
            fields.spellings = given.keys()
            return fields
        cause = "it is not a JSON object"
    return BadLine(cause, "{" in line or "}" in line)
