"""A real two-rank job in which rank 1 is slow, and hangs on request; and what is said of it."""

import contextlib
import socket

from prometheus_client.parser import text_string_to_metric_families

from support.processes import start_script
from support.serving import fetch

# The ranks meet in BACKWARD, as under DDP. A line on its input hangs rank 1, and another frees it.
RANK = """
    import ctypes, os, select, socket, sys
    import stepring

    def sleep(seconds):  # time.sleep fails under faketime
        select.select([], [], [], seconds)

    rank, peer = int(os.environ["RANK"]), socket.socket(fileno=int(sys.argv[1]))
    with stepring.start(run="job") as recorder:
        for step in recorder.iterate(sleep(0.02 * rank) or n for n in range(100_000)):
            with recorder.span("BATCH"):
                with recorder.span("FORWARD"):
                    sleep(0.002)
                    if select.select([0], [], [], 0)[0]:
                        if not os.read(0, 1):
                            break
                        print(step, flush=True)
                        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)  # has the GIL
                with recorder.span("BACKWARD"):
                    try:
                        peer.sendall(b".")
                        if not peer.recv(1):
                            break
                    except OSError:
                        break
"""


class Job:
    def __init__(self, ranks):
        self.ranks = ranks

    def hang(self):
        """The step in whose FORWARD rank 1 is now stuck."""
        self.resume()
        return int(self.ranks[1].stdout.readline())

    def resume(self):
        self.ranks[1].stdin.write("\n")
        self.ranks[1].stdin.flush()

    def finish(self):
        """What the ranks wrote to standard error."""
        errors = [rank.communicate()[1] for rank in reversed(self.ranks)]
        assert [rank.returncode for rank in self.ranks] == [0, 0], errors
        return "".join(errors)


@contextlib.contextmanager
def slow_job(env, prefixes=((), ())):
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, end in enumerate(socket.socketpair()):
            with end:
                own = env | {"RANK": str(rank), "WORLD_SIZE": "2"}
                process = start_script(
                    RANK, end.fileno(), env=own, prefix=prefixes[rank], pass_fds=[end.fileno()]
                )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield Job(ranks)


def scraped(url, name, **labels):
    """The values of the series that have these labels."""
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[2].decode())
    samples = (sample for family in families for sample in family.samples)
    return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]


def gauge(collector, name, **labels):
    """The values that the series with these labels has had over OTLP, in order."""
    points = (p for each in collector.metrics if each.name == name for p in each.gauge.data_points)
    return [
        point.as_double
        for point in points
        if labels.items() <= {(pair.key, pair.value.string_value) for pair in point.attributes}
    ]


def told(collector, **wanted):
    """The attributes, by their short names, of the findings' records that have these."""
    records = [
        {key.removeprefix("stepring.finding."): value for key, value in each.attributes.items()}
        for each in collector.findings
    ]
    return [record for record in records if wanted.items() <= record.items()]
