"""Writes a job's dumps as a run: a COMM span for each entry, left open if it never finished."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from stepring import _core
from stepring._words import ranges
from stepring.files.dumps._dump import Dump, Entry, read_dump
from stepring.run import DUMP

_NO_BOUND = 1 << 60
_LONGEST_GROUP = 8000  # an attribute's text is cut at 8 KiB
_TRACKS = 1 << 13  # for open spans, which do not nest
_ROOTED = ("broadcast", "scatter", "reduce", "gather")  # which can finish without some members
_NEARLY = 0.9  # of a timeout


def import_dumps(
    paths: Sequence[str],
    run_path: str,
    counts: Counter[str],
    warn: Callable[[str], None],
    advance: Callable[[int], None],
) -> None:
    dumps: dict[int, Dump] = {}
    done = 0
    for path in paths:
        try:
            dump = read_dump(path)
        except ValueError as error:
            counts["bad_records"] += 1
            warn(f"{path}: left out, since {error}")
        else:
            if dumps.setdefault(dump.rank, dump) is not dump:
                raise ValueError(f"{path} is a second dump of rank {dump.rank}: give one of each")
        advance(done := done + os.path.getsize(path))
    if not dumps:
        raise ValueError("none of the Flight Recorder dumps could be read")
    job = _Job(list(dumps.values()))
    if missing := sorted(set(range(job.size)) - dumps.keys()):
        warn(f"There is no dump of rank{'s' * (len(missing) > 1)} {ranges(missing)[:200]}.")
    if not job.stopped:
        warn("The job was moving between one dump and the next, so no hang is looked for.")
    elif job.hides_sends:
        warn("Gloo's dumps leave out sends and receives, so a rank that waits in one looks idle.")
    for dump in dumps.values():
        counts["events"] += job.write(run_path, dump)


class _Job:
    def __init__(self, dumps: list[Dump]) -> None:
        self._dumps = dumps
        self._members = {name: each for dump in dumps for name, each in dump.members.items()}
        groups = {*self._members.values(), *((dump.rank,) for dump in dumps)}
        self.size = 1 + max(map(max, groups))
        for dump in dumps:
            for name, description in dump.descriptions.items():
                if description == "default_pg":
                    self._members.setdefault(name, tuple(range(self.size)))
        self._listed = {name: self._list(members) for name, members in self._members.items()}
        entries = [entry for dump in dumps for entry in dump.entries]
        self._latest = max(entries, key=lambda entry: entry.created_ns, default=None)

        self._issued: dict[str, dict[int, int]] = defaultdict(dict)  # by group and rank
        for dump, entry in self._collectives():
            issued = self._issued[entry.group]
            issued[dump.rank] = max(issued.get(dump.rank, 0), entry.seq)
        self._reached = self._reached_by_status()
        for rank, reached in self._reached.items():
            for name, seq in reached.items():
                self._issued[name][rank] = seq
        self.stopped = self._reopen_timed_out()
        self.hides_sends = not any(entry.paired for entry in entries) and any(
            dump.enqueued.get(number, 0) > self._issued[name].get(dump.rank, 0)
            for dump in dumps
            for name, number in dump.ids.items()
        )
        self._waiting = not all(entry.finished for entry in entries)
        self._timed = any(entry.started for entry in entries)

    def _collectives(self) -> Iterator[tuple[Dump, Entry]]:
        return ((dump, each) for dump in self._dumps for each in dump.entries if not each.paired)

    def _list(self, members: tuple[int, ...]) -> str:
        return "world" if len(set(members)) == self.size else ",".join(map(str, sorted(members)))

    def _reached_by_status(self) -> dict[int, dict[str, int]]:
        """Each rank's latest collective in the groups of which it has no entry."""
        # A group's number differs between ranks, but not between those that have the same numbers.
        alike = {
            (frozenset(dump.enqueued), name): number
            for dump in self._dumps
            for name, number in dump.ids.items()
        }
        highest = {name: max(issued.values()) for name, issued in self._issued.items()}
        reached: dict[int, dict[str, int]] = defaultdict(dict)
        for dump in self._dumps:
            ids, numbers = _ids_in_order(dump) | dump.ids, frozenset(dump.enqueued)
            for name in sorted(dump.members.keys() & highest.keys()):
                count = dump.enqueued.get(ids.get(name, alike.get((numbers, name), -1)), 0)
                # Sends and receives overwrite the status with their own count.
                if dump.rank not in self._issued[name] and 0 < count <= highest[name]:
                    reached[dump.rank][name] = count
        return reached

    def _reopen_timed_out(self) -> bool:
        """A call that timed out looks finished. False if the job was moving as it was dumped."""
        seen = {dump.rank for dump in self._dumps}
        common = {name: min(issued.values()) for name, issued in self._issued.items()}
        for name, issued in self._issued.items():
            lacking = seen.intersection(self._members.get(name, ())) - issued.keys()
            if lacking and max(issued.values()) == 1:  # a later one may have left the buffer
                common[name] = 0
        kinds: dict[tuple[str, int], set[tuple[str, str]]] = defaultdict(set)
        for _, entry in self._collectives():
            kinds[entry.group, entry.seq].add((entry.op, entry.shape))
        held = {dump.rank for dump, entry in self._collectives() if not entry.finished}
        lone, stopped = [], False  # finished, though a member never issued them
        for dump, entry in self._collectives():
            if not entry.finished:
                continue
            # Gloo gives no end, but it came before the file was written.
            took_ns = (entry.ended_ns or dump.written_ns) - entry.created_ns
            overdue = not 0 <= took_ns < _NEARLY * entry.timeout_ns
            if entry.ended_ns:
                entry.finished = took_ns < _NEARLY * entry.timeout_ns
            elif entry.seq == self._issued[entry.group][dump.rank]:
                entry.finished = len(kinds[entry.group, entry.seq]) == 1
            if entry.seq > common[entry.group] and not (entry.ended_ns and entry.op in _ROOTED):
                lone.append(entry)
                # A copy has a later time, and a run of finished calls is what a healthy job leaves.
                several = self._issued[entry.group][dump.rank] > common[entry.group] + 1
                stopped |= overdue and bool(entry.ended_ns or not several or dump.rank in held)
        for entry in lone if stopped else ():
            entry.finished = False
        if stopped:
            self._reopen_with_missing(seen)
        return stopped or not lone

    def _reopen_with_missing(self, seen: set[int]) -> None:
        """A rank's last call may have timed out too, for a member of which there is no dump."""
        lasts = [dump.entries[-1] for dump in self._dumps if dump.entries]
        ending = Counter((each.group, each.seq) for each in lasts if not each.paired)
        for entry in lasts:
            issued = self._issued.get(entry.group, {})
            if entry.group in self._members:
                lacks = not seen.issuperset(self._members[entry.group])
            else:
                lacks = len(issued) == 1 or len(seen) < self.size
            if lacks and not entry.ended_ns and ending[entry.group, entry.seq] == len(issued):
                entry.finished = False

    def write(self, run_path: str, dump: Dump) -> int:
        """Returns how many events it wrote."""
        entries = sorted(dump.entries, key=lambda entry: entry.created_ns)
        last = entries[-1] if entries else self._latest
        last_ns = last.created_ns if last else max(dump.written_ns, 1)
        about = {
            ".imported": "",
            DUMP: ("partial" if self.hides_sends else "stopped") if self.stopped else "moving",
            "service.instance.id": f"rank-{dump.rank}",
            "stepring.world_size": str(self.size),
        }
        appender = _core.Appender(run_path, f"d{dump.rank:019x}", about, _NO_BOUND)
        appender.describe(rank=dump.rank)
        appender.add(entries[0].created_ns if entries else last_ns, "PROCESS_START", None, {}, 1)
        for number, entry in enumerate(entries):
            attributes = self._describe(dump, entry.group) | self._of_entry(entry)
            if self._timed and not entry.started and not entry.finished:
                # Its device never came to it, so the others wait for this rank there.
                appender.add(entry.created_ns, "COMM_QUEUED", None, attributes, 1)
                continue
            track = 1 if entry.finished else (1 + number % _TRACKS) << 32 | 1
            appender.add(entry.created_ns, "COMM_START", None, attributes, track)
            if entry.finished:  # when is known only to the watchdog's 100 ms, or not at all
                appender.add(entry.created_ns, "COMM_END", None, {}, track)
        for name, seq in self._reached.get(dump.rank, {}).items():
            appender.add(last_ns, "COMM", None, self._describe(dump, name) | {"seq": seq}, 1)
        # A dump has no time of its own. If its file's cannot be right, it came of a timeout.
        timeout_ns = last.timeout_ns if last else 0
        waiting = self.stopped and self._waiting
        believed = 0 <= dump.written_ns - last_ns <= 2 * timeout_ns
        appender.commit(
            alive_ns=last_ns + waiting * (dump.written_ns - last_ns if believed else timeout_ns)
        )
        return appender.cursor

    def _describe(self, dump: Dump, name: str) -> dict[str, object]:
        attributes: dict[str, object] = {"communicator": name}
        if 0 < len(listed := self._listed.get(name, "")) <= _LONGEST_GROUP:
            attributes["group"] = listed
        if dump.descriptions.get(name, "") not in ("", "undefined", "default_pg"):
            attributes["description"] = dump.descriptions[name]
        return attributes

    def _of_entry(self, entry: Entry) -> dict[str, object]:
        if not entry.paired:
            return {"op": entry.op, "seq": entry.seq} | (
                {"shape": entry.shape} if entry.shape else {}
            )
        members = self._members.get(entry.group, ())
        known = entry.peer is not None and entry.peer < len(members)
        return {"op": entry.op} | ({"peer": members[entry.peer or 0]} if known else {})


def _ids_in_order(dump: Dump) -> dict[str, int]:
    """Groups are both named and numbered in the order of their making, unless names are hashed."""
    names = [name for name in dump.members if name.isdecimal() and len(name) < 9]
    if len(names) != len(dump.enqueued):
        return {}
    ids = dict(zip(sorted(names, key=int), sorted(dump.enqueued), strict=True))
    return ids if dump.ids.items() <= ids.items() else {}
