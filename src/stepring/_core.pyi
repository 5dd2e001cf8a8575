"""The per-batch side of the C++ core: the flusher and the readers of a journal.

A *stream* is the journal of one writing process, named by 20 hex digits. Its events are numbered
from 0; a *cursor* is the number of the first event not yet dealt with. Calls that take time
release the GIL. One object is for one thread at a time, except `Flusher`.
"""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, final, type_check_only

class NewerFormatError(ValueError):
    """The journal was written by a later release."""

def list_streams(run_path: str) -> list[str]:
    """The streams of a run directory, sorted."""

@final
class OtlpFeed:
    """Follows one stream, even while it is written, and encodes it as OTLP export requests."""

    def __init__(
        self, run_path: str, stream: str, signal: Literal["logs", "traces"], cursor: int
    ) -> None: ...
    def next(self) -> tuple[bytes, int, int] | None:
        """The next (request, items in it, cursor after it), or None if there is nothing new.

        A request is at most 1 MiB, and requests of one signal may be concatenated. It is empty,
        with no items, when the events up to the cursor gave nothing for this signal. Raises
        OSError if the journal cannot be read just now; the call may then be repeated.
        """
    def take_skipped(self) -> int:
        """How many events had left the journal before their turn, since this was last asked."""
    @property
    def caught_up(self) -> bool:
        """Whether the latest call of `next` left nothing behind."""
    @property
    def ended(self) -> bool:
        """Whether `next` has handed out the end of the process, so that no more can come."""

@final
class LineFeed:
    """Follows one stream, even while it is written, and formats it as event lines."""

    def __init__(self, run_path: str, stream: str) -> None: ...
    def next(self) -> bytes | None:
        """Some more whole lines of ASCII, or None if there is nothing new."""
    @property
    def cursor(self) -> int: ...
    @property
    def ended(self) -> bool: ...

def sweep(directory: str, timeout: float, /) -> None:
    """Drain and remove the rings that have no writer or flusher."""

@final
class Pulse:
    """What a ring says of its writer. See csrc/flusher/flusher.h."""

    beat_age_ns: int
    lag_ns: int
    stack_settled_at: int
    abort_recorded: bool

@final
class Flusher:
    """The thread that drains the rings of one directory and key. See csrc/flusher/flusher.h."""

    @staticmethod
    def serve(directory: str, key: str, claim: int | None) -> Flusher | None:
        """Start it with an inherited claim, or make one. None if there is a flusher already."""
    def wait(self, timeout: float) -> tuple[list[str], bool]:
        """The streams taken on since the last call, and whether to export at once."""
    def report_export(self, stream: str, cursor: int, rejected: int, error: str) -> None: ...
    def pulse(self, stream: str) -> Pulse | None: ...
    def record_abort(self, stream: str) -> None: ...
    def idle(self) -> bool: ...
    def retire(self) -> bool: ...
    def stop(self, timeout: float) -> bool: ...

@type_check_only
class Moment(TypedDict):
    time_ns: int
    step: int | None
    name: str
    attributes: dict[str, bool | int | float | str]
    open_spans: list[str]

@final
class Durations:
    """A distribution of nanoseconds, in bounded memory."""

    def merge(self, other: Durations) -> None: ...
    def counts_up_to(self, bounds_ns: list[int]) -> list[int]: ...
    def quantile(self, q: float) -> int | None: ...
    @property
    def count(self) -> int: ...
    @property
    def total(self) -> int: ...

@type_check_only
class Folded(TypedDict):
    """The events that are known only by their totals."""

    events: int
    from_ns: int
    until_ns: int
    from_step: int | None
    until_step: int | None

@type_check_only
class Metrics(TypedDict):
    """See csrc/spans/metrics.h. run/_metrics.py names the parts of a series."""

    series: list[tuple[str, bool, bytes, bytes, float, float, int | None, int, int, int]]
    omitted: bool
    layout: dict[str, object]
    training_ns: int

@type_check_only
class Snapshot(TypedDict):
    folded: Folded | None
    process: str
    about: dict[str, str]
    rank: int
    child: bool
    steps_given: bool
    cursor: int
    last_ns: int
    latest_step: int | None
    first_global_step: int | None
    next_global_step: int
    latest_batch_ns: int | None
    first_step: int | None
    first_ns: int | None
    alive_ns: int
    skew_ms: int
    events: int
    trailing_bytes: int
    losses: dict[str, int]
    spans: dict[str, tuple[list[int], Durations]]  # counts by status; those that ended ok
    not_ok_ns: dict[str, int]  # the time of the other spans
    single_events: dict[str, int]
    device_steps: int
    device_time: dict[str, int]  # of those steps, by the keys of DEVICE_TIME
    exceptions: list[Moment]
    stacks: list[Moment]
    metrics: Metrics
    ended: bool
    last: Moment

