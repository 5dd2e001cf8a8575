"""Adds the records of one process to its journal, each once."""

import os
from collections import deque

from stepring import _core
from stepring.serve._recent import Recent
from stepring.serve._records import NUMBERED, RECEIVED, Parcel, Record


class Stream:
    """For one thread at a time. After an OSError it is of no more use."""

    def __init__(self, run_path: str, first: Parcel, max_bytes: int) -> None:
        summary = _core.Summary(run_path, first.stream)
        summary.update()
        facts = summary.snapshot()
        # A flusher that writes into this directory, and sends here too, has stored it all already.
        self._is_ours = not facts["about"] or RECEIVED in facts["about"]
        self._before_batches = facts["first_step"] is None
        self._bad_steps = facts["losses"]["bad_steps"]
        self._appender = _core.Appender(run_path, first.stream, first.about, max_bytes)
        self._path = os.path.join(run_path, "journal", first.stream)
        self._recent_path = os.path.join(run_path, "received", first.stream)
        self._segment: str | None = None
        self._holes: deque[range] = deque(maxlen=64)  # passed over, so not resends if they come

    @property
    def ended(self) -> bool:
        return self._is_ours and self._appender.ended

    def store(self, parcel: Parcel) -> int:
        """Returns, once they are on disk, how many records came too late to be stored."""
        if not self._is_ours:
            return 0
        appender = self._appender
        before, recent, too_old = appender.cursor, None, 0
        if parcel.about[RECEIVED] == NUMBERED:
            records = sorted(parcel.records, key=lambda record: record.sequence or 0)
        else:
            recent = Recent(self._recent_path, before, appender.latest_ns)
            records, too_old = recent.sift(parcel.records)
        for record in records:
            if record.sequence is None or record.sequence >= appender.cursor:
                self._add(record)
            else:
                too_old += any(record.sequence in hole for hole in self._holes)
        if appender.cursor > before:
            appender.commit(alive_ns=0 if appender.ended else appender.latest_ns, sync=True)
            if recent is not None:
                recent.save(appender.cursor)
        self._sync_new_files()
        return too_old

    def _add(self, record: Record) -> None:
        appender = self._appender
        if record.sequence is not None and record.sequence > appender.cursor:
            self._holes.append(range(appender.cursor, record.sequence))
            appender.skip_to(record.sequence)
            self._before_batches = False
        steps_given = bool(record.state.get("steps_given"))
        if record.name == "BATCH_START" and record.step is not None:
            # HyperPod's wire has no flag. A recorder that counts for itself begins at 0.
            resumed = record.hyperpod and self._before_batches and record.step > 0
            steps_given |= record.sequence is None or resumed
            self._before_batches = False
        losses = record.state
        if record.bad_step:
            self._bad_steps += 1
            losses = losses | {"bad_steps": self._bad_steps}
        appender.describe(
            rank=record.rank, child=record.child, steps_given=steps_given or None, losses=losses
        )
        appender.add(
            record.time_ns,
            record.name,
            record.step,
            record.attributes,
            record.track,
            record.span_id,
            record.status,
        )

    def _sync_new_files(self) -> None:
        """A commit syncs only the segment that it ended in, and no directory."""
        segments = sorted(os.listdir(self._path))
        if not segments or segments[-1] == self._segment:
            return
        paths = [f"{self._path}/{name}" for name in segments if name >= (self._segment or "")]
        for path in [*paths, *(self._path + "/.." * up for up in range(4))]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        self._segment = segments[-1]
