"""Reading samples: for a rank's window, for the report, and for the views."""

import json
import re
import shutil
from pathlib import Path

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

import stepring
from stepring.cli._files import export_file
from stepring.live._follower import follow
from stepring.run._samples import Samples
from stepring.views.html._page import write_html
from support.jobs import T0, Script
from support.processes import run_stepring
from support.samples import Meter, on, restarted_job

GOLDEN = Path(__file__).parents[1] / "golden/samples-v1"


def during(start, end, rank=0, samples=None):
    process = next(each for each in follow("run").read().processes if each.rank == rank)
    return (samples or Samples("run")).during(process, T0 + int(start * 1e9), T0 + int(end * 1e9))


def one_rank(until, **about):
    with Script("run", 0, **on("a", 0), **about) as process:
        process.batches(0, 0, until)
        process.end(until)


def report():
    return stepring.open_run("run").report()


def test_a_window_has_the_ranks_own_gpu_and_process_and_its_hosts_links():
    restarted_job("run")
    with Meter("run", "elsewhere") as meter:
        for at in range(30):
            meter.gpu(at, 2, nvidia_temperature=5)
            meter.link(at, efa_rx_drops=1000 * at)
    samples = Samples("run")
    hot, cool = during(10, 20, 0, samples), during(10, 20, 1, samples)
    assert (hot["nvidia_temperature"], hot["rank_cpu_utilization"]) == (90, 100)
    assert (cool["nvidia_temperature"], cool["rank_cpu_utilization"]) == (60, 150)
    assert (hot["link_errors"], hot["nvidia_energy_consumption"]) == pytest.approx((30, 1e-3))
    assert during(12.25, 12.75, 0, samples)["link_errors"] == pytest.approx(1.5)
    assert during(0, 5, 0, samples)["link_errors"] == 0
    assert during(28, 33, 0, samples)["nvidia_xid_errors"] == 79
    assert during(34, 38, 0, samples) == {}


def test_a_run_without_samples_has_none_until_they_come():
    one_rank(10)
    samples, run = Samples("run"), stepring.open_run("run")
    assert during(0, 10, samples=samples) == {}
    assert (run.report()["devices"], run.report()["energy"]) == ([], None)
    with Meter("run") as meter:
        meter.gpu(5, nvidia_temperature=70)
    assert during(0, 10, samples=samples) == {"nvidia_temperature": 70}
    assert (len(run.report()["devices"]), run.report()["energy"]) == (1, None)


def test_the_report_has_each_gpu_with_its_ranks_and_the_energy_that_faults_cost():
    restarted_job("run")
    found = report()
    assert [(gpu["gpu_index"], gpu["ranks"]) for gpu in found["devices"]] == [
        (0, [1]),
        (1, []),
        (2, [0]),
    ]
    metrics = found["devices"][2]["metrics"]
    mean = pytest.approx((10 * 90 + 43 * 62) / 53)
    assert metrics["nvidia_temperature"] == {"unit": "°C", "avg": mean, "min": 62, "max": 90}
    rate = dict.fromkeys(("avg", "min", "max"), pytest.approx(1e-4))
    assert metrics["nvidia_energy_consumption"] == {
        "unit": "MJ",
        "total": pytest.approx(52e-4),
        **rate,
    }
    assert (metrics["nvidia_xid_errors"]["last"], metrics["nvidia_xid_errors"]["avg"]) == (79, None)
    assert found["links"][0]["metrics"]["efa_rx_drops"]["total"] == pytest.approx(30)
    assert [row["metrics"]["rank_cpu_utilization"]["avg"] for row in found["rank_usage"]] == [
        100,
        150,
    ]
    assert found["faults"][0]["cost_s"] == 19  # of which the 8 of downtime were not sampled
    assert found["energy"] == pytest.approx(
        {"gpus": 2, "used_j": 10_400, "sampled": 52 / 60, "lost_j": 2200, "lost_sampled": 11 / 19}
    )


def test_energy_is_integrated_power_where_there_is_no_counter_and_two_flushers_count_once():
    one_rank(1000)
    for first in (-20, 300):
        with Meter("run") as meter:
            for at in range(first, first + 800):
                meter.gpu(at, amd_power=200 if 0 <= at <= 1000 else 9999)
    run = stepring.open_run("run")
    found = run.report()
    assert found["energy"] == pytest.approx(
        {"gpus": 1, "used_j": 200_000, "sampled": 1, "lost_j": 0, "lost_sampled": None}
    )
    assert found["devices"][0]["metrics"]["amd_power"]["max"] == 200
    assert run.report() == found  # this time, most of it is not read again


@pytest.mark.parametrize(
    ("totals", "rise"),
    [
        ([700, 701, 0, 703, 704], 2),
        ([700, 701, 0, 0, 0, 705, 706], 2),
        ([700, 701, 0, *[None] * 9, 0, 713, 714], 2),
        ([700, 701, *[None] * 9, 0, 712, 713], 2),
        ([700, 701, 0, 0, 1, 2], 3),  # a true reset
    ],
)
def test_a_total_that_reads_0_for_a_while_gives_no_spike(totals, rise):
    one_rank(20)
    with Meter("run") as meter:
        for at, total in enumerate(totals):
            if total is not None:
                meter.gpu(at, nvidia_energy_consumption=total)
    assert during(0, 20) == {"nvidia_energy_consumption": pytest.approx(rise)}


