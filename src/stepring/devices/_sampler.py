"""Reads each source on a thread of its own, so that none can hold up another, or the drain."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from stepring import _core
from stepring._ids import namespace
from stepring._words import clause
from stepring.config import FlusherConfig, SamplingConfig

if TYPE_CHECKING:
    from stepring.devices._source import Rank, Source
    from stepring.devices._store import SampleStore
    from stepring.model import Metric

_LATEST_FIRST_S = 1.0
_LONGEST_BACK_OFF_S = 30.0
_NEW_PROCESS_S = 30.0  # a process is looked at each time for this long: it may yet learn its rank
_RECOUNT_S = 10.0
_LAST_READING_S = 0.2
_LONGEST_TURN_S = 0.02


class Sampler:
    """Loads nothing until the first sample is due. `warn_once` takes a topic and a problem."""

    def __init__(
        self, config: FlusherConfig, sampling: SamplingConfig, warn_once: Callable[[str, str], None]
    ) -> None:
        self._config = config
        self._sampling = sampling
        self._warn_once = warn_once
        self._stopped = threading.Event()
        self._store: SampleStore | None = None
        self._writers: dict[str, _core.Walk] = {}
        self._ranks: list[Rank] = []
        self._joined, self._counted = time.monotonic(), 0.0
        self._counting, self._turn = threading.Lock(), threading.Lock()
        self._namespace = namespace("pid")
        self._last_readings: list[Callable[[], None]] = []
        _start_thread("sampler", self._begin)

    def follow(self, stream: str) -> None:
        """A process has joined this flusher."""
        self._writers[stream] = _core.Walk(self._config.run_path, stream)
        self._joined = time.monotonic()

    def fresh(self) -> "list[tuple[str, Metric, dict[str, str], float]]":
        return [] if self._store is None else self._store.fresh()

    def ranks_ended(self) -> None:
        """Reads what may show why they did, and waits only briefly for that."""
        threads = [_start_thread("last-reading", each) for each in self._last_readings]
        deadline = time.monotonic() + _LAST_READING_S
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def stop(self) -> None:
        """Waits for no source: one may hang for ever."""
        self._stopped.set()

    def _begin(self) -> None:
        config, sampling = self._config, self._sampling
        if self._stopped.wait(min(sampling.interval, _LATEST_FIRST_S)):
            return
        try:
            from stepring.devices._sources import source_openers
            from stepring.devices._store import SampleStore

            self._store = store = SampleStore(
                config.run_path, config.key, sampling.interval, sampling.max_bytes
            )
            openers = source_openers(sampling, config.run_path, self._find_ranks, self._warn)
            for number, (name, opener) in enumerate(openers):
                _start_thread(name, self._sample, store, number, name, opener)
        except Exception as error:
            self._warn(f"devices are not sampled: {_cause(error)}")

    def _sample(
        self, store: "SampleStore", number: int, name: str, opener: "Callable[[], Source | None]"
    ) -> None:
        interval = self._sampling.interval
        source: Source | None = None
        pause, due = interval, time.monotonic()
        reading = threading.Lock()

        def take(source: "Source", *, last: bool = False) -> None:
            with reading:
                readings = source.read_all() if last else source.read()
                if readings and not self._stopped.is_set():
                    ranks = [] if source.outlives_ranks else self._ranks
                    pids = {str(each.rank): each.pid for each in ranks}
                    store.add(number, readings, source.units, pids)

        def take_last() -> None:
            with contextlib.suppress(Exception):
                if source is not None:
                    take(source, last=True)

        while not self._stopped.wait(due - time.monotonic()):
            try:
                if source is None:
                    if (source := opener()) is None:
                        return
                    if source.outlives_ranks:
                        self._last_readings.append(take_last)
                with self._in_turn():
                    take(source)
                rest = min(source.sooner or interval, interval)
                # A slow source rests too, or it would be asked without a break.
                pause, due = interval, max(due + rest, time.monotonic() + rest / 2)
            except Exception as error:
                self._warn_once(
                    f"source {name}", f"the samples of {name} have a gap: {_cause(error)}."
                )
                due = time.monotonic() + pause
                pause = min(2 * pause, max(interval, _LONGEST_BACK_OFF_S))
        if source is not None:
            with contextlib.suppress(Exception), reading:
                source.close()

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Sources that read at once would pass the GIL back and forth at each system call."""
        held = self._turn.acquire(timeout=_LONGEST_TURN_S)
        try:
            yield
        finally:
            if held:
                self._turn.release()

    def _find_ranks(self) -> "list[Rank]":
        """For any source's thread. Only those whose pid means the same here."""
        with self._counting:
            now = time.monotonic()
            new = now - self._joined < _NEW_PROCESS_S
            rest = 0.9 * min(self._sampling.interval, 1) if new else _RECOUNT_S
            if now - self._counted >= rest:
                self._counted, self._ranks = now, list(filter(self._is_visible, self._count()))
            return self._ranks

    def _is_visible(self, rank: "Rank") -> bool:
        if rank.about.get("stepring.pid_namespace", self._namespace) == self._namespace:
            return rank.pid > 0
        self._warn(
            f"rank {rank.rank}'s CPU, memory and I/O are not sampled: it is in another PID"
            " namespace than the flusher. Give each container its own shm_dir"
        )
        return False

    def _count(self) -> "list[Rank]":
        from stepring.devices._source import Rank

        ranks: dict[int, Rank] = {}
        place = os.path.join(self._config.directory, f"stepring-{self._config.key}")
        # In order of joining, so that a rank takes the place of its launcher.
        for stream, walk in self._writers.copy().items():
            if not os.path.exists(f"{place}-{stream}.ring"):
                self._writers.pop(stream, None)
            elif (identity := walk.identify()) is not None:
                rank, child, about = identity
                if not child:
                    ranks[rank] = Rank(rank, int(about["process.pid"]), about)
        return list(ranks.values())

    def _warn(self, problem: str) -> None:
        self._warn_once(problem, f"{clause(problem)}.")


def _start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"stepring-{name}", daemon=True)
    thread.start()
    return thread


def _cause(error: Exception) -> str:
    return clause(error)[:300] or type(error).__name__
