"""The written files, given to the programs that read them."""

import contextlib
import json
import os
import shlex
import subprocess
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest
import yaml

from stepring.cluster._config import write_cluster_config
from stepring.cluster._plan import make_plan
from support.collector import Collector
from support.processes import require_program, run_command, run_script, wait_until
from support.servers import free_ports, listening

NAMES = ("node", "dcgm", "efa", "slurm", "stepring", "otlp-grpc", "otlp-http", "agent", "server")


def write(login="", **options):
    """Returns the ports, all of them free ones."""
    ports = dict(zip(NAMES, free_ports(len(NAMES)), strict=True))
    url = f"http://{login}127.0.0.1:{ports.pop('server')}/api/v1/write"
    moved = [f"{name}={port}" for name, port in ports.items()]
    write_cluster_config(make_plan(url, ports=moved, **options), Path.cwd())
    return ports


def variables(path):
    return dict(word.split("=", 1) for word in shlex.split(Path(path).read_text(), comments=True))


@contextlib.contextmanager
def started(unit, port, env):
    """Runs a unit's command, as systemd would read it, until its port answers."""
    text = Path(f"systemd/stepring-{unit}.service").read_text().replace("\\\n", " ")
    (line,) = [each for each in text.splitlines() if each.startswith("ExecStart=")]
    command = shlex.split(line.removeprefix("ExecStart=").replace("$$", "$"))
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            wait_until(lambda: listening(port))
            yield
        finally:
            process.kill()


def get(port, path):
    with contextlib.suppress(OSError), urlopen(f"http://127.0.0.1:{port}{path}") as reply:
        return reply.read().decode()


@pytest.mark.parametrize("role", ["controller", "compute", "login"])
def test_promtool_accepts_the_agents_config(role):
    write(role=role)
    run_command(
        [require_program("promtool"), "check", "config", "--agent", "prometheus-agent.yaml"]
    )


def test_the_agents_unit_starts_an_agent_that_knows_its_host_and_user():
    require_program("prometheus")
    port = write(login="1e3:a%0A$b%25@")["agent"]
    env = {"HOSTNAME": "node-7", "CREDENTIALS_DIRECTORY": ".", "STATE_DIRECTORY": "state"}
    with started("prometheus-agent", port, env):
        status = json.loads(wait_until(lambda: get(port, "/api/v1/status/config")))
    config = yaml.safe_load(status["data"]["yaml"])
    assert config["global"]["external_labels"] == {"stepring_host": "node-7"}
    assert config["remote_write"][0]["basic_auth"]["username"] == "1e3"


def test_the_node_exporters_unit_starts_it_with_the_advanced_collectors():
    require_program("prometheus-node-exporter")
    port = write(advanced=True)["node"]
    with started("node-exporter", port, variables("node-exporter.env")):
        scraped = get(port, "/metrics?collect[]=processes")
    assert 'node_scrape_collector_success{collector="processes"}' in scraped


@pytest.mark.parametrize("options", [{"role": "controller"}, {"login": "me:secret@"}])
def test_systemd_objects_to_nothing_but_programs_that_are_not_installed(options):
    write(**options)
    command = [require_program("systemd-analyze"), "verify", *Path("systemd").iterdir()]
    lines = run_command(command, code=None).stderr.splitlines()
    ours = [line for line in lines if "stepring-" in line or "Failed" in line]
    assert [line for line in ours if "is not executable" not in line] == []


def test_a_job_with_the_environment_file_sends_its_metrics_and_gives_no_warning():
    with Collector() as collector:
        port = urlsplit(collector.endpoint).port
        plan = make_plan("http://127.0.0.1:1/write", ports=[f"otlp-http={port}"])
        write_cluster_config(plan, Path.cwd())
        job = "import stepring; stepring.start(run='a', flusher='inline').close()"
        assert run_script(job, env=variables("job.env")).stderr == ""
        assert {request.signal for request in collector.requests} == {"metrics"}


@pytest.mark.stress  # the schemas are over 100 MB, too much to install for every run
def test_the_manifest_follows_the_schema_of_kubernetes():
    schemas = pytest.importorskip("kubernetes_validate")
    write()
    service, server = yaml.safe_load_all(Path("kubernetes/stepring-serve.yaml").read_text())
    for resource in (service, server):
        schemas.validate(resource, "1.33", strict=True)
    server["spec"]["replica"] = 1
    with pytest.raises(schemas.ValidationError):
        schemas.validate(server, "1.33", strict=True)
