"""Writes the protobuf that OTLP's signals have in common, with no protobuf runtime."""

import struct
from collections.abc import Iterable, Mapping

from stepring._version import VERSION

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # wire types


def request(resource: Mapping[str, object], items: Iterable[bytes]) -> bytes:
    """An export request for encoded metrics or log records. Requests may be concatenated."""
    scope = nested(1, text(1, "stepring") + text(2, VERSION))
    scope += b"".join(nested(2, item) for item in items)
    return nested(1, nested(1, attributes(1, resource)) + nested(2, scope))


def attributes(field: int, values: Mapping[str, object]) -> bytes:
    return b"".join(
        nested(field, text(1, key) + nested(2, any_value(value))) for key, value in values.items()
    )


def any_value(value: object) -> bytes:
    if isinstance(value, bool):
        return number(2, value)
    if isinstance(value, int):
        return number(3, value % (1 << 64))
    if isinstance(value, float):
        return fixed(4, "d", value)
    if isinstance(value, list | tuple):
        return nested(5, b"".join(nested(1, any_value(each)) for each in value))
    return text(1, str(value))


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | VARINT) + _varint(value)


def fixed(field: int, code: str, value: float) -> bytes:
    return struct.pack(f"<B{code}", field << 3 | FIXED64, value)


def text(field: int, content: str) -> bytes:
    return nested(field, content.encode(errors="replace"))


def nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | BYTES) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
