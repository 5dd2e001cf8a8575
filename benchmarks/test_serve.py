"""`stepring serve` on one core, fed by 128 nodes of 8 ranks, scraped, and diagnosing.

Each node has a gRPC connection of its own. It begins with a backlog, as after an outage. It then
sends four times as often as a flusher does, and in the end at a flusher's pace. The records are
what the flusher's encoder makes of two ranks, a usual and a slow one, under the resource of each
rank in turn. That leaves the senders little to do.
"""

import asyncio
import bisect
import os
import re
import resource
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

import stepring
from stepring import _core
from stepring.live._follower import Follower
from stepring.live._series import RunSeries
from stepring.otlp._metrics import encode_metrics
from support.serving import fetch, nested, serve_process

NODES, RANKS_ON_A_NODE = 128, 8
RANKS = NODES * RANKS_ON_A_NODE
SLOW_RANK = 700
MOST_OF_A_CORE, MOST_MB = 0.4, 300
# By the job's clock. Each rank keeps its first 2,048 durations, and only counts from then on.
BACKLOG_S, SETTLED_S, SLOWER_S, SECONDS = 150, 210, 240, 270
ROUND_S, STEPS_IN_A_ROUND, STEP_NS = 0.5, 5, 100_000_000
ROUNDS = round(SECONDS / ROUND_S)
METRICS_EVERY_S = SCRAPE_EVERY_S = 15

_ROUNDS_AT_A_FLUSHERS_PACE = 4
_ROUNDS_IN_A_FULL_REQUEST = 14  # a flusher stops at 1 MiB
_SERVICE = "/opentelemetry.proto.collector.{}.v1.{}Service/Export"
_REQUESTS = ExportLogsServiceRequest, ExportTraceServiceRequest
_SIGNALS = ("logs", "Logs"), ("trace", "Trace"), ("metrics", "Metrics")


def step_events(slow):
    """Each is (nanoseconds into the step, name). The others wait for the slow rank in BACKWARD."""
    forward = 55 if slow else 25
    bounds_ms = {
        "DATA": (0, 2),
        "BATCH": (2.1, 99.9),
        "FORWARD": (2.2, forward),
        "BACKWARD": (forward + 0.1, 90),
        "OPTIMIZER": (90.1, 99),
    }
    return sorted(
        (round(ms * 1e6), f"{name}_{edge}")
        for name, pair in bounds_ms.items()
        for ms, edge in zip(pair, ("START", "END"), strict=True)
    )


def encode_rounds(stream, began_ns, slow):
    """For each round, one rank's logs and spans, as the field that follows a resource."""
    journal = _core.Appender("source", stream, {"stepring.run": "job"}, 1 << 30)
    journal.describe(steps_given=True)
    journal.add(began_ns, "PROCESS_START", None, {})
    feeds = [_core.OtlpFeed("source", stream, signal, 0) for signal in ("logs", "traces")]
    rounds, events = [], step_events(slow)
    for first in range(0, ROUNDS * STEPS_IN_A_ROUND, STEPS_IN_A_ROUND):
        for step in range(first, first + STEPS_IN_A_ROUND):
            for offset_ns, name in events:
                given = step if name == "BATCH_START" else None
                journal.add(began_ns + step * STEP_NS + offset_ns, name, given, {}, 10_000)
        journal.commit()
        requests, counts, _ = zip(*(feed.next() for feed in feeds), strict=True)
        assert counts == (10 * STEPS_IN_A_ROUND + (first == 0), 5 * STEPS_IN_A_ROUND)
        rounds.append(list(map(after_resource, _REQUESTS, requests)))
    return rounds


def after_resource(kind, request):
    ((_, (whole,)),) = kind.FromString(request).ListFields()
    whole.ClearField("resource")
    return whole.SerializeToString()


def resource_of(rank):
    values = {
        "stepring.run": "job",
        "stepring.rank": rank,
        "stepring.world_size": str(RANKS),
        "service.name": "train",
        "service.instance.id": f"{rank:020x}",
        "host.name": f"node-{rank // RANKS_ON_A_NODE}",
        "process.pid": 10_000 + rank,
        "process.runtime.version": "3.11.2",
        "telemetry.sdk.name": "stepring",
        "telemetry.sdk.language": "python",
    }
    pairs = (
        {"key": key, "value": {"int_value" if type(value) is int else "string_value": value}}
        for key, value in values.items()
    )
    return nested(1, Resource(attributes=pairs).SerializeToString())


