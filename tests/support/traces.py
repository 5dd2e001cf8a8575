"""Writes DFTracer traces in the shape that DLIO gives them."""

import gzip
import json
from pathlib import Path

from support.jobs import T0

OLDER = {
    "TRAINING": ("dlio_benchmark", "DLIOBenchmark.run"),
    "EPOCH": ("dlio_benchmark", "DLIOBenchmark._train"),
    "DATA": ("data_loader", "loop.iter"),
    "BATCH": ("ai_framework", "TorchFramework.compute"),
    "CHECKPOINT": ("checkpoint", "PyTorchCheckpointing.save_checkpoint"),
}
CURRENT = {
    "TRAINING": ("pipeline", "train"),
    "EPOCH": ("pipeline", "epoch"),
    "DATA": ("dataloader", "fetch.iter"),
    "BATCH": ("compute", "compute"),
    "CHECKPOINT": ("checkpoint", "capture"),
}


class Tracer:
    """The lines of one process. Times are seconds."""

    def __init__(self, pid, host="node1", ppid=1, start=0):
        self.pid, self.hhash, self.lines = pid, sum(host.encode()) << 40, []
        self.add("dftracer", "HH", ph="M", args={"name": host, "value": self.hhash})
        self.span("dftracer", "start", start, start, ppid=ppid)

    def add(self, cat, name, args, **more):
        line = {"id": len(self.lines), "name": name, "cat": cat, "pid": self.pid, "tid": self.pid}
        self.lines.append(json.dumps(line | more | {"args": {"hhash": self.hhash} | args}))

    def span(self, cat, name, start, end, **args):
        ts, dur = T0 // 1000 + round(start * 1e6), round((end - start) * 1e6)
        self.add(cat, name, args, ts=ts, dur=dur, ph="X")

    def train(self, *namings, epochs=2, steps=3, at=1):
        """Each step waits 1 s and computes for 2 s. The wait is written after its batch."""

        def span(ours, start, end, **args):
            for names in namings or [OLDER]:
                self.span(*names[ours], start, end, **args)

        began = at
        for epoch in range(1, epochs + 1):
            for step in range(1, steps + 1):
                self.span("POSIX", "pread", at + 0.25, at + 0.5)
                self.span("compute", "forward", at + 1, at + 2)
                span("BATCH", at + 1, at + 3, epoch="0")
                span("DATA", at, at + 1, step=str(step))
                at += 3
            span("CHECKPOINT", at, at + 1)
            span("EPOCH", at - 3 * steps, at + 1, epoch=str(epoch))
            at += 1
        span("TRAINING", began, at)
        return self.end(at + 1)

    def end(self, at):
        self.span("dftracer", "end", at, at)
        return self


def save(path, *tracers):
    text = "\n".join(["[", *(line for tracer in tracers for line in tracer.lines), "]"]).encode()
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(gzip.compress(text) if path.endswith(".gz") else text)


def totals(report, rank=0):
    return {s["name"]: (s["count"], s["total_s"]) for s in report["spans"] if s["rank"] == rank}


def steps_of(run, name, rank=0):
    spans = run.spans()
    return spans["step"][(spans["name"] == name) & (spans["rank"] == rank)].tolist()


TOTALS = {
    "TRAINING": (1, 20),
    "EPOCH": (2, 20),
    "DATA": (6, 6),
    "BATCH": (6, 12),
    "FORWARD": (6, 6),
    "CHECKPOINT": (2, 2),
    "pread": (6, 1.5),
}
