"""Watches one helper's ranks, and ends them on the job's verdict."""

import shlex
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepring import _core
from stepring._ids import stream_prefix
from stepring._periodic import PeriodicTask
from stepring._words import clause
from stepring.config import FlusherConfig
from stepring.flusher.watchdog._board import Board, Still
from stepring.flusher.watchdog._certainty import IN_BATCH_S, Look, is_certain, limit_s, shows_life
from stepring.flusher.watchdog._kernel import ProcessTable, kill, pid_of, say
from stepring.live import Follower
from stepring.model import SECOND
from stepring.run import Process, Use, ending_of, stacks_of

if TYPE_CHECKING:  # it loads NumPy
    from stepring.diagnosis import Standing

_INTERVAL_S = 1.0
_LONGEST_GAP_S = 4.0  # between looks. After a longer one, this helper may have been suspended.
_STALE_NS = 2 * SECOND
_STALE_JOURNAL_NS = 8 * SECOND  # it has a heartbeat every 5 s
_LEAST_SYNC_S = 2.0


class Watchdog:
    """Counts only the stillness that it has seen itself, so a new helper starts from nothing.

    `deliver` sends what the journal has, and returns within the seconds that it is given.
    """

    def __init__(
        self,
        flusher: _core.Flusher,
        config: FlusherConfig,
        deliver: Callable[[float], None],
        warn: Callable[[str], None],
    ) -> None:
        self._flusher, self._config, self._deliver, self._warn = flusher, config, deliver, warn
        self._prefix = stream_prefix(config.key)
        self._follower = Follower(config.run_path, prefix=self._prefix, live=True)
        self._whole_run = Follower(config.run_path, live=True)
        self._board = Board(config.run_path, self._prefix)
        self._records: dict[str, object] = {}
        self._looks: dict[str, Look] = {}
        self._looked_at = time.monotonic()
        self._quiet_s = 0.0
        self._said = ("", "")
        self._task = PeriodicTask("watchdog", self._turn, _INTERVAL_S)

    def stop(self) -> None:
        self._task.stop()

    def _turn(self) -> None:
        try:
            self._watch()
        except Exception as error:
            self._looks, self._quiet_s = {}, 0.0
            self._warn(f'on_hang="abort" could not look at the ranks ({clause(error)}).')

    def _watch(self) -> None:
        use = self._follower.read().use
        ranks = _present_ranks(use)
        # The helper before this one may have died between recording an abort and carrying it out.
        doomed = [each for each in ranks if ending_of(each).how == "aborted"]
        before, self._records = self._records, {each.stream: _record(each) for each in ranks}
        running = [each for each in ranks if not each.facts["ended"]]
        if any(before.get(each.stream) == self._records[each.stream] for each in running):
            condemned = self._board.condemned()
            doomed += [each for each in running if each.stream in condemned]

        if any(map(self._has_ring, doomed)):
            self._abort(use, doomed)
        elif running and before == self._records and (still := self._still(use, ranks)):
            self._board.post(still)
            if ranks[0].rank == 0 and self._quiet_s > IN_BATCH_S / 2:
                self._judge(use, ranks, still)
        else:
            self._quiet_s = 0.0
            self._board.withdraw()

    def _still(self, use: Use, ranks: list[Process]) -> list[Still]:
        """Every rank here, or none if any has shown life since the last look or has no limit."""
        self._follower.diagnose(use)
        standings, table = self._follower.prepare().standings(), ProcessTable()
        running = [each for each in ranks if not each.facts["ended"]]
        before = self._looks
        self._looks = looks = {
            each.stream: look
            for each in running
            if (look := self._look(each, standings[each.rank], table))
        }
        looked_at, self._looked_at = self._looked_at, time.monotonic()
        seconds = self._looked_at - looked_at
        limits = {
            stream: limit
            for stream, look in looks.items()
            if stream in before and not shows_life(before[stream], look, seconds)
            if (limit := limit_s(look)) is not None
        }
        if seconds > _LONGEST_GAP_S or len(limits) < len(running):
            return []
        self._quiet_s += min(seconds, 1.5 * _INTERVAL_S)
        return [
            Still(
                each.rank,
                each.stream,
                self._quiet_s,
                limits.get(each.stream, 0.0),
                standings[each.rank].steps,
                "COMM" in each.facts["last"]["open_spans"],
            )
            for each in ranks
        ]

    def _look(self, process: Process, standing: "Standing", table: ProcessTable) -> Look | None:
        """None if it is frozen, or its journal is behind: it would look just as still."""
        pulse, vitals = self._flusher.pulse(process.stream), table.vitals(process)
        if pulse is None or vitals is None or max(pulse.beat_age_ns, pulse.lag_ns) > _STALE_NS:
            return None
        if process.now_ns - process.facts["alive_ns"] > _STALE_JOURNAL_NS:
            return None
        taken = [each for each in stacks_of(process) if each.time_ns >= standing.moved_ns]
        if not taken or not pulse.stack_settled_at:
            return None
        return Look(
            standing,
            (self._records[process.stream], pulse.stack_settled_at),
            process.facts["last"]["open_spans"],
            [taken[-1].frames, *taken[-1].workers],
            vitals,
        )

    def _judge(self, use: Use, ranks: list[Process], own: list[Still]) -> None:
        size = ranks[0].world_size or max(self._whole_run.read().use.attempts[-1].ranks) + 1
        everyone = own + (self._board.others() if len(own) < size else [])
        if is_certain(everyone, size):
            self._board.condemn(each.stream for each in everyone)
            self._abort(use, ranks)
        elif len(own) < size and self._quiet_s > IN_BATCH_S:
            streams = _core.list_streams(self._config.run_path)
            if all(each.startswith(self._prefix) for each in streams):
                self._say_once(
                    ranks,
                    f'the job stands still, but on_hang="abort" can see only {len(own):,} of its'
                    f" {size:,} ranks, and so will not end it. Give all nodes one run directory.",
                )

    def _abort(self, use: Use, ranks: list[Process]) -> None:
        parents = {each.facts["process"] for each in ranks}
        workers = [p for p in use.others if p.facts["about"].get("stepring.parent") in parents]
        doomed = [each for each in (*ranks, *workers) if self._has_ring(each)]
        try:
            deadline = time.monotonic() + max(self._config.linger, _LEAST_SYNC_S)
            for each in doomed:
                self._flusher.record_abort(each.stream)
            while time.monotonic() < deadline and not all(map(self._is_recorded, doomed)):
                time.sleep(0.01)
            self._deliver(self._config.linger)
            self._say_once(
                doomed,
                'the job is hung and on_hang is "abort", so this node\'s ranks will be killed. For'
                f" the rank and the line: stepring report {shlex.quote(self._config.run_path)}",
            )
        finally:
            for each in doomed:
                kill(each)

    def _has_ring(self, process: Process) -> bool:
        """Not one that has closed its recorder, and is no longer the run's."""
        left = process.facts["last"]["name"] == "PROCESS_END"
        return not left and self._flusher.pulse(process.stream) is not None

    def _is_recorded(self, process: Process) -> bool:
        pulse = self._flusher.pulse(process.stream)
        return pulse is None or pulse.abort_recorded

    def _say_once(self, processes: list[Process], message: str) -> None:
        speaker = next(filter(pid_of, processes), None)
        if speaker is not None and (speaker.stream, message) != self._said:
            self._said = speaker.stream, message
            say(speaker, message)


def _present_ranks(use: Use) -> list[Process]:
    """In order. A node may get other ranks at a restart, and then its view has no new attempt."""
    ranks = (
        [process for _, process in sorted(use.attempts[-1].ranks.items())] if use.attempts else []
    )
    began_ns = min((each.first_ns for each in ranks if not each.facts["ended"]), default=0)
    return [each for each in ranks if not each.facts["ended"] or each.last_ns >= began_ns]


def _record(process: Process) -> object:
    """What changes as a rank goes on. A collection may be any thread's."""
    facts = process.facts
    ended = {name: sum(counts) for name, (counts, _) in facts["spans"].items() if name != "GC"}
    return ended, facts["last"]["open_spans"], facts["losses"]["dropped"], facts["ended"]