class Cluster:
    def __init__(self):
        self._resources = [resource_of(rank) for rank in range(RANKS)]
        self.began = time.time() - BACKLOG_S
        began_ns = round(self.began * 1e9)
        self._rounds = [encode_rounds(f"{slow:020x}", began_ns, slow) for slow in (False, True)]
        metrics, _ = encode_metrics(RunSeries(Follower("source", live=True)).collect(), began_ns)
        self._metrics = metrics * RANKS_ON_A_NODE
        self.lags = [[] for _ in range(ROUNDS)]  # from when a round was due until its answers

    def requests(self, node, turns):
        ranks = range(node * RANKS_ON_A_NODE, (node + 1) * RANKS_ON_A_NODE)
        for signal in range(2):
            items = [b"".join(rounds[turn][signal] for turn in turns) for rounds in self._rounds]
            yield b"".join(nested(1, self._resources[r] + items[r == SLOW_RANK]) for r in ranks)
        if any((turn + node) % round(METRICS_EVERY_S / ROUND_S) == 0 for turn in turns):
            yield self._metrics

    async def send(self, node, address):
        """Like a flusher, a node that has been kept waiting sends all that is due at once."""
        due = [self.began + (turn + 1 + node / NODES) * ROUND_S for turn in range(ROUNDS)]
        for turn in range(round(SLOWER_S / ROUND_S), ROUNDS):
            wait = (node - turn) % _ROUNDS_AT_A_FLUSHERS_PACE
            due[turn] = due[min(turn + wait, ROUNDS - 1)]
        # Without this option, the channels of a process share one connection.
        options = [("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(address, options) as channel:
            methods = [channel.unary_unary(_SERVICE.format(*names)) for names in _SIGNALS]
            first = 0
            while first < ROUNDS:
                await asyncio.sleep(due[first] - time.time())
                end = bisect.bisect(due, time.time(), first + 1)
                turns = range(first, end)[:_ROUNDS_IN_A_FULL_REQUEST]
                bodies = self.requests(node, turns)
                for call in [method(body) for method, body in zip(methods, bodies, strict=False)]:
                    assert not await call  # anything else is a partial success
                for turn in turns:
                    self.lags[turn].append(time.time() - due[turn])
                first = turns.stop


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def peak_mb(pid):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
    )


def protobuf_read_ns(body):
    """For one record: the least that a receiver in Python does, which is to look at it."""
    began, count = time.thread_time_ns(), 0
    for _ in range(50):
        for each in ExportLogsServiceRequest.FromString(body).resource_logs:
            for record in each.scope_logs[0].log_records:
                attributes = {pair.key: pair.value.int_value for pair in record.attributes}
                count += bool(record.body.string_value and record.time_unix_nano and attributes)
    return (time.thread_time_ns() - began) / count


@pytest.fixture
def server():
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        pytest.skip("the server and its senders need a core each")
    try:
        os.sched_setaffinity(0, {max(cores)})  # the server inherits this
        with serve_process() as server:
            os.sched_setaffinity(0, cores - {max(cores)})
            yield server
    finally:
        os.sched_setaffinity(0, cores)


async def run(cluster, server):
    """Gives the server's CPU time and memory at each second once settled, and the last scrape."""

    async def until(seconds):
        await asyncio.sleep(cluster.began + seconds - time.time())

    async def weigh():
        pid, seconds = server.process.pid, range(SETTLED_S, SECONDS + 1)
        return [await until(each) or (cpu_seconds(pid), resident_mb(pid)) for each in seconds]

    async def scrape():
        for at in range(BACKLOG_S + SCRAPE_EVERY_S // 2, SECONDS, SCRAPE_EVERY_S):
            await until(at)
            _, _, text = await asyncio.to_thread(fetch, f"{server.http}/metrics")
        return text.decode()

    sending = (cluster.send(node, urlsplit(server.grpc).netloc) for node in range(NODES))
    return (await asyncio.gather(weigh(), scrape(), *sending))[:2]


@pytest.mark.timeout(900)
def test_serve_keeps_up_with_a_thousand_ranks(server, show):
    cluster = Cluster()
    weights, scraped = asyncio.run(run(cluster, server))
    (cpu_s, memory), slower = zip(*weights, strict=True), SLOWER_S - SETTLED_S
    often = (cpu_s[slower] - cpu_s[0]) / slower
    usual = (cpu_s[-1] - cpu_s[slower]) / (SECONDS - SLOWER_S)
    early_mb, late_mb = statistics.median(memory[:slower]), statistics.median(memory[slower:])
    most_mb = peak_mb(server.process.pid)

    steps_per_s = RANKS * STEPS_IN_A_ROUND / ROUND_S
    lags = sorted(lag for each in cluster.lags[round(SETTLED_S / ROUND_S) :] for lag in each)
    yardstick_ns = protobuf_read_ns(next(cluster.requests(0, [1])))
    show(
        f"serve, {NODES} senders for {RANKS:,} ranks: {10 * steps_per_s:,.0f} records and"
        f" {5 * steps_per_s:,.0f} spans a second on {often:.0%} of one core, and {usual:.0%} at a"
        f" flusher's pace; {often / steps_per_s * 1e8:,.0f} ns a record with everything, against"
        f" {yardstick_ns:,.0f} for protobuf to read one in Python; answered in"
        f" {statistics.median(lags) * 1e3:.0f} ms (p99 {lags[len(lags) * 99 // 100] * 1e3:.0f});"
        f" {early_mb:.0f} MB once settled, {late_mb:.0f} late, {max(memory):.0f} at most, and"
        f" {most_mb:.0f} with the backlog"
    )

    counts = stepring.open_run("served/job").report()["events"]
    assert (counts["recorded"], counts["missing"]) == (RANKS + 10 * steps_per_s * SECONDS, 0)
    assert scraped.count("\nstepring_running{") == RANKS
    found = [line for line in scraped.splitlines() if "stepring_finding_active{" in line]
    assert any(f'rank="{SLOW_RANK}"' in line for line in found)
    assert statistics.median(lags) < ROUND_S
    assert late_mb < 1.1 * early_mb
    assert max(memory) <= MOST_MB
    assert often <= MOST_OF_A_CORE
