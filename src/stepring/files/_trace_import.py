"""Gathers the lines of DFTracer files, works out who is who, and writes their journals."""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from stepring import _core
from stepring._core import YEAR_NS, Slice
from stepring.files._dates import doubt_about
from stepring.files._json_lines import PlainDecoder
from stepring.files._trace_lines import TraceReader
from stepring.files._trace_process import TraceProcess
from stepring.files._values import MAX_NS, MAX_US, NO_BOUND, Fields, remembered_id32

_RANK_IN_NAME = re.compile(r"(?<![0-9])([0-9]{1,9})-of-([0-9]{1,9})(?![0-9])", re.IGNORECASE)

_Microseconds = Annotated[int, Meta(ge=0, le=MAX_US)] | Annotated[float, Meta(ge=0, le=MAX_US)]


class _PlainLine(msgspec.Struct, forbid_unknown_fields=True, gc=False, kw_only=True):
    """A line as DFTracer writes it. `TraceReader` reads any other."""

    id: Any = None
    name: Annotated[str, Meta(min_length=1)]
    cat: str = ""
    pid: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
    tid: int | str = 0
    ts: _Microseconds | None = None
    dur: _Microseconds | None = None
    ph: Literal["X", "i", "I", "M"]
    args: dict[str, Any] | None = None


class _ImportedProcess(TraceProcess):
    def __init__(self, key: tuple[str, int], number: int, path: str) -> None:
        super().__init__(key)
        self.number, self.path = number, path
        self.stream = f"d{number:019x}"
        self.size: str | None = None
        self.closed = False  # by a bracket
        self.left_out = False  # of the end marks that others in its file have

    @property
    def first_ns(self) -> int:
        return self.spans.first_ns or 0

    @property
    def whole(self) -> bool:
        """Whether it was written to the end. Some versions write no bracket, and some no marks."""
        if self.end is not None or self.closed:
            return not self.left_out
        return self.start is None and self.spans.has("TRAINING")  # which is written as it ends

    @property
    def cut_off(self) -> bool:
        if self.exported:  # perhaps while it ran
            return self.end is None and not self.closed
        return not self.whole and (self.start is not None or self.left_out)


