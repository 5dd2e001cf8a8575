"""One process of a DFTracer trace, and how its spans become a journal."""

from collections.abc import Iterable

from stepring import _core
from stepring.files._nesting import OPEN, Boundary, Nester, Slice
from stepring.files._trace_lines import CATEGORY, CURRENT_NAMES, OLDER_NAMES, Exported, TraceLine
from stepring.model import STATUS_NAMES

_OF_A_TRAINER = ("BATCH", "EPOCH", "TRAINING")


def meaning_of(span: Slice) -> str:
    return OLDER_NAMES.get(span.name, span.name) if CATEGORY in span.attributes else span.name


class TraceProcess:
    """Give it each line to `note` as it comes, and then each slice to `write` in order."""

    def __init__(self, key: tuple[str, int]) -> None:
        self.key = key
        self.rank: int | None = None  # as the trace gives it
        self.parent: int | None = None
        self.exported: Exported | None = None
        self.start: Slice | None = None
        self.end: Slice | None = None
        self.trains = False
        self._current: set[str] = set()  # for these, older names are a second record
        self._nester = Nester()
        self._background = 0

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
        if span.status is not None:
            self.trains |= meaning_of(span) in _OF_A_TRAINER
            if span.name in CURRENT_NAMES:
                self._current.add(span.name)
        elif span.name == "PROCESS_START":
            self.start, self.parent, self.exported = span, line.parent, line.exported
            return None
        elif span.name in ("PROCESS_END", "PROCESS_LOST"):
            self.end = span
            return None
        return span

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
        appender.add(time_ns, "PROCESS_START", None, dict(attributes))

    def write(self, appender: _core.Appender, span: Slice) -> None:
        self.write_ends(appender, span.start_ns)
        if span.status is None:
            appender.add(span.start_ns, span.name, span.step, dict(span.attributes), span.track)
            return
        ours = meaning_of(span)
        if ours != span.name and not (ours in self._current or self._nester.is_inside(span, ours)):
            del span.attributes[CATEGORY]
            span = span._replace(name=ours)
        if not self.exported:
            _rename_steps_and_epochs(span)
        if span.name == "CHECKPOINT_ASYNC":  # it nests in nothing, and nothing in it
            self._background += 1
            span = span._replace(track=self._background << 32 | span.track & 0xFFFFFFFF)
        self._add(appender, [self._nester.open(span)])

    def write_ends(self, appender: _core.Appender, until_ns: int | None = None) -> None:
        self._add(appender, self._nester.close(until_ns))

    def write_end(self, appender: _core.Appender) -> None:
        time_ns = max(appender.latest_ns, self.end.start_ns if self.end else 0)
        if self.end and self.exported:
            appender.add(time_ns, self.end.name, None, dict(self.end.attributes))
        else:
            appender.add(time_ns, "PROCESS_END", None, {"stepring.outcome": "finished"})

    def _is_left_open(self, span: Slice) -> bool:
        """The end of the process aborts it again, and a fault then says where it happened."""
        at_the_end = self.end is not None and span.end_ns >= self.end.start_ns
        return span.status == OPEN or (span.status == "aborted" and at_the_end)

    def _add(self, appender: _core.Appender, boundaries: Iterable[Boundary]) -> None:
        for opens, lane, span in boundaries:
            track = span.track ^ (lane & 0xFFFF) << 48
            span_id = span.track if span.name == "CHECKPOINT_ASYNC" else 0
            if opens:
                name = f"{span.name}_START"
                appender.add(span.start_ns, name, span.step, dict(span.attributes), track, span_id)
            elif not self._is_left_open(span):
                status = STATUS_NAMES.index(str(span.status))
                appender.add(span.end_ns, f"{span.name}_END", None, {}, track, span_id, status)


def _rename_steps_and_epochs(span: Slice) -> None:
    """A trace's steps restart each epoch, and inner spans give any epoch. Batches are counted."""
    for key in ("step", "epoch"):
        if (value := span.attributes.pop(key, None)) is not None:
            if isinstance(value, str) and value.isdecimal() and len(value) < 19:
                value = int(value)
            trusted = key == "epoch" and span.name == "EPOCH"
            span.attributes[key if trusted else f"dftracer.{key}"] = value