@final
class Summary:
    """Folds one stream into what a report needs. See csrc/spans/summary.h."""

    def __init__(self, run_path: str, stream: str) -> None: ...
    def update(self, enough_bytes: int = ...) -> bool:
        """False if nothing has changed."""
    @property
    def bytes_read(self) -> int: ...
    def snapshot(self) -> Snapshot: ...

def sum_up_durations(parts: list[Durations]) -> tuple[int, int, int | None, int | None]:
    """Of them all: the count, the total, the median and the 99th percentile."""

def update_summaries(summaries: list[Summary], enough_bytes: int) -> tuple[list[bool], int]:
    """In turn, up to `enough_bytes` in all. Whether each changed, and how many reached the end."""

def read_table(run_path: str, stream: str) -> tuple[bytes, list[str]]:
    """The rows of csrc/spans/table.h, and the names that they number."""

@final
class Tally:
    time_ns: int
    checkpoint: int
    validation: int
    input: int
    productive: int

@final
class FirstBatch:
    start_ns: int
    duration: int
    extra_batches: int
    productive: int

@final
class Timeline:
    """Sorts one rank's time into buckets. See csrc/spans/timeline.h."""

    first_batch: FirstBatch | None
    redone: Tally
    completed: Tally
    latest: Tally
    batches: Durations
    exact: bool
    highest_step: int  # -1 for none

    def __init__(self, run_path: str, stream: str, until_ns: int, done_before: int) -> None: ...
    def update(self, cursor: int) -> None: ...
    @property
    def cursor(self) -> int: ...
    def count_steps_from(self, step: int) -> int: ...

@type_check_only
class Position(TypedDict):
    key: int
    step: int  # -1 for none
    phase: int
    reached: int
    entered_ns: int
    moved_ns: int
    until_ns: int
    step_ns: int
    in_loop: bool
    training_over: bool
    at_edge: bool  # of an epoch, since its last completed step
    edge_key: int  # of the last completed step that followed such an edge
    sat_out: int  # steps that others did without it
    completed: int
    whole: bool  # no event is missing from its last completed step, or since

@final
class StepReader:
    """The steps of an attempt's ranks, a window at a time. See csrc/steps/step_reader.h."""

    def __init__(self, run_path: str, kept: dict[str, int], threads: int) -> None:
        """`kept` has the names of the operations, and the Vocabulary::Role of each."""
    def add(self, stream: str) -> None: ...
    def read(self, count: int) -> list[int]:
        """How many rows each then holds."""
    def find_leader(self, count: int) -> int: ...
    def align(self, until: int, shifts_ns: list[int]) -> bool:
        """Gives one key to steps done together. True if any moved. See uneven_inputs.h."""
    def marks(self, place: int, count: int) -> bytes:
        """The StepMark of each of one rank's first rows."""
    def gather(
        self, keys: list[int], consume: bool, out: memoryview[Any]
    ) -> tuple[bytes, bytes, bytes]:
        """Fills float32 [phase, place, key]. Gives operations, attributes and the steps' sizes."""
    def latest(self) -> tuple[bytes, bytes]:
        """The same, of each rank's last completed step and since. See `copy_latest`."""
    def texts(self) -> list[str]: ...
    def layouts(self) -> list[dict[str, int]]: ...
    def positions(self, in_pause: bool = False) -> list[Position]: ...
    def silences(self, phase: int) -> list[int]:
        """The most, over the ranks, of the longest silence in a phase and of the second longest."""
    def phases(self) -> list[tuple[str, int, bool]]:
        """Each phase's name, the standard phase that it follows, and whether it is a collective."""

@final
class FileCalls:
    """A traced process's POSIX calls. See csrc/steps/file_calls.h, which has their struct."""

    def __init__(self, run_path: str, stream: str, kinds: dict[str, int]) -> None: ...
    def between(self, from_ns: int, until_ns: int) -> bytes: ...

@final
class Replay:
    """See csrc/steps/replay.h, which has the structs of the arrays."""

    def __init__(
        self, operations: memoryview[Any], calls: memoryview[Any], places: int, steps: int
    ) -> None: ...
    def pieces(self) -> bytes: ...
    def transfers(self) -> bytes: ...
    def played(self) -> bytes: ...
    @property
    def cyclic(self) -> bool: ...
    def run(self, work: memoryview[Any], transfers: memoryview[Any]) -> bytes: ...

