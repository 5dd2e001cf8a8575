"""The two ways of docs/serve.md to spread runs over servers."""

import os
import shutil

import pytest

import stepring
from support.jobs import Script
from support.processes import run_stepring, wait_until
from support.serving import fetch, scrape, serve_process


@pytest.fixture
def servers():
    with serve_process("--dir", "a") as first, serve_process("--dir", "b") as second:
        yield first, second


def record(path, run, ranks, slow=None):
    """Of four ranks, two to a node. The others wait for the slow one's input, in BACKWARD."""
    for rank in ranks:
        about = {"stepring.run": run, "stepring.world_size": "4", "host.name": f"node-{rank // 2}"}
        with Script(path, 0, rank, **about, **{"service.instance.id": f"{rank:020x}"}) as script:
            for step in range(60):
                loaded = step + (0.5 if rank == slow else 0.1)
                script.span("DATA", step, loaded, step)
                script.emit(loaded, "BATCH_START", step)
                script.span("FORWARD", loaded, loaded + 0.2)
                script.span("BACKWARD", loaded + 0.2, step + 1)
                script.emit(step + 1, "BATCH_END")
            script.end(60)


def send(path, server):
    run_stepring("export", path, "--otlp", server.http, "--protocol", "http/protobuf")


def report(path):
    return stepring.open_run(path).report()


def test_each_run_goes_to_one_server_and_no_series_is_on_two(servers):
    for run, server, slow in zip(("one", "two"), servers, (1, 2), strict=True):
        record(run, run, range(4), slow)
        send(run, server)

    for run, server, directory, slow in zip(("one", "two"), servers, "ab", (1, 2), strict=True):
        assert [name for name in os.listdir(directory) if name[0] != "."] == [run]
        assert report(f"{directory}/{run}") == report(run)
        assert scrape(server.http, run)["training_batch_count"] == 60
        assert report(run)["findings"][0]["rank"] == slow
    first, second = (
        {line.rpartition(b" ")[0] for line in body.splitlines() if not line.startswith(b"#")}
        for _, _, body in (fetch(f"{server.http}/metrics") for server in servers)
    )
    assert first
    assert first.isdisjoint(second)


def test_the_parts_of_a_job_that_is_split_by_node_add_up_to_its_report(servers):
    record("whole", "job", range(4), slow=3)
    for node, server in enumerate(servers):
        record(f"node-{node}", "job", (2 * node, 2 * node + 1), slow=3)
        send(f"node-{node}", server)

    part = report("a/job")
    assert (part["ranks"], part["diagnosis"]["unseen_ranks"]) == ([0, 1], [2, 3])
    assert all(each["type"] != "straggler" for each in part["findings"])

    def names_the_straggler():
        lines = fetch(f"{servers[1].http}/metrics")[2].splitlines()
        return any(b'type="straggler"' in line and b'rank="3"' in line for line in lines)

    wait_until(names_the_straggler)
    for directory in "ab":
        shutil.copytree(f"{directory}/job", "joined", dirs_exist_ok=True)
    assert report("joined") == report("whole")
    assert report("joined")["findings"][0]["rank"] == 3
