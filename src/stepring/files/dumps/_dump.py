"""Finds dumps, and reads one. The format is that of PyTorch's FlightRecorder.hpp."""

import functools
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from stepring.files.dumps._pickles import read_pickle

_MOST_BYTES = 128 << 20
_MOST_ENTRIES = 50_000  # PyTorch keeps 2,000, and a step's operations are at most 65,536
_MOST_GROUPS = 1000
_MOST_RANKS = 1 << 17
_DEFAULT_TIMEOUT_MS = 600_000
_RANK = re.compile(r"(\d+)(\.[A-Za-z]+)*$", re.ASCII)
_PAIR = re.compile(r"(send|recv)(?: \d+ ?(?:->|<-) ?(\d{1,9}))?", re.ASCII)
_OPS = {
    op.replace("_", ""): op
    for op in ("barrier", "reduce_scatter", "all_reduce", "all_gather", "all_to_all", "broadcast")
}


@dataclass(slots=True)
class Entry:
    group: str  # its name, which is the same on all ranks
    op: str
    seq: int  # sends and receives are counted apart
    peer: int | None  # within the group
    shape: str  # where all ranks must give the same
    created_ns: int
    ended_ns: int  # 0 if that is not known
    timeout_ns: int
    started: bool  # known only with TORCH_NCCL_ENABLE_TIMING
    finished: bool

    @property
    def paired(self) -> bool:
        return self.op in ("send", "recv")


@dataclass
class Dump:
    rank: int
    written_ns: int  # by its file, which may have been copied since
    entries: list[Entry]
    members: dict[str, tuple[int, ...]]  # by group; gloo gives none
    descriptions: dict[str, str]
    ids: dict[str, int]  # each group's number within this process, from its entries
    enqueued: dict[int, int]  # by that number


def _is_dump(path: str) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x80"):
        return True
    head = head.replace(b"\0", b"")  # of UTF-16
    keys = re.findall(rb'"(entries|pg_config|pg_status|time_ns|ph)"\s*:', head)
    return bool(keys) and b"time_ns" not in keys and b"ph" not in keys


def dumps_among(paths: Sequence[str]) -> list[str]:
    """The dumps, and any file that is named like one, since it may be one that was cut off."""
    stems = {path: _RANK.sub(r"*\2", path) for path in paths if os.path.isfile(path)}
    found = {stems[path] for path in stems if _is_dump(path)}
    return [path for path in stems if stems[path] in found]


def rank_of(path: str) -> int:
    """Raises ValueError."""
    match = _RANK.search(os.path.basename(path))
    if match is None or int(match[1]) >= _MOST_RANKS:
        raise ValueError("a dump's name must end in its rank, as nccl_trace_rank_3 does")
    return int(match[1])


def read_dump(path: str) -> Dump:
    """Raises ValueError with the cause."""
    rank, status = rank_of(path), os.stat(path)
    if status.st_size > _MOST_BYTES:
        raise ValueError("it is larger than any dump")
    with open(path, "rb") as file:
        data = file.read()
    try:
        top = read_pickle(data) if data.startswith(b"\x80") else json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is cut off, or is no dump: {str(error)[:100]}") from None
    if not isinstance(top, dict) or top.keys().isdisjoint(("entries", "pg_status")):
        raise ValueError('it has no "entries", so it is no Flight Recorder dump')

    dump = Dump(rank, status.st_mtime_ns, [], {}, {}, {}, {})
    room = 16 * _MOST_RANKS  # since a pickle can give one long list many times
    for name, config in _table(top.get("pg_config")):
        listed = config.get("ranks")
        if isinstance(listed, list | str) and (room := room - len(listed)) < 0:
            raise ValueError("its groups list more ranks than any job has")
        if isinstance(listed, list):
            listed = ",".join(str(_number(each, "ranks")) for each in listed)
        if name and isinstance(listed, str) and rank in (members := _members(listed)):
            dump.members[name] = members
        dump.descriptions[name] = _text(config.get("desc"))
    for number, counts in _table(top.get("pg_status")):
        if number.isdecimal() and (count := counts.get("last_enqueued_collective")) is not None:
            dump.enqueued[int(number)] = _number(count, "last_enqueued_collective")
    entries = top.get("entries", [])
    if not isinstance(entries, list) or len(entries) > _MOST_ENTRIES:
        raise ValueError(f'"entries" must be a list, of at most {_MOST_ENTRIES:,}')
    dump.entries = _join_batches([_entry(each, dump) for each in entries])
    return dump


