"""From a live job to the panels, through the files of `stepring cluster-config`, unedited.

The job, the node exporter and the Prometheuses are real. NVML and the other exporters stand in.
"""

import contextlib
import os
import shlex
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from support.collector import Collector
from support.dashboards import Viewer, documents, panels, prometheus, storage
from support.live_job import slow_job
from support.nvml import THERMAL_SLOWDOWN, StandInGpus
from support.processes import helpers, require_program, run_script, run_stepring, wait_until
from support.servers import free_ports

DASHBOARDS = documents()
PANELS = [panel for document in DASHBOARDS.values() for panel in panels(document)]
FAILING_ATTEMPT = """
    import time
    import stepring

    with stepring.start(run="job") as recorder:
        for step in range(5):
            with recorder.span("BATCH", step=step):
                time.sleep(0.002)
        with recorder.span("VALIDATION"):
            time.sleep(0.01)
        with recorder.checkpoint():
            time.sleep(0.01)
        raise MemoryError
"""
EFA = [
    f'node_amazonefa_{x}{{device="rdmap0",port="1"}}' for x in ("tx_bytes", "rx_bytes", "rx_drops")
]
SLURM = [
    *(
        f'slurm_nodes_{state}{{partition="gpu",active_feature_set="null"}}'
        for state in ("alloc", "mix", "idle", "down", "drain")
    ),
    *(f"slurm_gpus_{state}" for state in ("alloc", "idle", "total")),
    'slurm_queue_pending{user="a",partition="gpu",reason="Priority"}',
    'slurm_queue_running{user="a",partition="gpu"}',
]


