"""Writes the run of a data-parallel job whose ranks wait for each other, with chosen delays."""

import contextlib
import random

from support.jobs import Script

WORK = {"DATA": 0.002, "FORWARD": 0.03, "BACKWARD": 0.05, "OPTIMIZER": 0.008}
STEP_S = sum(WORK.values())
FOREVER = float("inf")


class Job:
    """`delay(rank, step, phase)` gives extra seconds. Ranks meet at the end of the phase `sync`."""

    def __init__(self, path, ranks=2, *, start=0.0, skew=0.0, about=None, seed=0, hosts=None):
        """`hosts` gives each rank's host, and how far ahead its clock is."""
        hosts = hosts or [(f"node-{rank}", skew * rank) for rank in range(ranks)]
        ranks = len(hosts)
        self.now = [start + 1.0] * ranks
        self.heard = {}
        self._skews = [ahead for _, ahead in hosts]
        self._random = random.Random(seed)
        self.scripts = [
            Script(path, start + ahead, rank, **{"host.name": host}, **about or {})
            for rank, (host, ahead) in enumerate(hosts)
        ]

    def emit(self, rank, name, step=None, **more):
        if self.now[rank] < FOREVER:
            self.scripts[rank].emit(self.now[rank] + self._skews[rank], name, step, **more)
            self.heard[rank] = self.now[rank]

    def everyone(self, name, step=None):
        for rank in range(len(self.now)):
            self.emit(rank, name, step)

    @contextlib.contextmanager
    def span(self, name, step=None, shown=True):
        if shown:
            self.everyone(f"{name}_START", step)
        yield
        if shown:
            self.everyone(f"{name}_END")

    def train(self, steps, delay=lambda *_: 0, *, work=WORK, sync="BACKWARD", shown=WORK):
        def do(phase, step):
            with self.span(phase, shown=phase in shown):
                for rank in range(len(self.now)):
                    usual = work[phase] * self._random.uniform(0.97, 1.03)
                    self.now[rank] += usual + delay(rank, step, phase)
                if phase == sync:
                    self.now = [max(self.now)] * len(self.now)

        for step in steps:
            do("DATA", step)
            with self.span("BATCH", step):
                for phase in list(work)[1:]:
                    do(phase, step)
        return self

    def save(self, *seconds):
        """A checkpoint on the first ranks, taking each so long."""
        for rank, each in enumerate(seconds):
            self.emit(rank, "CHECKPOINT_START")
            self.now[rank] += each
            self.emit(rank, "CHECKPOINT_END")
        return self

    def finish(self):
        for rank in range(len(self.now)):
            self.emit(rank, "PROCESS_END", **{"stepring.outcome": "finished"})
        self.commit()

    def time_out(self, rank, after):
        """`rank` gives up waiting, and the launcher kills the others."""
        end = self.heard[rank] + after
        self.now = [end + 0.5 * (each != rank) for each in range(len(self.now))]
        failure = {"exception.type": "RuntimeError", "stepring.exception": 1}
        self.emit(rank, "EXCEPTION_DETECTED", **failure)
        self.emit(rank, "PROCESS_END", **failure, **{"stepring.outcome": "failed"})
        for other in set(range(len(self.now))) - {rank}:
            self.emit(other, "PROCESS_LOST")
        self.commit()

    def kill(self, rank, noticed=0.02):
        """`rank` dies, and the others raise."""
        self.now = [
            max(self.now) + 0.01 + noticed * (each != rank) for each in range(len(self.now))
        ]
        self.emit(rank, "PROCESS_LOST")
        failure = {"exception.type": "RuntimeError", "stepring.exception": 1}
        for other in set(range(len(self.now))) - {rank}:
            self.emit(other, "EXCEPTION_DETECTED", **failure)
            self.emit(other, "PROCESS_END", **failure, **{"stepring.outcome": "failed"})
        self.commit()
        return self

    def commit(self):
        for script in self.scripts:
            script.appender.commit()
