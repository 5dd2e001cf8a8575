"""Encodes the packets of a Perfetto trace. The field numbers are those of perfetto_trace.proto."""

import functools
import struct
from collections.abc import Mapping
from typing import BinaryIO

BEGIN, END, INSTANT = 1, 2, 3  # TrackEvent.Type
_COUNTER = 4

_SEQUENCE = b"\x50\x01"  # trusted_packet_sequence_id
_CLEARS_STATE, _NEEDS_STATE = b"\x68\x01", b"\x68\x02"  # sequence_flags
_EVENT_NAMES, _ARGUMENT_NAMES = 2, 3  # of InternedData
_EXPLICIT = 3  # TrackDescriptor.ChildTracksOrdering


class Trace:
    """Events of one track that have the same time are taken in the order of writing."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._tracks = 0
        self._interned: dict[tuple[int, str], bytes] = {}
        self._news = b""
        self._packet(_CLEARS_STATE)

    def track(
        self, name: str, parent: int | None = None, order: int = 0, unit: str | None = None
    ) -> int:
        """Its children are shown by their `order`, and those of one name as one.

        With a `unit`, even an empty one, it is a track for `count`.
        """
        self._tracks += 1
        descriptor = _number(1, self._tracks) + _text(2, name)
        descriptor += _number(11, _EXPLICIT) + _number(12, order)
        if unit is not None:
            descriptor += _sized(8, _text(6, unit))
        self._packet(_sized(60, descriptor if parent is None else descriptor + _number(5, parent)))
        return self._tracks

    def event(
        self,
        kind: int,
        track: int,
        time_ns: int,
        name: str | None = None,
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        event = _head(kind, track)
        if name is not None:
            event += b"\x50" + self._intern(_EVENT_NAMES, name)  # name_iid
        for key, value in (arguments or {}).items():
            event += _sized(4, b"\x08" + self._intern(_ARGUMENT_NAMES, key) + _value(value))
        news, self._news = self._news and _sized(12, self._news), b""
        self._packet(b"\x40" + _varint(max(time_ns, 0)) + _NEEDS_STATE + news + _sized(11, event))

    def count(self, track: int, time_ns: int, value: float) -> None:
        event = _head(_COUNTER, track) + b"\xe1\x02" + struct.pack("<d", value)  # field 44
        self._packet(b"\x40" + _varint(max(time_ns, 0)) + _sized(11, event))

    def _intern(self, table: int, name: str) -> bytes:
        if (number := self._interned.get((table, name))) is None:
            number = self._interned[table, name] = _varint(len(self._interned) + 1)
            self._news += _sized(table, b"\x08" + number + _text(2, name))
        return number

    def _packet(self, content: bytes) -> None:
        self._file.write(_sized(1, content + _SEQUENCE))


@functools.lru_cache(maxsize=256)
def _head(kind: int, track: int) -> bytes:
    return _number(9, kind) + _number(11, track)


def _value(value: object) -> bytes:
    """That of a DebugAnnotation."""
    if isinstance(value, bool):
        return _number(2, value)
    if isinstance(value, int):
        return _number(4, value & (1 << 64) - 1)
    if isinstance(value, float):
        return b"\x29" + struct.pack("<d", value)
    return _text(6, str(value))


@functools.lru_cache(maxsize=1024)  # tags and sizes come again and again
def _varint(value: int) -> bytes:
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _sized(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _text(field: int, text: str) -> bytes:
    return _sized(field, text.encode(errors="backslashreplace"))
