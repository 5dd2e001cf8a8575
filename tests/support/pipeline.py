"""Writes the run of a GPipe job, with its collectives. Rank = stage * replicas + replica."""

import random

from support.jobs import Script

WORK = {"DATA": 0.001, "FORWARD": 0.01, "BACKWARD": 0.02, "OPTIMIZER": 0.004}
SEND_S, REDUCE_S = 0.001, 0.005


class Pipeline:
    """`factor(rank, step, phase)` scales work, and with the phase "COMM", a rank's transfers.

    `describe` may change a call's attributes, or give None to leave the call unrecorded.
    """

    def __init__(self, path, replicas=2, stages=2, *, noise=0.02, absent=(), describe=dict):
        self.replicas, self.stages, self.now = replicas, stages, [1.0] * (replicas * stages)
        self._noise, self._describe, self._random = noise, describe, random.Random(0)
        ranks = [rank for rank in range(len(self.now)) if rank not in absent]
        self._scripts = {rank: Script(path, 0, rank) for rank in ranks}
        for rank in ranks:
            self.emit(rank, "RANK_LAYOUT", dp=rank % replicas, pp=rank // replicas)

    def emit(self, rank, name, step=None, **attributes):
        if rank in self._scripts:
            self._scripts[rank].emit(self.now[rank], name, step, **attributes)

    def meet(self, calls, seconds):
        """`calls` has each member's attributes."""
        end = max(self.now[rank] for rank in calls) + seconds
        for rank, attributes in calls.items():
            if (described := self._describe(attributes)) is not None:
                self.emit(rank, "COMM_START", **described)
            self.now[rank] = end
            if described is not None:
                self.emit(rank, "COMM_END")

    def train(self, steps=83, factor=lambda *_: 1, microbatches=4):
        """Gives the wall time."""
        everyone, width = range(len(self.now)), self.replicas

        def work(rank, phase):
            self.emit(rank, f"{phase}_START")
            noise = self._random.gauss(1, self._noise)
            self.now[rank] += WORK[phase] * noise * factor(rank, step, phase)
            self.emit(rank, f"{phase}_END")

        def transfer(calls, seconds):
            self.meet(calls, seconds * max(factor(rank, step, "COMM") for rank in calls))

        for step in range(steps):
            for rank in everyone:
                if rank < width:
                    work(rank, "DATA")
                self.emit(rank, "BATCH_START", step)
            for phase, way in (("FORWARD", 1), ("BACKWARD", -1)):
                for rank in [*everyone[::way]] * microbatches:
                    work(rank, phase)
                    if (peer := rank + way * width) in everyone:
                        ends = {rank: ("send", peer), peer: ("recv", rank)}
                        calls = {
                            r: {"op": op, "group": "pp", "peer": p} for r, (op, p) in ends.items()
                        }
                        transfer(calls, SEND_S)
            for first in everyone[::width]:
                call = {"op": "all_reduce", "group": "dp"}
                transfer(dict.fromkeys(everyone[first : first + width], call), REDUCE_S)
            for rank in everyone:
                work(rank, "OPTIMIZER")
                self.emit(rank, "BATCH_END")
        for rank, script in self._scripts.items():
            with script:
                script.end(self.now[rank])
        return max(self.now)