@contextlib.contextmanager
def stand_in(series):
    """The port of an exporter whose series all rise by one a second."""
    began = time.monotonic()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write("".join(f"{s} {time.monotonic() - began}\n" for s in series).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def dcgm_series(counters_file):
    rows = (row for row in counters_file.read_text().splitlines() if not row.startswith("#"))
    labels = 'gpu="0",UUID="GPU-of-dcgm",modelName="H100",Hostname="gpu-2"'
    return [f"{row.partition(',')[0]}{{{labels}}}" for row in rows]


def configure(host, url, ports, *options):
    moved = (f"--port={name}={port}" for name, port in ports.items())
    write = f"--remote-write-url={url}/api/v1/write"
    run_stepring("cluster-config", write, "--interval=1", f"--output={host}", *moved, *options)


def agent(host):
    flags = ("--enable-feature=agent,expand-external-labels", f"--storage.agent.path={host}/wal")
    return prometheus(f"{host}/prometheus-agent.yaml", *flags, env=os.environ | {"HOSTNAME": host})


@contextlib.contextmanager
def node_exporter(settings):
    flags = shlex.split(settings.read_text().removeprefix("ARGS="))[0].split()
    command = [require_program("prometheus-node-exporter"), *flags, "--log.level=error"]
    with subprocess.Popen([*command, "--no-collector.systemd"]) as exporter:
        try:
            yield
        finally:
            exporter.kill()


@contextlib.contextmanager
def cluster():
    """The URL of its store, and the environment of a job on gpu-1. DCGM and EFA are on gpu-2."""
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        url = start(storage("."))
        node, job = free_ports(2)
        fields = []
        served = {"dcgm": fields, "efa": EFA, "slurm": SLURM, "stepring": [], "node": []}
        ports = {name: start(stand_in(series)) for name, series in served.items()}
        configure("gpu-1", url, {"node": node, "stepring": job}, "--without=dcgm", "--without=efa")
        configure("gpu-2", url, ports)
        configure("head", url, ports, "--role=controller")
        fields += dcgm_series(Path("gpu-2/dcgm-counters.csv"))
        start(node_exporter(Path("gpu-1/node-exporter.env")))
        for host in ("gpu-1", "gpu-2", "head"):
            start(agent(host))
        lines = Path("gpu-1/job-agent.env").read_text().splitlines()
        yield url, dict(line.split("=") for line in lines if not line.startswith("#"))


OF_A_HANG = "Causes and frames"  # a rank that only sleeps has neither


class Screen:
    """The dashboards, over the last two minutes."""

    def __init__(self, url):
        self._url = url

    def viewer(self, *hosts):
        now = int(time.time())
        return Viewer(self._url, now - 120, now, 5, "job", hosts)

    def shows(self, title, *hosts):
        panel = next(panel for panel in PANELS if panel["title"] == title)
        return {legend: values[-1] for legend, values in self.viewer(*hosts).lines(panel).items()}

    def wait_for_data_from_every_query(self):
        panels = (panel for panel in PANELS if panel["title"] != OF_A_HANG)
        waiting = [(panel["title"], query) for panel in panels for query in panel["targets"]]

        def done():
            while waiting and self.viewer().series(waiting[0][1]):
                del waiting[0]
            time.sleep(0.2 * bool(waiting))  # so that asking does not take the job's core
            return not waiting

        try:
            wait_until(done, 90)
        finally:
            empty = [title for title, query in waiting if not self.viewer().series(query)]
            assert not empty, f"no data in: {', '.join(empty)}"


@pytest.mark.usefixtures("stacks")
def test_every_panel_shows_a_live_job_and_its_nodes_through_the_generated_agents(tmp_path):
    gpus = StandInGpus(tmp_path)
    gpus.set(1, temperature=91, reasons=THERMAL_SLOWDOWN)
    with cluster() as (url, environment), Collector() as collector:
        screen = Screen(url)
        run_script(FAILING_ATTEMPT, code=1)
        wait_until(lambda: not helpers(tmp_path))
        with slow_job(environment | collector.environ | gpus.env) as job:
            screen.wait_for_data_from_every_query()
            check_the_job(screen)
            check_the_nodes(screen)
            check_the_variables(screen)
            job.hang()
            (query,) = next(panel for panel in PANELS if panel["title"] == OF_A_HANG)["targets"]
            wait_until(lambda: time.sleep(0.2) or screen.viewer().series(query), 90)
            job.resume()
            job.finish()


def check_the_job(screen):
    wait_until(lambda: len(screen.shows("Ranks with the longest batches")) == 2)
    assert screen.shows("Ranks running") == {"Ranks running": 2}
    assert screen.shows("Faults") == {"Faults": 1}
    assert screen.shows("Lost steps") == {"Lost steps": 5}
    assert screen.shows("Checkpoints") == {"Checkpoints": 1}
    waits = screen.shows("Ranks that wait most for data")
    assert waits["rank 1"] > waits["rank 0"]


def check_the_nodes(screen):
    wait_until(lambda: len(screen.shows("PCIe replays a second")) == 3)  # DCGM may come first
    assert screen.shows("Hosts") == {"Hosts": 1}
    assert screen.shows("GPUs") == {"GPUs": 3}
    assert screen.shows("Power", "gpu-1") == {"Power": pytest.approx(600)}
    assert screen.shows("Hottest GPUs", "gpu-1") == {"gpu-1 GPU 0": 60, "gpu-1 GPU 1": 91}
    assert screen.shows("Throttled GPUs") == {"gpu-1": 1, "gpu-2": 1}
    for title in (panel["title"] for panel in PANELS if "DCGM_" in panel["targets"][0]["expr"]):
        assert screen.shows(title, "gpu-2"), f"{title} has nothing from DCGM"
        assert screen.shows(title, "gpu-1") or "XID" in title, f"{title} has nothing from NVML"


def check_the_variables(screen):
    provisioned = Path("head/grafana/provisioning/datasources/stepring.yaml").read_text()
    (source,) = yaml.safe_load(provisioned)["datasources"]
    offered = {}
    for name, document in DASHBOARDS.items():
        chosen, *others = document["templating"]["list"]
        assert chosen["current"]["value"] == source["uid"]
        offered[name] = {each["name"]: screen.viewer().choices(each) for each in others}
    of_the_job = {"job": ["job"], "host": ["gpu-1"]}
    of_the_nodes = {"host": ["gpu-1", "gpu-2"]}
    assert offered == {"performance": of_the_job, "health": of_the_job, "nodes": of_the_nodes}