@final
class SampleStream:
    """One flusher's samples, indexed by time. See csrc/samples/stream.h."""

    def __init__(self, samples_path: str, stream: str) -> None: ...
    def update(self) -> None: ...
    def about(self) -> dict[str, str]: ...
    def metrics(self) -> dict[str, tuple[str, str]]:
        """The unit and kind of each."""

def fold_samples(
    streams: list[tuple[SampleStream, int]], edges: list[int], only: list[str]
) -> list[tuple[str, dict[str, str], set[str], dict[str, bytes]]]:
    """Each device's kind, labels, hosts, and tallies by metric. See csrc/samples/fold.h."""

@final
class Walk:
    """Follows who writes a stream, at next to no cost: it decodes no event."""

    def __init__(self, run_path: str, stream: str) -> None: ...
    def identify(self) -> tuple[int, bool, dict[str, str]] | None:
        """Its rank, whether it is a child, and its description. None before its first chunk."""

RECEIVED: str  # a key in the `about` of a stream that the server wrote

class MalformedError(ValueError): ...
class TooManyRecordsError(ValueError): ...

def is_traces_request(body: bytes) -> bool: ...

@final
class ReceivedStream:
    """The journal of a process that sends to the server.

    For one thread at a time. After an OSError it is of no more use; make a new one.
    """

    ours: bool  # if not, a flusher writes it, and what is received is left out
    cursor: int
    latest_ns: int
    ended: bool

    def __init__(
        self, run_path: str, stream: str, about: dict[str, str], max_bytes: int
    ) -> None: ...
    def rest(self) -> None:
        """Close its file until it is next stored to."""

def deleted_streams(streams: list[ReceivedStream]) -> list[ReceivedStream]: ...

@final
class LogsRequest:
    """An OTLP request's log records, as events. A value that is no scalar is given as None."""

    unusable: int  # records that were left out for want of a name or a time

    def __init__(self, body: bytes, max_records: int, span_id_of: Callable[[object], int]) -> None:
        """`span_id_of` is for a `span_id` that is not 16 hex digits.

        Raises MalformedError and TooManyRecordsError.
        """
    def stretches(self) -> list[tuple[int, bool, object, object, bytes, tuple[int, int]]]:
        """Records in a row from one origin.

        Each has its resource's number; whether the records are numbered; if not, their `job_name`,
        their `trace_id` and their own field for that; and their range.
        """
    def resource(self, number: int) -> tuple[int, dict[str, object]]:
        """Its rank, and its other attributes."""
    def encoded_resources(self) -> list[bytes]:
        """Each, by its number, as it came."""
    def record(self, number: int) -> tuple[int, str, int | None, dict[str, object], int, int]:
        """Its time, name, step, attributes, track and span id."""
    def store(self, batches: list[tuple[ReceivedStream, list[tuple[int, int]]]]) -> int:
        """Add ranges of records to streams, and sync those. Returns how many came too late.

        Numbered records are sorted, and resent ones left out. Others are stored as they are given.
        """

class SortError(OSError):
    """There is no room under TMPDIR for what does not fit in memory."""

YEAR_NS: int

@final
class EventLines:
    """Takes event lines in any order, and writes a stream for each process.

    A line is an instance of `shape`, whose values have been checked. `fit_id` makes a thread or
    a task of what is no 32-bit number, and `fit_span_id` an id of what is not 16 hex digits.
    """

    def __init__(
        self, shape: type, fit_id: Callable[[Any], int], fit_span_id: Callable[[object], int]
    ) -> None: ...
    def add(
        self, line: object, about: dict[str, str], state: dict[str, int], file: int, number: int
    ) -> None: ...
    def take(
        self, block: bytes, at: int, number: int, decode: Callable[[bytes], object], file: int
    ) -> tuple[int, int]:
        """Add the lines from the offset `at`, after line `number`, until `decode` refuses one.

        Returns the offset and the number that it came to.
        """
    def leave_out_misdated(self, tell: Callable[[int, int], None]) -> tuple[int, int] | None:
        """`tell` gets the file and number of each. Returns the first and last time of the rest."""
    def write(
        self,
        begin_stream: Callable[[int, bytes | None, bool, int, dict[str, str]], Appender],
        unit_and_kind: Callable[[str], tuple[str, str]],
        number_in: Callable[[str], float | None],
    ) -> dict[str, int]:
        """Returns counts. csrc/files/event_import.h describes the arguments."""

