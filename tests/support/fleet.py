"""Writes the runs of a made-up cluster, as its ranks would have left them."""

from support.jobs import Script

STEPS = 24
FORWARD_S, BACKWARD_S = 0.04, 0.06


def write_job(path, hosts, start=0, *, slow=None, ends=None, steps=STEPS):
    """A rank on each of `hosts`, in data parallel. The rank `slow` is half a step late.

    `ends` gives a rank's end as (seconds after the last step, None for a kill or else the message
    of its exception). Then the other ranks lose their connection a second later.
    """
    late_s = 0 if slow is None else 0.05
    step_s = FORWARD_S + BACKWARD_S + late_s
    for rank, host in enumerate(hosts):
        about = {"host.name": host, "stepring.world_size": str(len(hosts))}
        with Script(path, start, rank, **about) as process:
            for step in range(steps):
                at = start + 0.1 + step * step_s
                middle = at + FORWARD_S + late_s * (rank == slow)
                process.emit(at, "BATCH_START", step)
                process.span("FORWARD", at, middle, step)
                process.span("BACKWARD", middle, at + step_s, step)
                process.emit(at + step_s, "BATCH_END")
            at = start + 0.1 + steps * step_s
            if ends is None:
                process.end(at)
                continue
            after_s, message = ends.get(rank, (1, "Connection closed by peer"))
            if message is None:
                process.emit(at + after_s, "PROCESS_LOST")
                continue
            raised = {"exception.type": "RuntimeError", "exception.message": message}
            process.emit(at + after_s, "EXCEPTION_DETECTED", **raised, **{"stepring.exception": 1})
            raised |= {"stepring.exception": 1, "stepring.outcome": "failed"}
            process.emit(at + after_s + 0.01, "PROCESS_END", **raised)
    return path


def write_fleet(folder, runs, rng, *, hosts=50, hosts_a_run=4, ranks_a_host=1, slow="node-17"):
    """`slow` straggles in most of its runs. Any host may by chance, or be killed, or raise."""
    names = [f"node-{number:02}" for number in range(hosts)]
    for number in range(runs):
        chosen = sorted(rng.sample(names, hosts_a_run))
        placed = [host for host in chosen for _ in range(ranks_a_host)]
        late = placed.index(slow) if slow in placed and rng.random() < 0.75 else None
        if late is None and rng.random() < 0.08:
            late = rng.randrange(len(placed))
        ends = None
        if rng.random() < 0.1:
            ends = {rng.randrange(len(placed)): (0.01, rng.choice([None, "bad batch"]))}
        write_job(folder / f"job-{number:04}", placed, number * 600, slow=late, ends=ends)
    return folder
