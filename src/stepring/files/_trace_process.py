"""One process of a DFTracer trace, and how its journal begins and ends."""

from stepring import _core
from stepring._core import Slice
from stepring.files._trace_lines import Exported, TraceLine

_FOR_EVER = (1 << 63) - 1


class TraceProcess:
    """Give it each line to `note` as it comes, and then each slice to `write` in order."""

    def __init__(self, key: tuple[str, int]) -> None:
        self.key = key
        self.rank: int | None = None  # as the trace gives it
        self.parent: int | None = None
        self.exported: Exported | None = None
        self.start: Slice | None = None
        self._end: Slice | None = None
        self.spans = _core.TraceSpans()

    @property
    def trains(self) -> bool:
        return self.spans.trains

    @trains.setter
    def trains(self, trains: bool) -> None:
        self.spans.trains = trains

    @property
    def end(self) -> Slice | None:
        return self._end

    @end.setter
    def end(self, mark: Slice | None) -> None:
        self._end, self.spans.end_ns = mark, mark.start_ns if mark else None

    def is_over_at(self, line: TraceLine) -> bool:
        """Whether `line` begins another process with the same pid."""
        if line.span is None or line.span.name != "PROCESS_START" or self.start is None:
            return False
        return line.span.start_ns != self.start.start_ns

    def note(self, line: TraceLine) -> Slice | None:
        """Return what is to be written later."""
        self.rank = self.rank if line.rank is None else line.rank
        if (span := line.span) is None:
            return None
        self.spans.note(span)
        mark = None if span.is_span else span.name
        if mark == "PROCESS_START":
            self.start, self.parent, self.exported = span, line.parent, line.exported
            self.spans.exported = line.exported is not None
        elif mark in ("PROCESS_END", "PROCESS_LOST"):
            self.end = span
        else:
            return span
        return None

    def about(self, stream: str, host: str | None) -> dict[str, str]:
        about = {"service.instance.id": stream, "process.pid": str(self.key[1])}
        if host is not None:
            about["host.name"] = host
        return about | (self.exported.resource if self.exported else {})

    def write_start(self, appender: _core.Appender, first_ns: int) -> None:
        """`first_ns` is the start of its earliest slice."""
        attributes = self.start.attributes if self.start and self.exported else {}
        time_ns = min(first_ns, self.start.start_ns) if self.start else first_ns
        if self.exported:
            losses = self.exported.losses
            appender.skip_to(losses.get("missing", 0) + losses.get("trimmed", 0))
            appender.describe(steps_given=self.exported.steps_given, losses=losses)
        appender.add(time_ns, "PROCESS_START", None, attributes)

    def write(self, appender: _core.Appender, span: Slice) -> None:
        self.spans.write(appender, span)

    def write_ends(self, appender: _core.Appender, until_ns: int = _FOR_EVER) -> None:
        self.spans.write_ends(appender, until_ns)

    def write_end(self, appender: _core.Appender) -> None:
        time_ns = max(appender.latest_ns, self.end.start_ns if self.end else 0)
        if self.end and self.exported:
            appender.add(time_ns, self.end.name, None, self.end.attributes)
        else:
            appender.add(time_ns, "PROCESS_END", None, {"stepring.outcome": "finished"})
