"""The little protobuf that sending needs: reading replies, and halving a request.

Doing it here keeps the protobuf runtime, and its version conflicts, out of the exporter.
"""

from collections.abc import Iterator

from stepring.otlp._encoding import BYTES, FIXED32, FIXED64, VARINT, nested

# In every signal: request.1 is a resource group, whose .2 is a scope group, whose .2 is an item.
_PATH_TO_ITEMS = (1, 2, 2)


def partial_success(response: bytes) -> tuple[int, str]:
    """The rejected count and the message in an export response."""
    partial = _bytes(response, 1)
    return _integer(partial, 1), _bytes(partial, 2).decode(errors="replace")


def status_message(status: bytes) -> str:
    """The message of a google.rpc.Status."""
    return _bytes(status, 2).decode(errors="replace")


def status_retry_delay(status: bytes) -> float | None:
    """The seconds to wait, if a google.rpc.Status has RetryInfo among its details."""
    for number, detail, _ in _fields(status):
        if number != 3 or not isinstance(detail, bytes):
            continue
        if _bytes(detail, 1).endswith(b"/google.rpc.RetryInfo"):
            return retry_delay(_bytes(detail, 2))
    return None


def retry_delay(retry_info: bytes) -> float:
    """The seconds in a google.rpc.RetryInfo."""
    duration = _bytes(retry_info, 1)
    return _integer(duration, 1) + _integer(duration, 2) / 1e9


def split_request(request: bytes, first_items: int) -> tuple[bytes, bytes]:
    """Cut a request after `first_items` items. Each item keeps its resource and scope."""
    first, second, _ = _split(request, _PATH_TO_ITEMS, first_items)
    return first, second


def _split(message: bytes, path: tuple[int, ...], wanted: int) -> tuple[bytes, bytes, int]:
    """The two halves, each empty if it has no items, and the items in the first."""
    shared: list[bytes] = []
    halves: tuple[list[bytes], list[bytes]] = [], []
    taken = 0
    for number, value, encoded in _fields(message):
        if number != path[0] or not isinstance(value, bytes):
            shared.append(encoded)
        elif taken == wanted:
            halves[1].append(encoded)
        elif len(path) == 1:
            halves[0].append(encoded)
            taken += 1
        else:
            before, after, count = _split(value, path[1:], wanted - taken)
            taken += count
            for half, part in zip(halves, (before, after), strict=True):
                if part:
                    half.append(nested(number, part))
    first, second = (b"".join(shared + half) if half else b"" for half in halves)
    return first, second, taken


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes | None, bytes]]:
    """Each field's number, value and whole encoding, up to the first that is malformed."""
    start = 0
    while start < len(message):
        value: int | bytes | None = None
        try:
            tag, end = _read_varint(message, start)
            kind = tag & 7
            if kind == VARINT:
                value, end = _read_varint(message, end)
            elif kind == BYTES:
                length, end = _read_varint(message, end)
                value = message[end : end + length]
                end += length
            elif kind in (FIXED64, FIXED32):
                end += 8 if kind == FIXED64 else 4
            else:
                return
        except ValueError:
            return
        if end > len(message):
            return
        yield tag >> 3, value, message[start:end]
        start = end


def _bytes(message: bytes, field: int) -> bytes:
    values = (value for number, value, _ in _fields(message) if number == field)
    return next((value for value in values if isinstance(value, bytes)), b"")


def _integer(message: bytes, field: int) -> int:
    """An int64 field; a negative one, which no field read here may be, counts as 0."""
    values = (value for number, value, _ in _fields(message) if number == field)
    return next((value for value in values if isinstance(value, int) and value < 1 << 63), 0)


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("unterminated varint")
