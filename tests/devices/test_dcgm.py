"""Against a real HTTP server on loopback, with pages in the exporter's format."""

import contextlib
import http.server
import json
import os
import threading
from pathlib import Path

import pytest

from stepring.devices._dcgm import Dcgm
from stepring.devices._dcgm_counters import MAX_FIELDS, read_counters
from stepring.devices._scraper import MAX_BYTES
from stepring.model._device_metrics import Metric
from support.nvml import StandInGpus, uuid_of
from support.processes import run_script
from support.servers import free_ports


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append((self.path, self.headers["Authorization"]))
        server.awake.wait()
        with contextlib.suppress(OSError):
            self.wfile.write(server.raw or b"HTTP/1.0 200 OK\r\n\r\n" + server.page.encode())


@pytest.fixture
def exporter():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.page, server.raw, server.asked, server.awake = "", None, [], threading.Event()
        server.awake.set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.awake.set()
        server.shutdown()
        thread.join()


def rows(gpu=0, more="", prefix="DCGM_FI_DEV_", index=None, **fields):
    labels = f'gpu="{gpu if index is None else index}",UUID="{uuid_of(gpu)}",modelName="H100"'
    return "".join(
        f'# TYPE {prefix}{name} gauge\n{prefix}{name}{{{labels},Hostname="n1"{more}}} {value}\n'
        for name, value in fields.items()
    )


def connect(url, counters=None, **options):
    return Dcgm(url, counters, dict, pytest.fail, **options)


def values_of(source):
    return [
        {name.removeprefix("nvidia_"): value for name, value in reading.values.items()}
        for reading in source.read()
    ]


def test_fields_are_named_and_scaled_as_nvmls_are(exporter):
    exporter.page = (
        rows(POWER_USAGE="312.5 1700000000000", TOTAL_ENERGY_CONSUMPTION_total=7e9, FB_USED=1000)
        + rows(XID_ERRORS=79, more=',err_msg="fell {off} the \\"bus\\""')
        + rows(POWER_VIOLATION=5e6, CLOCKS_EVENT_REASONS=0x41, MEM_CLOCK=1593)
        + rows(NVLINK_REPLAY_ERROR_COUNT_TOTAL=2, NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL=3)
        + rows(prefix="DCGM_FI_PROF_", SM_ACTIVE=0.5)
    )
    source = connect(exporter.url)
    (values,) = values_of(source)
    assert values == pytest.approx(
        {
            "power_usage": 312.5,
            "energy_consumption": 7,
            "memory_used": 1.048576,
            "xid_errors": 79,
            "power_violation": 5000,
            "throttle_status": 1,
            "nvlink_errors": 5,
            "sm_utilization": 50,
        }
    )
    labels = dict(source.read()[0].device.labels)
    assert list(labels.values()) == ["nvidia", "0", uuid_of(0), "H100", "n1"]


def test_nvlink_5s_errors_are_summed_and_a_recovery_counts_once(exporter):
    exporter.page = rows(NVLINK_REPLAY_ERROR_COUNT_TOTAL=0x7FFFFFFFFFFFFFF2) + rows(
        prefix="DCGM_FI_DEV_NVLINK_COUNT_",
        RX_ERRORS=1,
        TX_DISCARDS=2,
        LINK_RECOVERY_EVENTS=4,
        LINK_RECOVERY_FAILED_EVENTS=4,
    )
    assert values_of(connect(exporter.url)) == [{"nvlink_errors": 7}]


def test_blanks_and_broken_lines_are_gaps(exporter):
    source = connect(exporter.url)
    for blank in ("NaN", "+Inf", 0x7FFFFFF2, 0x7FFFFFFFFFFFFFF2, 2.0**47 + 2, "", "N/A"):
        exporter.page = rows(GPU_TEMP=blank, GPU_UTIL=0) + 'DCGM_FI_DEV_ENC_UTIL{gpu="0} 1\n'
        exporter.page += rows(POWER_USAGE=300)[:-2]  # where the connection broke
        assert values_of(source) == [{"gpu_utilization": 0}]


def test_mig_instances_and_pods_do_not_double_a_gpu(exporter):
    for instance, pod in ((1, "a"), (1, "b"), (2, "c")):
        more = f',GPU_I_ID="{instance}",pod="{pod}"'
        exporter.page += rows(more=more, POWER_USAGE=300, FB_USED=500)
        exporter.page += rows(more=more, prefix="DCGM_FI_PROF_", SM_ACTIVE=0.9)
    expected = {"power_usage": 300, "memory_used": pytest.approx(1.048576)}
    assert values_of(connect(exporter.url)) == [expected]


def test_old_names_are_read_and_the_new_win(exporter):
    exporter.page = rows(prefix="", nvidia_temperature=70, gpu_temperature=1, gpu_power_usage=250)
    assert values_of(connect(exporter.url)) == [{"temperature": 70, "power_usage": 250}]


