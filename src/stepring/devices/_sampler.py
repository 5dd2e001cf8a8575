"""Reads each source on a thread of its own, so that none can hold up another, or the drain."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from stepring import _core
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
        self._joined = self._counted = time.monotonic()
        _start_thread("sampler", self._begin)

    def follow(self, stream: str) -> None:
        """A process has joined this flusher."""
        self._writers[stream] = _core.Walk(self._config.run_path, stream)
        self._joined = time.monotonic()

    def fresh(self) -> "list[tuple[str, Metric, dict[str, str], float]]":
        return [] if self._store is None else self._store.fresh()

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
            openers = source_openers(sampling, self._find_ranks, self._warn)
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
        while not self._stopped.wait(due - time.monotonic()):
            try:
                if (source := source or opener()) is None:
                    return
                readings = source.read()
                if not self._stopped.is_set():
                    pids = {str(each.rank): each.pid for each in self._ranks}
                    store.add(number, readings, source.units, pids)
                # A slow source rests too, or it would be asked without a break.
                pause, due = interval, max(due + interval, time.monotonic() + interval / 2)
            except Exception as error:
                self._warn_once(
                    f"source {name}", f"the samples of {name} have a gap: {_cause(error)}."
                )
                due = time.monotonic() + pause
                pause = min(2 * pause, max(interval, _LONGEST_BACK_OFF_S))
        if source is not None:
            with contextlib.suppress(Exception):
                source.close()

    def _find_ranks(self) -> "list[Rank]":
        from stepring.devices._source import Rank

        now = time.monotonic()
        if now - self._joined > _NEW_PROCESS_S and now - self._counted < _RECOUNT_S:
            return self._ranks
        self._counted = now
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
        self._ranks = list(ranks.values())
        return self._ranks

    def _warn(self, problem: str) -> None:
        self._warn_once(problem, f"{clause(problem)}.")


def _start_thread(name: str, target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name=f"stepring-{name}", daemon=True).start()


def _cause(error: Exception) -> str:
    return clause(error)[:300] or type(error).__name__
