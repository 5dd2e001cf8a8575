"""Metrics from the flushers of real processes: a port, a file and OTLP."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

import stepring
from support.collector import Collector, Unavailable
from support.processes import (
    helpers,
    require_program,
    run_script,
    start_script,
    wait_until,
    warnings_in,
)
from support.servers import free_ports, listening

# It does the steps that it is given, says so, and lives until its input ends.
TRAINER = """
    import sys, time
    import stepring

    with stepring.start(run="job") as recorder:
        for step in range(int(sys.argv[1]), int(sys.argv[2])):
            with recorder.span("BATCH", step=step):
                time.sleep(0.01)
        recorder.flush()
        print(flush=True)
        sys.stdin.read()
"""


@contextlib.contextmanager
def training(first, last, env):
    with start_script(TRAINER, first, last, env=env) as process:
        assert process.stdout.readline() == "\n", process.stderr.read()
        yield process


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as client:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read().decode()


def test_prometheus_scrapes_a_restarted_job_and_answers_the_goodput_formula_of_aws(tmp_path):
    ours, its = free_ports(2)
    scrapes = {
        "job_name": "stepring",
        "scrape_interval": "250ms",
        "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}],
    }
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [scrapes]}))
    command = [
        *(require_program("prometheus"), "--config.file=prometheus.yml"),
        *("--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{its}", "--log.level=error"),
    ]
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    formula = re.search(r"```promql(.*?)```", manual, re.DOTALL)[1]

    def query(expression):
        status, body = get(its, f"/api/v1/query?query={quote(expression)}")
        results = json.loads(body)["data"]["result"] if status == 200 else []
        return [(each["metric"]["job_name"], float(each["value"][1])) for each in results]

    env = {"STEPRING_METRICS_PORT": str(ours)}
    with subprocess.Popen(command) as prometheus:
        try:
            with training(0, 6, env) as trainer:
                trainer.kill()
            wait_until(lambda: not helpers(tmp_path))
            with training(4, 10, env) as trainer:
                (helper,) = helpers(tmp_path)
                bound = [
                    c.laddr for c in helper.net_connections() if c.status == psutil.CONN_LISTEN
                ]
                assert bound == [("127.0.0.1", ours)]
                assert get(ours, "/")[0] == 404
                wait_until(lambda: listening(its), 60)
                wait_until(lambda: query("training_batch_count") == [("job", 12)], 60)
                figures = stepring.open_run("stepring-runs/job").report()["metrics"]
                lost = sum(
                    figures[f"training_{name}_ms"]
                    for name in (
                        *("auto_restart_downtime", "manual_downtime", "fault_detection_time"),
                        *("system_restart_time", "reprocessing_time"),
                    )
                )
                goodput = figures["training_time_ms"] / (figures["training_time_ms"] + lost)
                assert 0 < goodput < 1
                assert query(formula) == [("job", pytest.approx(goodput))]
                assert query("training_lost_step_count") == [("job", 2)]
                assert query("training_fault_count") == [("job", 1)]
                assert query("stepring_batch_duration_seconds_count") == [("job", 12)]
                assert trainer.communicate() == ("", "")
        finally:
            prometheus.kill()


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_otlp_and_the_textfiles_end_with_the_final_figures_from_one_writer(flusher, tmp_path):
    with Collector("grpc" if flusher == "inline" else "http/protobuf") as collector:
        env = collector.environ | {
            "STEPRING_FLUSHER": flusher,
            "STEPRING_METRICS_TEXTFILE_DIR": "text/files",
        }
        with training(0, 3, env | {"RANK": "0"}), training(0, 2, env | {"RANK": "1"}):
            pass
        wait_until(lambda: not helpers(tmp_path))
    last = {
        (metric.name, *(pair.value.string_value for pair in point.attributes)): point.as_double
        for metric in collector.metrics
        for point in metric.gauge.data_points
    }
    assert last["training_batch_count", "job"] == 3
    for rank in "01":
        assert last["stepring_running", rank, "job"] == 0
        assert last["stepring_export_lag_events", rank, "job"] == 0

    files = list(Path("text/files").iterdir())
    assert [file.suffix for file in files] == [".prom"] * (2 if flusher == "inline" else 1)
    lines = [line for file in files for line in file.read_text().splitlines() if line[0] != "#"]
    assert len({line.rpartition(" ")[0] for line in lines}) == len(lines)
    assert 'training_batch_count{job_name="job"} 3.0' in lines
    assert 'stepring_running{job_name="job",rank="1"} 0.0' in lines


def test_otlp_metrics_need_no_extra_come_at_intervals_and_count_their_failures():
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["prometheus_client", "aiohttp", "grpc", "numpy"]))
        import stepring
        with stepring.start(flusher="inline"):
            sys.stdin.read()
    """
    with Collector() as collector:
        collector.script(Unavailable(), signal="metrics")
        env = collector.environ | {"OTEL_METRIC_EXPORT_INTERVAL": "100"}
        with start_script(script, env=env) as trainer:

            def failures():
                name = "stepring_export_metric_failures_total"
                return [m.sum.data_points[0].as_double for m in collector.metrics if m.name == name]

            collector.wait_for(lambda: len(failures()) >= 3)
            assert trainer.communicate() == ("", "")
    assert set(failures()) == {1}


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_a_busy_port_and_a_bad_directory_are_warnings_and_the_port_is_tried_again(flusher):
    Path("file").touch()
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        env = {
            "STEPRING_FLUSHER": flusher,
            "STEPRING_METRICS_PORT": str(port),
            "STEPRING_METRICS_TEXTFILE_DIR": "file/below",
        }
        with training(0, 2, env) as trainer:
            occupant.close()
            wait_until(lambda: listening(port))
            assert 'training_batch_count{job_name="job"} 2.0' in get(port, "/metrics")[1]
            _, errors = trainer.communicate()
    assert trainer.returncode == 0
    busy, unwritable = errors.splitlines()
    assert f"cannot serve metrics on port {port}" in busy
    assert "metrics_textfile_dir" in unwritable


def test_other_metrics_settings_mean_another_flusher():
    script = """
        import os, stepring
        for interval, options in [
            ("", {}), ("soon", {}), ("500", {}), ("", {"metrics_textfile_dir": "files"})
        ]:
            os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = interval
            with stepring.start(run="job", **options) as recorder:
                print(recorder._connection.process[:8])
    """
    with Collector() as collector:
        result = run_script(script, env=collector.environ)
    plain, bad_interval, *others = result.stdout.split()
    assert plain == bad_interval
    assert len({plain, *others}) == 3
    (warning,) = warnings_in(result.stderr)
    assert "ignoring OTEL_METRIC_EXPORT_INTERVAL" in warning