def test_samples_stay_beside_their_steps_when_the_wall_clock_is_stepped():
    one_rank(10, **{"stepring.clock": "c", "stepring.clock_offset_ns": str(T0)})
    with Meter("run", **{"stepring.clock": "c", "stepring.clock_offset_ns": str(T0 + 10**12)}) as m:
        m.gpu(1005, nvidia_temperature=70)
    assert during(4, 6) == {"nvidia_temperature": 70}


def test_each_use_of_a_name_has_only_the_gpus_of_its_time():
    one_rank(10)
    with Script("run", 100, **on("a", 1)) as process:
        process.batches(0, 100, 110)
        process.end(110)
    with Meter("run") as meter:
        meter.gpu(5, 0, nvidia_temperature=70)
        meter.gpu(99, 0, nvidia_temperature=70)
        meter.gpu(105, 1, nvidia_temperature=70)
    for use in (1, 2):
        (gpu,) = stepring.open_run("run", use=use).report()["devices"]
        assert (gpu["gpu_index"], gpu["ranks"]) == (use - 1, [0])


def test_stored_samples_of_the_released_format_give_the_same_figures():
    found = stepring.open_run(shutil.copytree(GOLDEN / "run", "run")).report()
    expected = json.loads((GOLDEN / "expected.json").read_text())
    assert found["energy"] == pytest.approx(expected.pop("energy"))
    for key, rows in expected.items():
        for row, wanted in zip(found[key], rows, strict=True):
            for name, figures in wanted.pop("metrics").items():
                assert {each: row["metrics"][name][each] for each in figures} == pytest.approx(
                    figures
                )
            assert wanted.items() <= row.items()


def test_the_terminal_names_the_hot_gpu_the_lossy_link_and_the_energy():
    restarted_job("run")
    text = run_stepring("report", "run", env={"COLUMNS": "200"}).stdout
    assert re.search(r"a:2 +0 +91% +- +100 W +90 C +19% +XID 79", text)
    assert "2 GPUs used 2.89 Wh (87% of the time was sampled); faults cost 0.611 Wh (58%" in text
    assert "efa_rx_drops rose by 30 on rdmap0 port 1 of a." in text


def charts_of(path):
    figures = re.findall(r'aria-label="([^"]*)"><script[^>]*>(.*?)</script>', path.read_text())
    return {title: json.loads(data) for title, data in figures}


def test_the_page_charts_the_jobs_own_gpus_with_a_break_where_none_was_sampled(tmp_path):
    restarted_job("run")
    write_html(follow("run"), "page.html")
    charts = charts_of(tmp_path / "page.html")
    lines = {each["name"]: each["points"] for each in charts["GPU temperature"]["series"]}
    assert list(lines) == ["a:0", "a:2"]
    assert (lines["a:2"][15], lines["a:2"][36], lines["a:2"][50]) == ([15.5, 90], None, [50.5, 62])
    assert charts["Link errors"]["series"][0]["points"][15] == [15.5, 3]


@pytest.mark.parametrize("host", ["node", "<script>\x1b" * 100], ids=["plain", "hostile"])
def test_a_thousand_gpus_are_three_lines_and_a_bounded_table(host, tmp_path):
    one_rank(10)
    with Meter("run", host) as meter:
        for gpu in range(1100):
            meter.gpu(5, gpu, nvidia_temperature=99 if gpu == 1099 else 50)
    write_html(follow("run"), "page.html")
    page = tmp_path / "page.html"
    series = charts_of(page)["GPU temperature"]["series"]
    assert [each["points"][5][1] for each in series] == [50.04, 99, 50]
    assert "99 C" in page.read_text()
    assert "76 more rows" in page.read_text()
    assert "\x1b" not in page.read_text()
    assert page.stat().st_size < 500_000


def test_perfetto_gets_a_counter_track_for_each_metric():
    restarted_job("run")
    export_file(Path("run"), None, "run.pftrace")
    packets = Trace.FromString(Path("run.pftrace").read_bytes()).packet
    tracks = {each.track_descriptor.uuid: each.track_descriptor for each in packets}
    found = {}
    for packet in packets:
        if (event := packet.track_event).type == TrackEvent.TYPE_COUNTER:
            track = tracks[event.track_uuid]
            key = tracks[track.parent_uuid].name, track.name, track.counter.unit_name
            at = (packet.timestamp - T0) / 1e9
            found.setdefault(key, []).append((at, event.double_counter_value))
    assert found["GPU 2 (a)", "nvidia_temperature", "°C"] == [(0, 62), (10, 90), (20, 62)]
    assert found["rdmap0 port 1 (a)", "efa_rx_drops", "count/s"] == [(0, 0), (10, 3), (20, 0)]
