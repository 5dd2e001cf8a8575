"""The way of a sample, from an exporter on loopback through a real helper to the outputs."""

import contextlib
import http.server
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import stepring
from stepring.devices._source import Reading, gpu_device, local_device
from stepring.devices._store import SampleStore
from support.collector import Collector
from support.jobs import T0, Script
from support.live_job import gauge, scraped
from support.nvml import StandInGpus, uuid_of
from support.processes import helpers, run_stepring, start_script, wait_until
from support.servers import free_ports

LABELS = 'gpu="0",UUID="GPU-x",modelName="H100",Hostname="pod"'
GPU = gpu_device("nvidia", "0", "GPU-x", "H100")


class Exporter(http.server.ThreadingHTTPServer):
    """A DCGM exporter whose `mood` is "well", "failing" or "hung"."""

    def __init__(self, mood):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.mood, self.asked, self.over = mood, 0, threading.Event()
        self.url = f"127.0.0.1:{self.server_port}"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked += 1
        if self.server.mood == "hung":
            with contextlib.suppress(OSError):  # a trickle, which no socket's timeout ends
                while not self.server.over.wait(0.1):
                    self.wfile.write(b"H")
            return
        fields = {"POWER_USAGE": 250, "GPU_TEMP": "NaN", "MEM_CLOCK": 1593}
        fields["TOTAL_ENERGY_CONSUMPTION"] = int(time.monotonic() * 250_000)
        body = "".join(f"DCGM_FI_DEV_{name}{{{LABELS}}} {n}\n" for name, n in fields.items())
        self.send_response(200 if self.server.mood == "well" else 503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def exporter(mood="well"):
    with Exporter(mood) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.over.set()
            server.shutdown()


def reported(recorder, key):
    recorder.emit("STILL_HERE")
    assert recorder.flush()
    return stepring.open_run(recorder.path).report()[key]


def test_samples_reach_the_report_prometheus_and_otlp_and_a_bad_row_is_named(monkeypatch, capfd):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-x")
    Path("counters.csv").write_text("DCGM_FI_DEV_MEM_CLOCK, gauge, Clock (in MHz).\nnonsense\n")
    (port,) = free_ports(1)
    with exporter() as dcgm, Collector("http/protobuf") as collector:
        options = {"dcgm_url": dcgm.url, "dcgm_counters": "counters.csv", "metrics_port": port}
        with stepring.start(
            run="job", rank=3, sample_interval=0.05, endpoint=collector.endpoint, **options
        ) as recorder:
            energy = wait_until(lambda: reported(recorder, "energy"))
            (usage,) = wait_until(lambda: reported(recorder, "rank_usage"))
            labels = {"job_name": "job", "platform": "nvidia", "gpu_uuid": "GPU-x"}
            url = f"http://127.0.0.1:{port}"
            assert scraped(url, "nvidia_power_usage", **labels) == [250]
            assert len(scraped(url, "nvidia_energy_consumption", **labels)) == 1
            assert scraped(url, "nvidia_temperature", **labels) == []
            assert wait_until(lambda: gauge(collector, "nvidia_power_usage", **labels))[0] == 250
        wait_until(lambda: not helpers(Path.cwd()))
    report = stepring.open_run(recorder.path).report()
    (gpu,) = (each for each in report["devices"] if each["gpu_uuid"] == "GPU-x")
    assert (gpu["ranks"], usage["rank"], energy["used_j"] > 0) == ([3], 3, True)
    assert gpu["metrics"]["nvidia_mem_clock"] == {
        "unit": "MHz",
        "avg": 1593,
        "min": 1593,
        "max": 1593,
    }
    assert "nvidia_temperature" not in gpu["metrics"]
    assert "counters.csv" in capfd.readouterr().err


def test_nvml_is_loaded_by_the_helper_and_gives_the_energy_of_the_ranks_own_gpu(tmp_path):
    os.environ.update(StandInGpus(tmp_path).env, CUDA_VISIBLE_DEVICES="1")
    with stepring.start(sample_interval=0.05) as recorder:
        energy = wait_until(lambda: reported(recorder, "energy"))
        gpus = reported(recorder, "devices")
        assert str(tmp_path / "nvml") not in Path("/proc/self/maps").read_text()
    assert [(gpu["gpu_uuid"], gpu["ranks"]) for gpu in gpus] == [
        (uuid_of(0), []),
        (uuid_of(1), [0]),
    ]
    assert (gpus[1]["metrics"]["nvidia_power_usage"]["avg"], energy["gpus"]) == (300, 1)


def test_a_hung_source_holds_up_neither_the_drain_nor_other_sources_nor_the_exit():
    with exporter("hung") as dcgm:
        with stepring.start(sample_interval=0.05, dcgm_url=dcgm.url) as recorder:
            wait_until(lambda: dcgm.asked and reported(recorder, "rank_usage"))
        wait_until(lambda: not helpers(Path.cwd()))
        assert dcgm.asked == 1  # so all of that was within the one request


def test_a_failing_source_is_told_once_and_tried_until_it_is_back(capfd):
    with (
        exporter("failing") as dcgm,
        stepring.start(sample_interval=0.05, dcgm_url=dcgm.url) as recorder,
    ):
        wait_until(lambda: dcgm.asked >= 3)
        dcgm.mood = "well"
        wait_until(lambda: any(g["gpu_uuid"] == "GPU-x" for g in reported(recorder, "devices")))
    assert capfd.readouterr().err.count("have a gap") == 1


def test_one_of_two_flushers_gives_a_gpus_series_and_the_other_takes_over():
    rank = """
        import sys, stepring
        with stepring.start(run="job", rank=1, metrics_port=sys.argv[1]):
            sys.stdin.read()
    """
    ports = free_ports(2)

    def series(place, name="nvidia_power_usage", **labels):
        with contextlib.suppress(OSError):
            return scraped(f"http://127.0.0.1:{ports[place]}", name, **labels)

    with exporter() as dcgm:
        os.environ.update(STEPRING_DCGM_URL=dcgm.url, STEPRING_SAMPLE_INTERVAL="0.05")
        with start_script(rank, ports[0]) as other:
            wait_until(lambda: series(0, gpu_uuid="GPU-x"))
            with stepring.start(run="job", metrics_port=ports[1]):
                wait_until(lambda: series(1, "rank_cpu_utilization"))
                assert series(1, gpu_uuid="GPU-x") == []
                other.communicate()
                assert wait_until(lambda: series(1, gpu_uuid="GPU-x")) == [250]


@pytest.mark.parametrize("off", [{"sample_interval": 0}, {"flusher": "inline"}], ids=str)
def test_nothing_is_sampled_when_it_is_off_or_the_flusher_is_inline(off):
    with exporter() as unasked, exporter() as clock:
        job = f"""
            import sys, stepring
            with stepring.start(**{{"sample_interval": 0.05, "dcgm_url": {unasked.url!r}}} | {off}):
                print(flush=True)
                sys.stdin.read()
            assert not {{"psutil", "pynvml", "stepring.devices"}} & set(sys.modules)
        """
        with start_script(job) as process:
            process.stdout.readline()
            with stepring.start(run="later", sample_interval=0.05, dcgm_url=clock.url):
                wait_until(lambda: clock.asked >= 2)
            assert (process.communicate()[1], unasked.asked) == ("", 0)


class Stored:
    """A store whose clock the test moves, in a run of 100 s."""

    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr(time, "monotonic_ns", lambda: 10**9 * (self.now + 1))
        monkeypatch.setattr(time, "time_ns", lambda: T0 + 10**9 * self.now)
        with Script("run", 0) as process:
            process.end(100)
        self.store = SampleStore(os.path.abspath("run"), "0" * 16, 1, 1 << 20)

    def add(self, at, source=0, device=GPU, pid=1, **values):
        self.now = at
        self.store.add(source, [Reading(device, values)], {}, {"0": pid})

    def figures(self, key, name):
        return stepring.open_run("run").report()[key][0]["metrics"][name]


@pytest.fixture
def stored(monkeypatch):
    return Stored(monkeypatch)


def test_a_second_source_fills_in_only_while_the_first_is_silent(stored):
    for at in range(30):
        if not 10 <= at < 25:
            stored.add(at, 0, nvidia_energy_consumption=at)
        stored.add(at, 1, nvidia_energy_consumption=5000 + at, nvidia_xid_errors=0)
    energy = stored.figures("devices", "nvidia_energy_consumption")
    assert (energy["total"], energy["min"], energy["max"]) == pytest.approx((9 + 9 + 4, 1, 1))
    assert stored.figures("devices", "nvidia_xid_errors")["last"] == 0


def test_a_ranks_new_process_is_a_gap_in_its_counters(stored):
    rank = local_device("rank", platform="host", rank="0")
    for at, pid, total in ((1, 7, 10), (2, 7, 20), (3, 8, 9000), (4, 8, 9010)):
        stored.add(at, device=rank, pid=pid, rank_read_bytes=total)
    assert stored.figures("rank_usage", "rank_read_bytes")["total"] == pytest.approx(20)


def test_a_stale_reading_is_left_out_of_the_metrics(stored):
    stored.add(0, nvidia_temperature=60, nvidia_power_usage=1)
    stored.add(6, nvidia_power_usage=2)
    assert [(name, value) for name, *_, value in stored.store.fresh()] == [
        ("nvidia_power_usage", 2)
    ]


def test_more_fields_than_an_event_holds_are_all_kept(stored):
    stored.add(1, **{f"nvidia_field_{number}": number for number in range(200)})
    assert len(stepring.open_run("run").report()["devices"][0]["metrics"]) == 200


def test_a_deleted_run_is_not_brought_back(stored):
    stored.add(1, nvidia_temperature=60)
    shutil.rmtree("run")
    for at in (2, 60):
        stored.add(at, nvidia_temperature=60)
        assert len(stored.store.fresh()) == 1
    assert not os.path.exists("run")


@pytest.mark.parametrize(
    ("option", "value", "remedy"),
    [
        ("sample_interval", 0.001, "or 0 for no samples"),
        ("sample_interval", float("nan"), "from 0.05"),
        ("dcgm_url", "ftp://me:s3cret@localhost", "must be an HTTP URL"),
        ("dcgm_url", "localhost:99999", "must be an HTTP URL"),
        ("dcgm_counters", "absent.csv", "absent.csv, which is not a readable file"),
    ],
)
def test_a_bad_option_is_refused(option, value, remedy):
    with pytest.raises(ValueError, match=remedy) as refusal:
        stepring.start(**{option: value})
    assert "s3cret" not in str(refusal.value)


def test_a_rank_in_another_pid_namespace_is_not_sampled_and_that_is_said(capfd, monkeypatch):
    monkeypatch.setattr("stepring.config._job.namespace", lambda _: "pid:[1]")
    with stepring.start(rank=1, sample_interval=0.05) as recorder:
        told = Path(recorder.path, "export")
        wait_until(lambda: any("PID" in each.read_text() for each in told.glob("*.metrics")))
        assert not reported(recorder, "rank_usage")
    assert "rank 1's CPU" in capfd.readouterr().err


def test_the_doctor_says_which_sources_are_present():
    with exporter() as dcgm:
        variables = {"COLUMNS": "400", "STEPRING_DCGM_URL": f"me:s3cret@{dcgm.url}"}
        output = run_stepring("doctor", env=variables).stdout
    assert "dcgm: present, 1 GPU" in output
    assert "ranks: present, 1 rank" in output
    assert "s3cret" not in output