@final
class Slice:
    """A whole span or, with no `status`, a single event. A nested attribute becomes its JSON."""

    start_ns: int
    end_ns: int
    name: str
    meaning: str  # its name or, if that is an older one of DLIO's, ours
    is_span: bool
    attributes: dict[str, object]

    def __init__(
        self,
        start_ns: int,
        end_ns: int,
        name: str,
        track: int,
        step: int | None,
        status: str | None,
        attributes: dict[str, object],
    ) -> None: ...

@final
class TraceWords:
    """Puts a DFTracer trace's slices in our words, with the names of files for their hashes."""

    def name_file(self, hash: str, name: str) -> None: ...
    def translate(self, span: Slice, category: str) -> Slice: ...

@final
class TraceSpans:
    """The slices of one process. Give it each to `note`, and later to `write` in order."""

    trains: bool
    exported: bool  # by stepring
    end_ns: int | None  # of the process
    first_ns: int | None

    def has(self, meaning: str) -> bool: ...
    def note(self, span: Slice) -> None: ...
    def write(self, appender: Appender, span: Slice) -> None: ...
    def write_ends(self, appender: Appender, until_ns: int) -> None: ...

@final
class TraceLines:
    """Takes the slices of numbered processes in any order: see csrc/files/trace_import.h."""

    def __init__(self, words: TraceWords, shape: type, fit_id: Callable[[Any], int]) -> None: ...
    def add(self, process: int, span: Slice, line_id: object) -> None: ...
    def follow(self, host: str, pid: int, process: int, spans: TraceSpans) -> None: ...
    def follow_none(self) -> None: ...
    def take(
        self, block: bytes, at: int, number: int, decode: Callable[[bytes], object]
    ) -> tuple[int, int]:
        """As `EventLines.take`, for the processes that it follows. It stops at their marks too."""
    def middle_ns(self, marks: list[int]) -> int: ...
    def write(
        self,
        process: int,
        spans: TraceSpans,
        middle_ns: int,
        appender: Appender,
        begin: Callable[[int], None],
        tell_of_misdated: Callable[[Slice], None],
    ) -> int:
        """Call it in the order of the numbers. Returns how many slices were doubles."""

@final
class SliceSource:
    """A stream, with what puts it on the run's timeline and its last time there."""

    def __init__(self, run_path: str, stream: str, shift_ns: int, last_ns: int) -> None: ...

@final
class PerfettoTrace:
    """Gives `write` the bytes of a trace: see csrc/files/perfetto.h."""

    def __init__(self, write: Callable[[bytes], object]) -> None: ...
    def track(self, name: str, parent: int, order: int, unit: str | None) -> int:
        """A `parent` of 0 is none. With a `unit`, it is a track for `count`."""
    def count(self, track: int, time_ns: int, value: float) -> None: ...
    def add_row(self, title: str, parent: int, order: int, slices: list[Slice]) -> None: ...
    def add_process(
        self, parent: int, source: SliceSource, advance: Callable[[int], None]
    ) -> None: ...
    def flush(self) -> None: ...

def write_trace(
    source: SliceSource,
    pid: int,
    rank: int,
    first_ns: int,
    host: str,
    description: str,
    hash: Callable[[str], str],
    write: Callable[[bytes], object],
    advance: Callable[[int], None],
) -> None:
    """Give `write` a process's lines of a DFTracer trace, and `advance` counts of its events."""

@final
class Appender:
    """Writes a stream from events that come from elsewhere, or takes up one that exists.

    A stream has one at a time. After an OSError it is of no more use; make a new one.
    """

    cursor: int
    latest_ns: int
    ended: bool

    def __init__(
        self, run_path: str, stream: str, about: dict[str, str], max_bytes: int
    ) -> None: ...
    def add(
        self,
        time_ns: int,
        name: str,
        step: int | None,
        attributes: dict[str, object],
        track: int = 0,
        span_id: int = 0,
        status: int = 0,
        sample: bool = False,
    ) -> None:
        """`track` is task << 32 | thread. What is past a recorder's limits is cut and counted."""
    def describe(
        self,
        *,
        rank: int | None = None,
        child: bool | None = None,
        steps_given: bool | None = None,
        losses: dict[str, int] = ...,
    ) -> None:
        """Set what the next chunk says of the process. Counts of losses only ever go up."""
    def skip_to(self, sequence: int) -> None:
        """Leave a gap, which readers count as missing events."""
    def commit(self, *, alive_ns: int = 0) -> None:
        """Write what has been added; with `alive_ns`, also that the process was alive then."""
