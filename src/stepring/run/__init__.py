"""Opens a run directory: its processes, attempts, spans and samples. It needs no NumPy."""

from stepring.run._attempts import DUMP, Attempt, Use, split_uses
from stepring.run._clocks import clock_notes, host_offsets
from stepring.run._counts import (
    GAPS,
    IMPORT_COUNTS,
    IMPORT_NOTES,
    count_events,
    import_doubts,
    import_notes,
)
from stepring.run._directory import find_run, is_run
from stepring.run._endings import Ending, ending_of
from stepring.run._exits import note_failed_command
from stepring.run._lags import written_ns
from stepring.run._metrics import WORK, Part, Series, logged_by
from stepring.run._processes import NUMBERED, UNNUMBERED, Process
from stepring.run._progress import listening, tell
from stepring.run._reader import RunError, RunReader, RunState, reading_journal
from stepring.run._rings import Rings
from stepring.run._samples import Folded, Labels, Samples, Tally, device_order
from stepring.run._spans import span_columns, span_rows
from stepring.run._stacks import TakenStack, frames_of, stack_notes, stacks_of

__all__ = [
    "DUMP",
    "GAPS",
    "IMPORT_COUNTS",
    "IMPORT_NOTES",
    "NUMBERED",
    "UNNUMBERED",
    "WORK",
    "Attempt",
    "Ending",
    "Folded",
    "Labels",
    "Part",
    "Process",
    "Rings",
    "RunError",
    "RunReader",
    "RunState",
    "Samples",
    "Series",
    "TakenStack",
    "Tally",
    "Use",
    "clock_notes",
    "count_events",
    "device_order",
    "ending_of",
    "find_run",
    "frames_of",
    "host_offsets",
    "import_doubts",
    "import_notes",
    "is_run",
    "listening",
    "logged_by",
    "note_failed_command",
    "reading_journal",
    "span_columns",
    "span_rows",
    "split_uses",
    "stack_notes",
    "stacks_of",
    "tell",
    "written_ns",
]
