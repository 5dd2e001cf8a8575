"""Writes samples whose every time and value is chosen by the test."""

import itertools
import os

from stepring import _core
from stepring.model._device_metrics import describe
from support.jobs import T0, Script

_streams = itertools.count()


class Meter:
    """One flusher's samples of one host. Times are seconds, as for `Script`."""

    def __init__(self, path, host="a", **about):
        about |= {"host.name": host, ".interval_ns": str(10**9), ".longest_gap_ns": str(5 * 10**9)}
        self.host = host
        self.appender = _core.Appender(
            os.path.join(path, "samples"), f"f{next(_streams):019x}", about, 1 << 30
        )
        self.defined = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.appender.commit()

    def gpu(self, at, index=0, **values):
        labels = {"platform": "nvidia", "gpu_index": str(index), "gpu_model_name": "H100"}
        self.add(at, "gpu", labels | {"gpu_uuid": f"GPU-{self.host}-{index}"}, values)

    def link(self, at, device="rdmap0", **values):
        self.add(at, "link", {"platform": "efa", "device": device, "port": "1"}, values)

    def rank(self, at, rank=0, **values):
        self.add(at, "rank", {"platform": "host", "rank": str(rank)}, values)

    def add(self, at, kind, labels, values):
        time_ns = T0 + round(at * 1e9)
        for name in values.keys() - self.defined:
            self.defined.add(name)
            unit, _, how = describe(name)
            self.appender.add(time_ns, "METRIC", None, {"name": name, "unit": unit, "kind": how})
        self.appender.add(
            time_ns, kind, None, labels | {"hostname": self.host} | values, sample=True
        )


def on(host, gpus):
    """The description of a `Script` that runs on these GPUs of a host."""
    return {"host.name": host, "stepring.visible_devices": str(gpus)}


def restarted_job(path, **about):
    """Two ranks on GPUs 2 and 0 of three, at 100 W each. Rank 0's GPU is hot from 10 s to 20 s.

    They fail at 32 s, 2 s after their last step, start again at 40 s, take 4 s to begin, and do 5
    steps again. Nothing is sampled between the attempts.
    """
    for rank, gpu in enumerate((2, 0)):
        with Script(path, 0, rank, **on("a", gpu), **about) as process:
            process.batches(0, *range(31))
            process.end(32, "failed")
        with Script(path, 40, rank, **on("a", gpu), **about) as process:
            process.batches(25, *range(44, 61))
            process.end(60)
    for life in (range(33), range(40, 62)):
        with Meter(path) as meter:
            for at in life:
                for gpu in range(3):
                    hot = gpu == 2 and 10 <= at < 20
                    meter.gpu(
                        at,
                        gpu,
                        nvidia_power_usage=100,
                        nvidia_energy_consumption=7 + at * 1e-4,
                        nvidia_temperature=90 if hot else 60 + gpu,
                        nvidia_gpu_utilization=(95 - at % 5 - gpu) * (gpu != 1),
                        nvidia_throttle_status=int(hot),
                        nvidia_xid_errors=79 * (gpu == 2 and at > 30),
                    )
                meter.link(at, efa_tx_bytes=at * 1000, efa_rx_drops=3 * min(max(at - 10, 0), 10))
                for rank in range(2):
                    meter.rank(at, rank, rank_cpu_utilization=100 + 50 * rank)
