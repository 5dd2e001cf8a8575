"""Tells new records from resent ones, for a sender that does not number them."""

import contextlib
import hashlib
import os
import struct
from typing import NamedTuple

from stepring._atomic import replace_file
from stepring.serve import _limits

_PAIR = struct.Struct("<qq")


class Record(NamedTuple):
    number: int  # within its request
    time_ns: int
    name: str
    step: int | None
    attributes: dict[str, object]
    track: int
    span_id: int


class Deduplicator:
    """The times and hashes of a stream's latest records.

    They are kept in a file, so that they take no memory between requests and outlive the server.
    It begins with the stream's cursor, which shows whether it was written after the last commit.
    """

    def __init__(self, path: str, cursor: int, latest_ns: int) -> None:
        self._path = path
        self._seen: set[tuple[int, int]] = set()
        self._forgotten_ns = latest_ns  # records up to this time may be stored but have no hash
        with contextlib.suppress(FileNotFoundError, struct.error, ValueError):
            with open(path, "rb") as file:
                (written_at, forgotten_ns), *seen = _PAIR.iter_unpack(file.read())
            if written_at == cursor:
                self._seen, self._forgotten_ns = set(seen), forgotten_ns

    def filter(self, records: list[Record]) -> tuple[list[Record], int]:
        """The new ones in order, and how many are too old for anyone to tell."""
        new, too_old = [], 0
        for record in _in_order(records):
            facts = (record.name, record.step, record.track, record.span_id)
            text = ascii((facts, sorted(record.attributes.items()))).encode()
            hashed = hashlib.blake2b(text, digest_size=8).digest()
            entry = record.time_ns, int.from_bytes(hashed, signed=True)
            if entry in self._seen:
                continue
            if record.time_ns <= self._forgotten_ns:
                too_old += 1
            else:
                self._seen.add(entry)
                new.append(record)
        return new, too_old

    def save(self, cursor: int) -> None:
        seen = sorted(self._seen)
        excess = max(len(seen) - _limits.REMEMBERED_RECORDS, 0)
        forgotten_ns = seen[excess - 1][0] if excess else self._forgotten_ns
        pairs = [(cursor, max(forgotten_ns, self._forgotten_ns)), *seen[excess:]]
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        replace_file(self._path, b"".join(_PAIR.pack(*pair) for pair in pairs))


def _in_order(records: list[Record]) -> list[Record]:
    """By time and then as they came, but no END before the START that shares its id and time."""
    starts = {
        (record.time_ns, record.span_id): index
        for index, record in enumerate(records)
        if record.span_id and record.name.endswith("_START")
    }

    def place(index: int) -> tuple[int, int, bool]:
        record = records[index]
        ends = record.name.endswith("_END")
        start = starts.get((record.time_ns, record.span_id), 0) if ends else 0
        return record.time_ns, max(index, start), ends

    return [records[index] for index in sorted(range(len(records)), key=place)]