def test_beside_nvml_the_jobs_gpus_have_its_labels_and_counters(exporter, tmp_path):
    exporter.page = rows(7, index=0, GPU_TEMP=30)
    exporter.page += rows(0, index=5, XID_ERRORS=48, TOTAL_ENERGY_CONSUMPTION=1)
    script = """
        import json, sys
        from stepring.devices._sources import source_openers
        from stepring.config._flusher import SamplingConfig

        plan = SamplingConfig(interval=1, dcgm_url=sys.argv[1], dcgm_counters=None, max_bytes=1)
        openers = dict(source_openers(plan, ".", list, sys.exit))
        print(json.dumps([openers[name]().read() for name in ("nvml", "dcgm")]))
    """
    output = run_script(script, exporter.url, env=StandInGpus(tmp_path, count=1).env).stdout
    ((device, _),), from_dcgm = json.loads(output)
    assert from_dcgm == [[device, {"nvidia_xid_errors": 48}]]


def test_a_hung_nvml_does_not_stop_the_exporters_readings_and_is_heeded_once_it_answers(
    exporter, tmp_path
):
    exporter.page = rows(7, index=0, GPU_TEMP=30) + rows(0, index=5, GPU_TEMP=40)
    script = """
        import os, pathlib, sys, threading
        from stepring.devices import _job_gpus
        from stepring.devices._sources import source_openers
        from stepring.config._flusher import SamplingConfig

        state, _job_gpus.TIMEOUT_S = os.environ["NVML_STAND_IN"], 0.05
        os.mkfifo("hung")  # the stand-in's first call waits to open this
        os.environ["NVML_STAND_IN"] = "hung"
        plan = SamplingConfig(interval=1, dcgm_url=sys.argv[1], dcgm_counters=None, max_bytes=1)
        openers = dict(source_openers(plan, ".", list, sys.exit))
        nvml = threading.Thread(target=lambda: openers["nvml"]().read(), daemon=True)
        nvml.start()
        with open("hung", "w") as pipe:  # and then for its end
            os.environ["NVML_STAND_IN"] = state
            dcgm = openers["dcgm"]()
            print([dict(each.device.labels)["gpu_index"] for each in dcgm.read()])
            pipe.write(pathlib.Path(state).read_text())
        nvml.join()
        print([(dict(gpu.labels)["gpu_index"], *values.values()) for gpu, values in dcgm.read()])
    """
    output = run_script(script, exporter.url, env=StandInGpus(tmp_path, count=1).env).stdout
    assert output == "['0', '5']\n[('0', 40.0)]\n"


def test_an_energy_total_of_0_is_a_gap(exporter):
    exporter.page = rows(TOTAL_ENERGY_CONSUMPTION=0, GPU_UTIL=0)
    assert values_of(connect(exporter.url)) == [{"gpu_utilization": 0}]


