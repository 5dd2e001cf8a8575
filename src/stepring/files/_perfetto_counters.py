"""The samples of a run's devices, as counter tracks."""

from stepring._core import PerfettoTrace
from stepring.run import Folded, Samples, Use

_MOST_VALUES = 1_000_000
_LEAST_BINS = 16


def write_counters(trace: PerfettoTrace, parent: int, order: int, run_path: str, use: Use) -> None:
    samples = Samples(run_path)
    if not use.attempts or not samples.update():
        return
    start_ns = use.attempts[0].first_ns
    wall_ns = max(attempt.last_ns for attempt in use.attempts) - start_ns
    whole = samples.fold(use.processes, [start_ns, start_ns + wall_ns])
    if not (series := sum(len(device.packed) for device in whole)):
        return
    most = max(_MOST_VALUES // series, _LEAST_BINS)
    count = min(max(wall_ns // samples.interval_ns, 1), most)
    edges = [start_ns + wall_ns * index // count for index in range(count + 1)]

    root = trace.track("Devices", parent, order, None)
    for place, device in enumerate(samples.fold(use.processes, edges)):
        group = None
        for rank, name in enumerate(sorted(device.packed)):
            unit, _, kind = samples.metrics[name]
            track = shown = None
            for time_ns, tally in zip(edges, device.tallies(name), strict=False):
                if (level := tally.level(kind)) is None or level == shown:
                    continue
                group = group or trace.track(_title(device), root, place, None)
                track = track or trace.track(name, group, rank, unit + "/s" * (kind == "counter"))
                trace.count(track, time_ns, shown := level)


def _title(device: Folded) -> str:
    labels = device.labels
    if device.kind == "gpu":
        name = f"GPU {labels.get('gpu_index')}"
    elif device.kind == "rank":
        name = f"rank {labels.get('rank')}"
    else:
        name = f"{labels.get('device')} port {labels.get('port')}"
    return f"{name} ({labels.get('hostname')})"