def _entry(fields: object, dump: Dump) -> Entry:
    if not isinstance(fields, dict):
        raise ValueError("an entry is not a mapping")
    named = fields.get("process_group")
    if not isinstance(named, list) or len(named) != 2 or not isinstance(named[0], str):
        raise ValueError('an entry needs "process_group", a name and a description')
    group = _text(named[0])
    dump.descriptions[group] = _text(named[1])
    if "pg_id" in fields:
        dump.ids[group] = _number(fields["pg_id"], "pg_id")

    def number(key: str, default: int | None = None) -> int:
        value = fields.get(key)
        return _number(default if value is None else value, key)

    name = _text(fields.get("profiling_name")).rpartition(":")[2] or "unknown"
    pair = _PAIR.match(name)
    bare = name.replace("_", "")
    op = pair[1] if pair else next((_OPS[key] for key in _OPS if key in bare), name.strip("_"))
    state = _text(fields.get("state")).lower()
    ended_ns = max(number("time_discovered_completed_ns", 0), 0)
    if (created_ns := number("time_created_ns")) <= 0:
        raise ValueError('"time_created_ns" must be positive')
    return Entry(
        group=group,
        op=sys.intern(op),
        seq=number("p2p_seq_id", 0) if pair else number("collective_seq_id"),
        peer=int(pair[2]) if pair and pair[2] else None,
        shape=_shape(fields) if op in ("all_reduce", "broadcast") else "",
        created_ns=created_ns,
        ended_ns=ended_ns,
        timeout_ns=min(max(number("timeout_ms", _DEFAULT_TIMEOUT_MS), 1), 10**9) * 10**6,
        started=state == "started",
        finished=state == "completed" or fields.get("retired") in (True, "true"),
    )


def _join_batches(entries: list[Entry]) -> list[Entry]:
    """The sends and receives of a batch never finish: the `coalesced` entry after them does."""
    batches: dict[tuple[str, int], Entry] = {}
    sizes = Counter((each.group, each.seq) for each in entries if each.paired)
    kept = []
    for entry in entries:
        if entry.op != "coalesced":
            kept.append(entry)
        elif kept and kept[-1].paired and kept[-1].group == entry.group:
            batches[entry.group, kept[-1].seq] = entry
    batching = {group for group, _ in batches} | {group for (group, _), n in sizes.items() if n > 1}
    for entry in kept:
        if entry.paired and (batch := batches.get((entry.group, entry.seq))):
            entry.started, entry.finished = batch.started, batch.finished
        elif entry.paired and entry.group in batching:  # the dump has only unfinished entries
            entry.finished = True
    return kept


def _shape(fields: dict[object, object]) -> str:
    """Of its first tensor."""
    sizes, types = fields.get("input_sizes"), fields.get("input_dtypes")
    if not (isinstance(sizes, list) and sizes and isinstance(sizes[0], list)):
        return ""
    kind = _text(types[0]) if isinstance(types, list) and types else ""
    return sys.intern(f"{kind}{[_number(each, 'input_sizes') for each in sizes[0][:8]]}")


@functools.lru_cache(maxsize=256)
def _members(listed: str) -> tuple[int, ...]:
    """In the group's own order."""
    members = tuple(map(int, re.findall(r"[0-9]{1,9}", listed)))
    return members if members and max(members) < _MOST_RANKS else ()


def _table(value: object) -> list[tuple[str, dict[object, object]]]:
    if not isinstance(value, dict):
        return []
    if len(value) > _MOST_GROUPS:
        raise ValueError(f"it has over {_MOST_GROUPS:,} process groups")
    return [(_text(key), each) for key, each in value.items() if isinstance(each, dict)]


def _text(value: object) -> str:
    text = value[:100] if isinstance(value, str) else ""
    return sys.intern(text.encode("utf-8", "backslashreplace").decode())


def _number(value: object, key: str) -> int:
    if (isinstance(value, str) and re.fullmatch(r" ?-?[0-9]{1,19} ?", value)) or (
        isinstance(value, float) and value.is_integer()
    ):
        value = int(value)
    if type(value) is not int or abs(value) >= 1 << 62:
        raise ValueError(f'"{key}" must be a whole number')
    return value