class TraceImport:
    def __init__(self, counts: Counter[str], warn: Callable[[str], None]) -> None:
        self._counts, self._warn = counts, warn
        self._reader = TraceReader()
        self._lines = _core.TraceLines(self._reader.words, _PlainLine, remembered_id32)
        self._plain = PlainDecoder(_PlainLine, "time_ns")
        self._processes: list[_ImportedProcess] = []
        self._latest: dict[object, _ImportedProcess] = {}
        self._lives: dict[object, _ImportedProcess] = {}  # a file may be given twice
        self._unclosed: set[_ImportedProcess] = set()
        self._path = ""
        self._named: re.Match[str] | None = None

    def begin_file(self, path: str) -> None:
        self._path, self._named = path, _RANK_IN_NAME.search(os.path.basename(path))
        self.bracket(closing=False)

    def bracket(self, *, closing: bool) -> None:
        if closing:
            marks_ends = any(each.end or each.exported for each in self._unclosed)
            for process in self._unclosed:
                process.closed, process.left_out = True, marks_ends and process.end is None
        self._unclosed = set()
        self._lines.follow_none()  # so that the next line of each comes to `add`

    def take(self, block: bytes, at: int, number: int) -> tuple[int, int]:
        return self._lines.take(block, at, number, self._plain.decode)

    def add(self, fields: Fields) -> None:
        """Raises ValueError."""
        line = self._reader.read(fields)
        key = self._named and self._named[1], line.process
        process = self._latest.get(key)
        if process is not None and line.span is not None and process.is_over_at(line):
            process = self._lives.get((key, line.span.start_ns))
        if process is None:
            process = _ImportedProcess(line.process, len(self._processes), self._path)
            self._processes.append(process)
        self._latest[key] = process
        self._unclosed.add(process)
        if (span := process.note(line)) is not None:
            self._lines.add(process.number, span, fields.get("id"))
        elif process.start is not None:
            self._lives[key, process.start.start_ns] = process
        if self._named:
            process.rank, process.size = int(self._named[1]), self._named[2]
        self._lines.follow(*line.process, process.number, process.spans)
        self._plain.learn(fields)

    def write(self, run_path: str) -> None:
        processes = [each for each in self._processes if each.spans.first_ns is not None]
        marks = [mark.start_ns for each in processes for mark in (each.start, each.end) if mark]
        middle_ns = self._lines.middle_ns(marks)
        first_ns, last_ns = MAX_NS, 0
        assigned = self._assign_ranks(processes)
        for process in processes:
            rank, parent = assigned[process]
            about = process.about(process.stream, self._reader.host(process.key))
            if process.size is not None and not process.exported:
                about["stepring.world_size"] = process.size
            if parent is not None and not process.exported:
                about["stepring.parent"] = parent.stream
            appender = _core.Appender(run_path, process.stream, about | {".imported": ""}, NO_BOUND)
            child = process.exported.child if process.exported else parent is not None
            appender.describe(rank=rank, child=child)
            self._fill(appender, process, middle_ns)
            if appender.cursor:
                first_ns = min(first_ns, max(process.first_ns, middle_ns - YEAR_NS))
                last_ns = max(last_ns, appender.latest_ns)
            if process.cut_off and not child:
                self._counts["cut_off"] += 1
                self._warn(f"{process.path}: the trace of rank {rank} stops before its end")
        trainers = [each for each in processes if each.spans.has("BATCH") and not each.exported]
        if trainers and not any(each.spans.has("DATA") for each in trainers):
            self._counts["no_fetches"] += 1
            self._warn("no trace has fetch events, so the waits for input are unknown")
        if doubt := doubt_about("ts", "microseconds", first_ns, last_ns):
            self._counts["misdated"] += 1
            self._warn(f'{doubt}, with "dur" alike')

    def _fill(self, appender: _core.Appender, process: _ImportedProcess, middle_ns: int) -> None:
        def if_plausible(mark: Slice | None) -> Slice | None:
            if mark is None or not middle_ns or abs(mark.start_ns - middle_ns) <= YEAR_NS:
                return mark
            tell_of_misdated(mark)
            return None

        def tell_of_misdated(span: Slice) -> None:
            self._counts["bad_records"] += 1
            self._warn(
                f"{process.path}: {span.name[:80]} at ts {span.start_ns // 1000} is over a year"
                " from the other lines. Is it in microseconds?"
            )

        process.start, process.end = if_plausible(process.start), if_plausible(process.end)
        begin = functools.partial(process.write_start, appender)
        self._counts["doubled"] += self._lines.write(
            process.number, process.spans, middle_ns, appender, begin, tell_of_misdated
        )
        if appender.cursor == 0:
            if (mark := process.start or process.end) is None:
                return
            process.write_start(appender, mark.start_ns)
        process.write_ends(appender)
        if process.whole:
            process.write_end(appender)
        appender.commit()
        self._counts["events"] += appender.cursor

    def _assign_ranks(
        self, processes: list[_ImportedProcess]
    ) -> dict[_ImportedProcess, tuple[int, _ImportedProcess | None]]:
        """The rank of each and, for a worker or a launcher, the process that is that rank."""
        processes = sorted(processes, key=lambda each: each.first_ns)
        by_key = {each.key: each for each in processes}
        leaders = _rank_processes(processes, by_key)
        ranks = {each: each.rank for each in leaders if each.rank is not None}
        taken = set(ranks.values())
        free = (rank for rank in range(len(leaders)) if rank not in taken)
        unnamed = [each for each in leaders if each.rank is None]
        unnamed.sort(key=lambda each: (self._reader.host(each.key) or each.key[0], each.key[1]))
        ranks |= zip(unnamed, free, strict=False)

        of_rank = {rank: each for each, rank in ranks.items()}
        of_host = {each.key[0]: each for each in reversed(ranks)}
        assigned: dict[_ImportedProcess, tuple[int, _ImportedProcess | None]] = {}
        for each in processes:
            if each in ranks:
                assigned[each] = ranks[each], None
                continue
            ancestor = next((up for up in _ancestors(each, by_key) if up in ranks), None)
            named = None if each.rank is None else of_rank.get(each.rank)
            parent = ancestor or named or of_host.get(each.key[0]) or leaders[0]
            assigned[each] = ranks[parent], parent
        return assigned


def _ancestors(
    process: _ImportedProcess, by_key: dict[tuple[str, int], _ImportedProcess]
) -> Iterator[_ImportedProcess]:
    for _ in range(16):  # pids can be used again, so this may be a loop
        parent = by_key.get((process.key[0], -1 if process.parent is None else process.parent))
        if parent is None or parent is process:
            return
        yield (process := parent)


def _rank_processes(
    processes: list[_ImportedProcess], by_key: dict[tuple[str, int], _ImportedProcess]
) -> list[_ImportedProcess]:
    """Those that are ranks: they train, or would have if they had lived."""
    leaders = [each for each in processes if each.trains]
    launchers = {(each.key[0], each.parent) for each in leaders if each.parent is not None}
    named, any_trains = {each.rank for each in leaders}, bool(leaders)
    for each in processes:
        if each.trains:
            continue
        if each.rank is not None:
            leads = each.rank not in named
            named.add(each.rank)
        elif any_trains:
            leads = (each.key[0], each.parent) in launchers
        else:
            leads = next(_ancestors(each, by_key), None) is None
        if leads:
            leaders.append(each)
    return leaders or processes[:1]