def test_credentials_go_to_the_exporter_and_not_through_a_proxy(exporter):
    os.environ.update(http_proxy=f"http://127.0.0.1:{free_ports(1)[0]}", no_proxy="")
    exporter.page = rows(GPU_TEMP=50)
    source = connect(exporter.url.replace("http://", "me:p%40ss@"))
    assert values_of(source) == [{"temperature": 50}]
    assert exporter.asked == [("/metrics", "Basic bWU6cEBzcw==")]


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (b"HTTP/1.0 302 Found\r\nLocation: /secret\r\n\r\n", "status 302"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nshort", "cut short"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b"#" * (MAX_BYTES + 1), "over 4 MiB"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>{}</html>\n", "shows no GPU"),
        (b"secret\r\n", "no whole HTTP answer"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_answer_is_an_error_without_secrets_and_the_next_is_read(exporter, raw, reason):
    source = connect(exporter.url.replace("//", "//me:secret@") + "/metrics?token=secret")
    exporter.raw, exporter.page = raw, rows(GPU_TEMP=50)
    with pytest.raises(OSError, match=reason) as caught:
        source.read()
    assert "secret" not in str(caught.value)
    exporter.raw = None
    assert values_of(source) == [{"temperature": 50}]


def test_an_absent_or_silent_exporter_is_an_error(exporter):
    with pytest.raises(OSError, match="refused"):
        connect(f"127.0.0.1:{free_ports(1)[0]}").read()
    exporter.awake.clear()
    with pytest.raises(OSError, match="timed out"):
        connect(exporter.url, _timeout_s=0.05).read()


@pytest.mark.parametrize("url", ["file:///secret", "http://me:secret", "http://me:1/secret@host"])
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="dcgm_url must be") as caught:
        connect(url)
    assert "secret" not in str(caught.value)


COUNTERS = """# Clocks,,
DCGM_FI_DEV_MEM_CLOCK , Gauge,  Memory clock, of all banks (in MHz).
DCGM_FI_DEV_MEM_CLOCK, counter, Again.

DCGM_FI_DEV_POWER_USAGE, gauge, Power draw (in kW).
DCGM_FI_DRIVER_VERSION, label, Driver.
dcgm_fi_dev_board_limit_violation, counter, Time at the limit (in us).
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_counters_file_adds_fields(exporter, encoding):
    Path("counters.csv").write_text(COUNTERS, encoding, newline="\r\n")
    exporter.page = rows(MEM_CLOCK=1593, POWER_USAGE=300, BOARD_LIMIT_VIOLATION=4000, FB_FREE=1)
    source = connect(exporter.url, "counters.csv")
    assert values_of(source) == [
        {"mem_clock": 1593, "power_usage": 300, "board_limit_violation": 4}
    ]
    assert source.units == {
        "nvidia_mem_clock": Metric("MHz", "Memory clock, of all banks (in MHz)."),
        "nvidia_board_limit_violation": Metric("us", "Time at the limit (in us).", "counter"),
    }


def test_the_1x_names_are_read_in_the_file_and_on_the_page(exporter):
    Path("c.csv").write_text(
        "dcgm_gpu_utilization, gauge, Busy (in %).\n"
        "dcgm_ecc_dbe_volatile_total, counter, Errors.\n"
        "dcgm_pcie_tx_throughput, counter, Sent (in KB).\n"
        "dcgm_fi_prof_dram_active, gauge, Share of cycles (in %).\n"
    )
    fields = {"gpu_utilization": 80, "ecc_dbe_volatile_total": 2, "fi_prof_dram_active": 0.25}
    exporter.page = rows(prefix="dcgm_", nvlink_flit_crc_error_count_total=3, **fields)
    source = connect(exporter.url, "c.csv")
    assert values_of(source) == [
        {"gpu_utilization": 80, "ecc_dbe_vol_total": 2, "dram_active": 25, "nvlink_errors": 3}
    ]
    assert source.units["nvidia_pcie_tx_throughput"].kind == "gauge"


def test_the_exporters_own_fields_are_summed_over_their_parts_but_not_over_pods(exporter):
    Path("c.csv").write_text(
        "DCGM_EXP_XID_ERRORS_COUNT, gauge, XIDs.\nDCGM_EXP_GPU_HEALTH_STATUS, gauge, Health.\n"
    )
    exporter.page = "".join(
        rows(prefix="DCGM_EXP_", more=f',xid="{part}",pod="{pod}"', XID_ERRORS_COUNT=part)
        + rows(prefix="DCGM_EXP_", more=f',health_watch="{part}"', GPU_HEALTH_STATUS=part)
        for pod in "ab"
        for part in (20, 10)
    )
    assert values_of(connect(exporter.url, "c.csv")) == [
        {"exp_xid_errors_count": 30, "exp_gpu_health_status": 20}
    ]


@pytest.mark.parametrize(
    ("form", "warnings"),
    [
        ('"{0}","{1}","{2}"', 0),
        ('"{2}", {0}, {1}', 0),
        ("{1};\u00a0{2};{0}", 0),
        ("{0}\t{1}\t{2}\t", 0),
        ('{0}, {1}, "{2}", team_a', 1),
        ('7, {0}, {1}, "{2}"', 1),
    ],
)
def test_columns_are_told_by_what_they_hold(form, warnings):
    table = [("DCGM field", "Type", "Help"), ("DCGM_FI_DEV_A", "counter", "Time, in all (in s).")]
    table.append(("DCGM_FI_DEV_B", "gauge", "The other one"))
    Path("c.csv").write_text("\n".join(form.format(*row) for row in table), "utf-8")
    complaints = []
    assert [each.metric for each in read_counters("c.csv", (), complaints.append).values()] == [
        Metric("s", "Time, in all (in s).", "counter"),
        Metric("", "The other one"),
    ]
    assert ["over 3 columns" in each for each in complaints] == [True] * warnings


def test_a_bad_row_is_named_and_skipped():
    bad = ["DCGM_FI_DEV_A gauge", "DCGM_FI_DEV_B, gage, B", "FAN{, gauge, C"]
    bad.append("DCGM_FI_DEV_TEMPERATURE, gauge, Would take a built-in name")
    Path("counters.csv").write_text("\n".join(["", *bad, "DCGM_FI_PROF_D, gauge, D"]))
    complaints = []
    assert list(read_counters("counters.csv", (), complaints.append)) == ["DCGM_FI_PROF_D"]
    assert [each.partition(" is skipped")[0] for each in complaints] == [
        f"counters.csv, line {number}: {row!r}" for number, row in enumerate(bad, 2)
    ]


@pytest.mark.parametrize(
    ("fields", "kept", "last"),
    [
        (None, 0, "cannot be read"),
        (0, 0, "has no row"),
        (200, MAX_FIELDS, "62 more rows"),
        (50_000, 0, "over 1 MiB"),
    ],
)
def test_a_missing_or_oversized_counters_file_is_named(fields, kept, last):
    if fields is not None:
        Path("c.csv").write_text("".join(f"DCGM_FI_DEV_F{n}, gauge, F\n" for n in range(fields)))
    complaints = []
    assert len(read_counters("c.csv", (), complaints.append)) == kept
    assert last in complaints[-1]
